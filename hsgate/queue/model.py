"""The things that the queue holds, and who sent them."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import tzinfo
from enum import StrEnum, auto
from functools import lru_cache
from math import inf
from typing import Any

from hsgate.queue.lifecycle import STOPPED, OperationState, WriteState
from hsgate.queue.text import appended, as_conversation, digest, text_of
from hsgate.times import iso

HeaderPairs = tuple[tuple[str, str], ...]

Json = dict[str, Any]
CHOSE_THE_ID = "hsgate_chose_the_id"
"""A field of a write whose items came with no id. If Hindsight takes no shared id, each can be given its own."""


@dataclass(frozen=True, slots=True)
class Caller:
    """Whoever sends a request. `id` compares callers and may be kept. `headers` are the credentials as sent."""

    id: str
    headers: HeaderPairs = field(repr=False, compare=False)

    @staticmethod
    def of(headers: Iterable[tuple[str, str]]) -> "Caller":
        """The caller with that `authorization` and those identity headers, whose names are in lower case."""
        return _caller(tuple(headers))

    def with_key(self, key: str) -> "Caller":
        others = [header for header in self.headers if header[0] != "authorization"]
        return Caller.of([("authorization", f"Bearer {_bare(key)}"), *others])


@lru_cache(maxsize=256)
def _caller(headers: HeaderPairs) -> Caller:
    identity = [(name, _bare(value) if name == "authorization" else value) for name, value in headers]
    identity.sort(key=lambda header: header[0])
    return Caller(hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32], headers)


def _bare(authorization: str) -> str:
    return (authorization[7:] if authorization.lower().startswith("bearer ") else authorization).strip()


ANYONE = Caller.of([]).id
"""The id of every caller, where Hindsight tells none apart."""


class Kind(StrEnum):
    """The kind of a write, an operation or a piece of work. The first three each have a transport."""

    RETAIN = auto()
    """One item for a document. Only these merge, and only these go in a batch."""
    MULTI_ITEM = auto()
    """Several items with one id, which Hindsight takes only in a synchronous request."""
    UPLOAD = auto()
    """A file for Hindsight to convert. Its item has no content, and its body describes the file."""
    CONSOLIDATION = auto()

    @property
    def label(self) -> str:
        """The kind's name in status, metrics and forecasts."""
        return self.value if self in (Kind.UPLOAD, Kind.CONSOLIDATION) else "retain"


class Mode(StrEnum):
    REPLACE = "replace"
    APPEND = "append"


@dataclass(frozen=True, slots=True)
class Scope:
    """Everything, one bank, or one document."""

    bank: str | None = None
    document: str | None = None

    def covers(self, bank: str, document: str | None) -> bool:
        return self.bank in (None, bank) and (document is None or self.document in (None, document))


@dataclass(frozen=True, slots=True)
class Flush(Scope):
    """The operator's request to send the writes of a scope now."""

    queued_by: float = inf
    """When the newest write came that was queued as the flush was asked for. Later writes wait as usual."""

    @property
    def scope(self) -> Scope:
        return Scope(self.bank, self.document)


@dataclass(frozen=True, slots=True)
class NewWrite:
    """One document's share of a retain, ready to be stored. `body` is itself a retain request."""

    receipt: str
    document: str
    kind: Kind
    mode: Mode
    tags: list[str]
    body: bytes = field(repr=False)
    extra_size: int = 0
    """The size of what it sends beside its body: an upload's file, or the stored text that it repairs."""
    has_own_id: bool = True
    """Whether its client has named the document."""


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """Digests that tell from a document's text what an operation did to it."""

    digest_after: str | None
    """The digest of the text that the run leaves. None for an upload, whose text the gate never sees."""
    length: int
    digest_before: str | None = None
    """The digest of the text before, if the run adds to it and so must not be applied twice."""
    digest_if_doubled: str | None = None
    digests_if_deleted_first: Sequence[str] = ()
    """The digests that it leaves if the document is deleted before it lands, when it is run once and when twice."""
    date: str | None = None
    """The run's timestamp, by which its text is known even when Hindsight has converted or redacted it."""
    copy_lengths: Sequence[int] = ()
    """The characters that each further copy of an append adds, as a line or as turns."""
    parts_after: int = 0
    parts_added: int = 0
    """The lines or turns that an append leaves and adds. They show a copy even where Hindsight has redacted it."""
    revision_before: str | None = None
    """The document's revision before the run, if there was a document to be read."""
    revises: bool = False
    """Whether the run is known to leave another revision than that."""
    is_one_chunk: bool = False
    """Whether the text is one chunk, which Hindsight stores with its facts. A longer text may be stored before them."""
    is_sliced: bool = False
    """Whether it is a replace so long that Hindsight slices it. `long_texts.py` explains this and the next two."""
    padding: str = ""
    """The white space that was sent before the text. A repair takes it off again."""
    mends_gaps: bool = False
    """Whether the document has been found to have a gap. It is mended once, since a gap may also have no facts."""

    @property
    def appends(self) -> bool:
        return self.digest_before is not None

    def as_text(self) -> str:
        """The form in which the queue keeps it."""
        return json.dumps(asdict(self))


