"""Following a fact through the delivery of its document.

A change to a fact is delivered first, or the queued writes would undo it. But that delivery extracts the changed text
again, and its facts get new ids. So the change goes to the fact that has taken the place of the one that was listed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cachetools import LRUCache

from hsgate.bank.order import Order
from hsgate.hindsight.client import Hindsight
from hsgate.locks import Offload
from hsgate.queue.model import Caller, Json
from hsgate.recall import edits
from hsgate.recall.frequencies import Frequencies

_FACTS_REMEMBERED = 2000


@dataclass(frozen=True, slots=True)
class Fate:
    """Of a fact that a delivery has taken away. With neither a successor nor a removal, the gate cannot tell."""

    fact: Json = field(repr=False)
    successor: str | None
    is_removed: bool
    """The text that it came from is no longer in the document."""


@dataclass(frozen=True, kw_only=True)
class Successors:
    hindsight: Hindsight
    order: Order
    offload: Offload
    _fates: LRUCache[tuple[str, str], Fate] = field(default_factory=lambda: LRUCache(_FACTS_REMEMBERED))
    """By caller and id. A client goes on to change other facts of the same listing."""

    @property
    def any_remembered(self) -> bool:
        return bool(self._fates)

    async def deliver_document_of(self, caller: Caller, bank: str, fact: str) -> Fate | None:
        """None if the fact keeps its id."""
        known = self._last_fate(caller, fact)
        current = known.successor if known else fact
        if current and self.order.anything_queued:
            document = await self.hindsight.document_of_fact(caller, bank, current)
            if document and await self.order.has_writes(caller, bank, document):
                await self._deliver(caller, bank, document)
        return self._last_fate(caller, fact)

    def _last_fate(self, caller: Caller, fact: str) -> Fate | None:
        fate = self._fates.get((caller.id, fact))
        return (self._last_fate(caller, fate.successor) or fate) if fate and fate.successor else fate

    async def _deliver(self, caller: Caller, bank: str, document: str) -> None:
        old_text, before = await self._read(caller, bank, document)
        await self.order.deliver(caller, bank, [document])
        new_text, after = await self._read(caller, bank, document)
        gone = [fact for name, fact in before.items() if name not in after]
        new = [fact for name, fact in after.items() if name not in before]
        for fate in await self.offload(lambda: fates(gone, new, old_text, new_text)):
            self._fates[caller.id, fate.fact["id"]] = fate

    async def _read(self, caller: Caller, bank: str, document: str) -> tuple[str | None, dict[str, Json]]:
        stored = await self.hindsight.get_document(caller, bank, document) or {}
        facts = await self.hindsight.facts_of(caller, bank, document)
        return stored.get("original_text"), {fact["id"]: fact for fact in facts}


def fates(gone: Sequence[Json], new: Sequence[Json], old_text: str | None, new_text: str | None) -> list[Fate]:
    """Without the texts, a reworded fact cannot be told from a corrected one, so only the same words will do."""
    same = {fact["text"]: fact["id"] for fact in new}
    if not (old_text and new_text and max(len(old_text), len(new_text)) <= edits.LONGEST_COMPARED):
        return [Fate(fact, same.get(fact["text"]), is_removed=False) for fact in gone]
    removal, rewordings = edits.compare(old_text, new_text), edits.Rewordings([f["text"] for f in new], old_text)
    found = []
    for fact in gone:
        text = fact["text"]
        is_removed = text not in same and removal is not None and removal.takes(text, Frequencies)
        closest = text if text in same else rewordings.closest(text, Frequencies)
        found.append(Fate(fact, None if is_removed or closest is None else same[closest], is_removed))
    return found
