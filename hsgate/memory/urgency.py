"""Writes that cannot wait for a window. They go through the queue like any other, so order holds."""

from collections.abc import Callable
from dataclasses import dataclass

from twisted.internet.interfaces import IReactorTime

from hsgate.config.settings import Settings
from hsgate.core.errors import StoreUnavailable
from hsgate.core.parsing import Retain
from hsgate.core.policy import Go, decide
from hsgate.drain.loop import Drain
from hsgate.store import backlog, receipts
from hsgate.store.database import Database
from hsgate.store.intake import Arrival


@dataclass(frozen=True, kw_only=True)
class Urgency:
    database: Database
    drain: Drain
    settings: Callable[[], Settings]
    clock: IReactorTime

    def documents_in(self, retain: Retain, bank: str) -> frozenset[str]:
        return frozenset(
            write.document
            for rule in self.settings().urgent
            for write in retain.writes
            if rule.matches(bank, write.tags, not retain.asynchronous)
        )

    async def deliver(self, arrival: Arrival) -> bool:
        """Tell the drain of a stored retain. For a synchronous, urgent one, wait and say whether it was applied.

        The wait lasts only while the write is on its way. It never ends in an error, on which the
        client would send again what is already queued.
        """
        self.drain.write_arrived(urgent=bool(arrival.urgent))
        if arrival.retain.asynchronous or not arrival.urgent:
            return False
        try:
            for document in arrival.urgent:
                await self._wait_for(arrival, document)
            return await self._status(arrival) == "completed"
        except StoreUnavailable:
            return False

    async def _wait_for(self, arrival: Arrival, document: str) -> None:
        give_up = arrival.at + self.settings().proxy_timeout_seconds
        while self.drain.running and self.clock.seconds() < give_up:
            changed = self.drain.changed()
            work = await self.database.read(backlog.work_of, arrival.bank, document)
            on_its_way = work and work.urgent and isinstance(decide(work, await self.drain.situation()), Go)
            if not on_its_way or await self._status(arrival) != "pending":
                return
            await changed

    async def _status(self, arrival: Arrival) -> str | None:
        receipt = await self.database.read(receipts.find, arrival.retain.receipts[0], arrival.bank, arrival.caller.id)
        return receipt.status if receipt else None
