"""Changing a fact whose document has queued writes.

Those writes are delivered first, or they would undo the change. Delivery may extract the text again, and give its facts
new ids. The change then goes to the new fact that has exactly the same text. The gate never guesses at a rewording.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from cachetools import LRUCache

from hsgate.bank.order import Order
from hsgate.hindsight.client import Hindsight
from hsgate.queue.model import Caller

_FACTS_REMEMBERED = 2000


@dataclass(frozen=True, kw_only=True)
class Facts:
    hindsight: Hindsight
    order: Order
    _successors: LRUCache[tuple[str, str], str | None] = field(default_factory=lambda: LRUCache(_FACTS_REMEMBERED))
    """The facts that such deliveries replaced, by caller and id. A client goes on to change others that it listed."""

    @property
    def any_replaced(self) -> bool:
        return bool(self._successors)

    async def id_after_delivery(self, caller: Caller, bank: str, fact: str) -> str | None:
        """Deliver the fact's document, and return the id that the fact then has. None if it is gone."""
        if (current := self._current_id(caller, fact)) and self.order.anything_queued:
            document = await self.hindsight.document_of_fact(caller, bank, current)
            if document and await self.order.has_writes(caller, bank, document):
                before = await self._texts_by_id(caller, bank, document)
                await self.order.deliver(caller, bank, [document])
                after = await self._texts_by_id(caller, bank, document)
                self._successors.update({(caller.id, old): new for old, new in successors(before, after).items()})
        return self._current_id(caller, fact)

    async def _texts_by_id(self, caller: Caller, bank: str, document: str) -> dict[str, str]:
        return {fact["id"]: fact["text"] for fact in await self.hindsight.facts_of(caller, bank, document)}

    def _current_id(self, caller: Caller, fact: str | None) -> str | None:
        while fact and (caller.id, fact) in self._successors:
            fact = self._successors[caller.id, fact]
        return fact


def successors(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str | None]:
    """For each id that is gone, the one new id with the same text, or None. Both arguments map ids to texts."""
    new = {name: text for name, text in after.items() if name not in before}
    copies = Counter(new.values())
    by_text = {text: name for name, text in new.items() if copies[text] == 1}
    return {name: by_text.get(text) for name, text in before.items() if name not in after}
