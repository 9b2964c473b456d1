"""Documents as they will be once the queue has drained, in Hindsight's shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby

from hsgate.bank.tags import matches
from hsgate.hindsight.capabilities import Capabilities
from hsgate.queue.fingerprints import Effect, effect_on
from hsgate.queue.merge import repaired
from hsgate.queue.model import Json, Kind, Mode, Run, Write, tags_of
from hsgate.queue.schema import parse_timestamp
from hsgate.queue.text import appended, as_conversation, digest
from hsgate.times import epoch, iso

_RETAIN_PARAMS = ("context", "metadata", "entities", "observation_scopes", "strategy")

_LISTED = (
    "id",
    "bank_id",
    "content_hash",
    "created_at",
    "updated_at",
    "memory_unit_count",
    "tags",
    "retain_params",
    "document_metadata",
)


def document_after(stored: Json | None, writes: Sequence[Write], run: Run | None, release: Capabilities) -> Json | None:
    """The stored document as it will be after `writes`. The writes of `run`, which has been sent, may have landed."""
    if run and run.revoked:
        stored, writes = None, [write for write in writes if write.operation != run.operation]
    if stored:  # The drain will set these aside, since the document may hold them already.
        changed_at = epoch(stored["updated_at"])
        writes = [write for write in writes if not _is_restored_from_before(write, changed_at)]
    if not writes:
        return stored

    text = stored.get("original_text") if stored else None
    unapplied = [write for write in writes if not (text and write.landed)]
    if text and writes[0].landed:
        text = repaired(text, [write for write in writes if write.landed], writes[0].landed)
    if run and effect_on(text, run.fingerprint) in (Effect.LANDED, Effect.DOUBLED):
        unapplied = [write for write in unapplied if write.operation != run.operation]
        text = repaired(text or "", [write for write in writes if write.operation == run.operation], run.fingerprint)
    text = applied(text, unapplied, release)

    newest = writes[-1]
    first_item = newest.items[0]
    params = {key: first_item[key] for key in _RETAIN_PARAMS if first_item.get(key)}
    moment = parse_timestamp(first_item["timestamp"])
    params["event_date"] = moment.isoformat() if isinstance(moment, datetime) else None
    unwritten = {
        "id": newest.document,
        "bank_id": newest.bank,
        "created_at": iso(writes[0].accepted_at),
        "memory_unit_count": 0,
        "nodes_by_fact_type": {"world": 0, "experience": 0, "observation": 0},
        "attachments": None,
    }
    return (stored or unwritten) | {
        "original_text": text,
        "content_hash": digest(text),
        "updated_at": iso(newest.accepted_at),
        "tags": _tags_after(newest, [text]),
        "document_metadata": params.get("metadata"),
        "retain_params": params,
        "observation_scopes": params.get("observation_scopes"),
    }


def row_after(
    stored: Json | None, writes: Sequence[Write], run: Run | None, release: Capabilities, *, appends: bool
) -> Json | None:
    """A listing's row with the queued writes applied. A row has no text, so after `appends` its hash is not known."""
    document = document_after(stored and stored | {"original_text": None}, writes, run, release)
    row = row_of(document) if document else None
    if row and stored and appends:
        return row | {"content_hash": None, "text_length": (stored["text_length"] or 0) + 1 + row["text_length"]}
    return row


def tags_depend_on_earlier_text(write: Write) -> bool:
    return _tags_after(write, write.texts) != tags_of(write.body)


def _tags_after(write: Write, parts: Sequence[str]) -> list[str]:
    """The tags that a write leaves. Appended items that join one conversation leave only the first item's tags."""
    is_joined = write.mode is Mode.APPEND and write.kind is Kind.MULTI_ITEM and as_conversation(parts)
    return tags_of(write.body | {"items": write.items[:1]} if is_joined else write.body)


def _is_restored_from_before(write: Write, changed_at: float) -> bool:
    unsent = not (write.operation or write.landed)
    return write.restored and unsent and write.absent_since is not None and write.absent_since < changed_at


def applied(text: str | None, writes: Sequence[Write], release: Capabilities) -> str:
    for simple, group in groupby(writes, lambda write: write.mode is Mode.APPEND and write.kind is Kind.RETAIN):
        if simple:
            text = appended(text, [write.texts[0] for write in group])
        else:
            for write in group:
                text = write.applied_to(text, release.joins_in_new_documents)
    return text or ""


@dataclass(slots=True)
class Listed:
    """A queued document, as a listing needs it."""

    document: str
    first_seq: int
    recreated: bool
    """Whether it was deleted, so that whatever Hindsight holds of it is on its way out."""
    deleted: bool = True
    appends: bool = True
    """Whether its writes only add to the stored text."""
    text_is_known: bool = True
    """Whether the gate knows its text: it is not a file yet to be converted, nor to be screened for secrets."""
    text_is_kept: bool = True
    tags: Sequence[str] = ()
    tags_are_known: bool = True
    """Whether `tags` is certain. If not, only the whole document shows its tags."""
    first_at: float = 0
    last_at: float = 0
    has_text: bool = False
    """Whether its writes hold the text that was searched for."""


@dataclass(frozen=True, slots=True)
class Filter:
    """The conditions of `GET .../documents`, less those that the Hindsight behind the gate ignores."""

    tags: frozenset[str] = frozenset()
    tags_match: str = "any_strict"
    search: str = ""
    searches_text: bool = True
    time_field: str = "updated_at"
    start: float | None = None
    end: float | None = None

    @property
    def needs_only_search(self) -> bool:
        return not self.tags and self.tags_match != "exact" and self.start is None and self.end is None

    def admits(self, tags: Sequence[str], moment: float) -> bool:
        """Whether a document passes every condition but the search."""
        in_time = (self.start is None or moment >= self.start) and (self.end is None or moment < self.end)
        return in_time and matches(self.tags, self.tags_match, tags)

    def matched_fields(self, name: str, *, in_text: bool) -> list[str]:
        found = {"id": self.search.lower() in name.lower(), "original_text": self.searches_text and in_text}
        return [field for field, matched in found.items() if matched and self.search]

    def row(self, document: Json) -> Json:
        in_text = self.search.lower() in (document["original_text"] or "").lower()
        return row_of(document) | {"matched_fields": self.matched_fields(document["id"], in_text=in_text)}

    def includes(self, row: Json) -> bool:
        return self.admits(row["tags"], epoch(row[self.time_field])) and bool(row["matched_fields"] or not self.search)


def row_of(document: Json) -> Json:
    """A document as a listing shows it."""
    length = len(document["original_text"]) if document["original_text"] else document.get("text_length") or 0
    return {key: document.get(key) for key in _LISTED} | {"text_length": length}
