"""Finding a gap in a stored document, and queueing its repair. `queue/long_texts.py` says what a gap is."""

from dataclasses import dataclass
from enum import StrEnum, auto

from pydantic_core import to_json

from hsgate.core import Component
from hsgate.drain.loop import Drain
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.client import Hindsight
from hsgate.queue import intake, long_texts, rows
from hsgate.queue.intake import Arrival
from hsgate.queue.model import Caller, Fingerprint, Json, Kind, Mode, NewWrite, RemoteDocument, Scope
from hsgate.queue.parse import Retain

_FIELDS_OF_AN_ITEM = ("context", "entities", "resolve_entities", "observation_scopes", "strategy")


class Finding(StrEnum):
    WHOLE = auto()
    GAP = auto()
    MENDING = auto()
    """The document has a gap, and its repair has just been queued."""
    MIXED_TAGS = auto()
    """The document has a gap, but a repair would give all its facts the same tags, and they have different ones."""
    QUEUED = auto()
    """The document has queued writes, so Hindsight may be working on it."""
    NO_TEXT = auto()
    """Hindsight does not show the document's text."""


@dataclass(kw_only=True, eq=False)
class Gaps(Component):
    """Examines stored documents for `hsgate check --documents`, which calls it through the admin API."""

    hindsight: Hindsight
    banks: Banks
    drain: Drain

    async def examine(self, caller: Caller, name: str, document: str, *, mend: bool) -> Finding:
        bank = (await self.banks.find(caller, name)).id
        async with self.banks.lock(bank):  # No operation starts or ends meanwhile.
            if (await self.database.read(rows.tally, Scope(bank, document)))["writes"]:
                return Finding.QUEUED
            stored = await self.hindsight.document(caller, bank, document)
            if not (stored and (text := stored.text)):
                return Finding.NO_TEXT
            chunks = await self.hindsight.chunks(caller, bank, document)
            if not await self.offload(lambda: long_texts.has_gap(text, chunks)):
                return Finding.WHOLE
            facts = await self.hindsight.facts_of(caller, bank, document)
            if any(set(stored.tags) - set(fact.get("tags") or ()) for fact in facts):
                return Finding.MIXED_TAGS
            return await self._queue_repair(caller, bank, document, stored) if mend else Finding.GAP

    async def _queue_repair(self, caller: Caller, bank: str, document: str, stored: RemoteDocument) -> Finding:
        """Queue an append of nothing that needs a repair. The drain then sends whatever text is stored by that time."""
        size, body = len((stored.text or "").encode()), to_json({"items": [_empty_append(document, stored)]})
        write = NewWrite(self.new_id(), document, Kind.RETAIN, Mode.APPEND, stored.tags, body, extra_size=size)
        retain = Retain([write], items_count=1, asynchronous=True, chosen_id=None, digest=None)
        arrival = Arrival(retain, bank, caller, self.clock.wall(), self.clock.seconds())
        landed = Fingerprint(stored.digest, len(stored.text or ""), mends_gaps=True)
        if not await self.database.write(intake.store_repair, arrival, landed):
            return Finding.QUEUED
        self.drain.wake()
        return Finding.MENDING


def _empty_append(document: str, stored: RemoteDocument) -> Json:
    """An item that adds no text, and has every other field of the document's last write."""
    kept = {key: stored.retain_params[key] for key in _FIELDS_OF_AN_ITEM if key in stored.retain_params}
    return kept | {
        "content": "",
        "document_id": document,
        "update_mode": Mode.APPEND,
        "timestamp": stored.date or "unset",
        "tags": stored.tags,
        "metadata": stored.metadata,
    }
