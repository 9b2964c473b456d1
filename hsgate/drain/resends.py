"""An operation that got no answer is sent again under its id, and the earlier try may still be on its way.

That try does no harm only as long as Hindsight remembers the id. So whatever would free an id waits for it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from twisted.internet.task import deferLater

from hsgate.clock import Clock
from hsgate.config.settings import Settings
from hsgate.queue import meta
from hsgate.queue.database import Database
from hsgate.queue.model import Operation


@dataclass(kw_only=True)
class Resends:
    database: Database
    settings: Callable[[], Settings]
    clock: Clock
    _last_at: float = -inf

    async def load(self) -> None:
        self._last_at = min(await self.database.read(meta.get, "last_resend", -inf), self.clock.seconds())

    async def note(self) -> None:
        self._last_at = self.clock.seconds()
        await self.database.write(meta.put, "last_resend", self._last_at)

    def may_be_in_transit(self, operation: Operation) -> bool:
        return operation.opened_at <= self._last_at and self._seconds_left() > 0

    async def wait_until_none_in_transit(self) -> None:
        if (seconds := self._seconds_left()) > 0:
            await deferLater(self.clock, seconds)

    def _seconds_left(self) -> float:
        return self._last_at + self.settings().drain.submit_timeout_seconds - self.clock.seconds()