@dataclass(frozen=True, slots=True)
class Write:
    """One document's share of a retain, as the queue holds it. The drain and the overlays read it."""

    seq: int
    bank: str
    document: str
    caller: Caller
    kind: Kind
    mode: Mode
    body: Json = field(repr=False)
    accepted_at: float
    state: WriteState = WriteState.WAITING
    traceparent: str | None = None
    operation: str | None = None
    landed: Fingerprint | None = None
    """The fingerprint of an operation that stored this write's text, and left the document in need of a repair."""
    overtaken: Mode | None = None
    """The mode of a later write that was delivered while this one was set aside."""
    absent_since: float | None = None
    """When it left the live queue, to be set aside or backed up. The document may have moved on since."""
    restored: bool = False
    """Whether it comes from a backup, so that the gate which was backed up may have delivered it."""
    protections: str | None = field(default=None, repr=False)
    """The bank's protections when it was accepted, as text. None if they were not known."""

    @property
    def items(self) -> list[Json]:
        items: list[Json] = self.body["items"]
        return items

    @property
    def texts(self) -> list[str]:
        return [text_of(item["content"]) for item in self.items]

    def applied_to(self, stored: str | None, joins_in_new_documents: bool) -> str:
        texts = self.texts
        if self.mode is Mode.REPLACE or not (stored or joins_in_new_documents):
            return "\n".join(texts)
        if len(texts) == 1:
            return appended(stored, texts)
        parts = [stored, *texts] if stored else texts
        return as_conversation(parts) or "\n".join(parts)


@dataclass(frozen=True, slots=True)
class Run:
    """One document's share of an operation: its oldest writes, sent as one."""

    operation: str
    bank: str
    document: str
    fingerprint: Fingerprint
    writes: int = 1
    size: int = 0
    attempts: int = 0
    """The attempts that its first write has spent."""
    failures: int = 0
    """Its document's failures in a row, outages included."""
    repair: bool = False
    revoked: bool = False
    patch: Json | None = None
    """A patch that the caller made meanwhile, which must be made again on whatever lands."""


@dataclass(frozen=True, slots=True)
class Operation:
    """One request to Hindsight. Its id and its writes are committed before it is sent."""

    id: str
    kind: Kind
    bank: str
    caller: Caller
    runs: tuple[Run, ...]
    opened_at: float
    traceparent: str | None = None
    is_batch: bool = False
    """Whether it was sent with several documents, however many are left."""
    state: OperationState = OperationState.PREPARED
    may_land_until: float | None = None
    """Until when an earlier try or a worker may still store it. `lifecycle.py` explains why."""
    error: str = field(default="", repr=False)
    remote_id: str | None = None
    """Hindsight's id for it, once Hindsight has shown it. Only an upload's differs from the gate's."""
    record_changed_at: float | None = None
    """The time on Hindsight's record of it, when it was found to have stopped."""
    latest_upload: str | None = None
    """When the bank's last upload before this one was made, by Hindsight's clock."""
    period: int | None = None
    """The row of the history in which it began."""

    @property
    def clears_by_itself(self) -> bool:
        """Whether it has stopped, and holds its documents only for a set time."""
        return self.has_stopped and self.may_land_until != inf

    @property
    def has_stopped(self) -> bool:
        return self.state in STOPPED

    @property
    def is_noted_as_failed(self) -> bool:
        return self.state in (OperationState.FAILED, OperationState.RELEASED)

    @property
    def spends_attempts(self) -> bool:
        return self.state not in (OperationState.RELEASED, OperationState.TURNED_AWAY)

    def may_be_in_transit(self, now: float) -> bool:
        """Whether an earlier try at it may still arrive."""
        return not self.has_stopped and self.may_land_until is not None and now < self.may_land_until


@dataclass(frozen=True, slots=True)
class RemoteDocument:
    """A document as Hindsight holds it. `text` is None where the bank keeps none, or the id cannot be read by."""

    text: str | None = field(repr=False)
    digest: str
    tags: list[str]
    metadata: dict[str, str] | None = field(repr=False)
    updated_at: float
    date: str | None = None
    """The timestamp of the last write to it."""
    retain_params: Json = field(default_factory=dict, repr=False)
    """The other fields of the last write to it, as Hindsight keeps them."""

    @property
    def revision(self) -> str:
        """A digest of what a retain writes and a patch leaves alone."""
        return digest(json.dumps([self.digest, self.date, self.metadata or {}], sort_keys=True))


def dated(write: Write, zone: tzinfo) -> Write:
    """The write with any timestamp that the gate gave it moved to the bank's zone, as Hindsight would give it."""
    stamp = iso(write.accepted_at)
    local = {"timestamp": iso(write.accepted_at, zone)}
    return replace(
        write, body=write.body | {"items": [i | local if i["timestamp"] == stamp else i for i in write.items]}
    )


def tags_of(body: Json) -> list[str]:
    """The tags that a write leaves on its document."""
    groups = [body.get("document_tags"), *(item.get("tags") for item in body["items"])]
    return list(dict.fromkeys(tag for group in groups for tag in group or ()))


def patched(body: Json, patch: Json) -> Json:
    """A write's body with a later PATCH of its document applied."""
    changed = body | {"items": [item | patch for item in body["items"]]}
    if "tags" in patch:
        changed.pop("document_tags", None)
    return changed


def object_in(body: bytes) -> Json:
    """The JSON object in a body, or an empty one if it holds anything else."""
    try:
        value = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
