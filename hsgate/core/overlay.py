"""Documents as they will be once the queue has drained, in Hindsight's shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from itertools import groupby

from hsgate.core.outcome import Effect, effect_on
from hsgate.core.schema import parse_timestamp
from hsgate.core.text import appended, as_conversation, digest
from hsgate.core.writes import Json, Mode, Operation, Shape, Write, tags_of

_RETAIN_PARAMS = ("context", "metadata", "entities", "observation_scopes", "strategy")
_LISTED = ("id", "bank_id", "content_hash", "created_at", "updated_at", "memory_unit_count", "tags")


def iso(moment: float, zone: tzinfo = UTC) -> str:
    return datetime.fromtimestamp(moment, zone).isoformat()


def epoch(text: str) -> float:
    """Hindsight reads a time with no offset as UTC."""
    moment = datetime.fromisoformat(text)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def document_after(stored: Json | None, writes: Sequence[Write], operation: Operation | None) -> Json | None:
    """`stored` with a caller's queued writes applied. Those of the open operation may be in it already."""
    if operation and operation.revoked:
        stored, writes = None, [write for write in writes if write.operation != operation.id]
    if not writes:
        return stored

    text = stored.get("original_text") if stored else None
    owed = [write for write in writes if not write.landed]
    if operation and effect_on(text, operation.fingerprint) in (Effect.LANDED, Effect.DOUBLED):
        owed = [write for write in owed if write.operation != operation.id]
    text = _applied(text, owed)

    newest = writes[-1]
    first_item = newest.items[0]
    labelled = newest.body
    if newest.mode is Mode.APPEND and newest.shape is Shape.SHARED and as_conversation([text]):
        labelled = labelled | {"items": [first_item]}  # Items that join into a conversation become the first.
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
        "tags": tags_of(labelled),
        "document_metadata": params.get("metadata"),
        "retain_params": params,
        "observation_scopes": params.get("observation_scopes"),
    }


def _applied(text: str | None, writes: Sequence[Write]) -> str:
    for simple, group in groupby(writes, lambda write: write.mode is Mode.APPEND and write.shape is Shape.SINGLE):
        if simple:
            text = appended(text, [write.texts[0] for write in group])
        else:
            for write in group:
                text = write.applied_to(text)
    return text or ""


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
    def needs_only_tags(self) -> bool:
        return not self.search and self.start is None and self.end is None

    def admits_tags(self, tags: Sequence[str]) -> bool:
        if self.tags_match == "exact":
            return self.tags == set(tags)
        if not self.tags or not tags:
            return not self.tags or not self.tags_match.endswith("_strict")
        return self.tags <= set(tags) if self.tags_match.startswith("all") else not self.tags.isdisjoint(tags)

    def matched_fields(self, document: Json) -> list[str]:
        fields = ("id", "original_text") if self.searches_text else ("id",)
        return [name for name in fields if self.search and self.search.lower() in (document[name] or "").lower()]

    def admits(self, document: Json) -> bool:
        moment = epoch(document[self.time_field])
        return (
            self.admits_tags(document["tags"])
            and (not self.search or bool(self.matched_fields(document)))
            and (self.start is None or moment >= self.start)
            and (self.end is None or moment < self.end)
        )

    def row(self, document: Json) -> Json:
        """A document as a listing shows it."""
        return {key: document[key] for key in _LISTED} | {
            "text_length": len(document["original_text"] or ""),
            "retain_params": document.get("retain_params"),
            "document_metadata": document.get("document_metadata"),
            "matched_fields": self.matched_fields(document),
        }
