"""The operator's two switches, pause and flush. Each is saved before it takes effect, and survives a restart."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from math import inf
from sqlite3 import Connection

from twisted.internet.defer import DeferredLock

from hsgate.core import Component
from hsgate.gpu.arbiter import Arbiter
from hsgate.hindsight.jobs import HINDSIGHTS_JOBS
from hsgate.queue import meta
from hsgate.queue.model import Flush, Scope
from hsgate.schedule import backlog
from hsgate.telemetry import logs


@dataclass(kw_only=True, eq=False)
class Controls(Component):
    """The present pause and flushes. The admin API sets them, and `Scheduler` reads them."""

    arbiter: Arbiter
    paused_until: float = -inf
    paused_after_restore: bool = False
    """Whether the gate paused itself, because a restored backup may bring back what has been deleted."""
    flushes: list[Flush] = field(default_factory=list)
    last_flushed_at: float = -inf
    _lock: DeferredLock = field(default_factory=DeferredLock)

    @property
    def paused(self) -> bool:
        return self.clock.seconds() < self.paused_until

    async def load(self) -> None:
        self.paused_until = await self.database.read(meta.get, "paused_until", -inf)
        self.paused_after_restore = await self.database.read(meta.get, "paused_after_restore", False)
        self.flushes = [Flush(*flush) for flush in await self.database.read(meta.get, "flushes", [])]

    async def pause(self, seconds: float | None, *, after_restore: bool = False) -> None:
        async with self._lock:
            self.paused_after_restore = after_restore
            await self._set(inf if seconds is None else self.clock.seconds() + seconds, [])
        logs.info("paused", seconds=seconds)

    async def resume(self) -> None:
        async with self._lock:
            self.paused_after_restore = False
            await self._set(-inf, self.flushes)
        logs.info("resumed")

    async def flush(self, scope: Scope) -> Flush:
        async with self._lock:
            await self.database.write(backlog.clear_backoff, scope)
            # A new object, which the drain has not yet seen and so cannot take for finished.
            flush = Flush(scope.bank, scope.document, await self.database.read(backlog.newest_arrival))
            await self._set(self.paused_until, [*(other for other in self.flushes if other.scope != scope), flush])
        self.last_flushed_at = self.clock.seconds()
        self.arbiter.note_cut(None)
        self.arbiter.person_asked_for(HINDSIGHTS_JOBS)
        logs.info("flush_began", bank=scope.bank, document=scope.document)
        return flush

    async def end_flushes(self, ended: Sequence[Flush]) -> None:
        async with self._lock:
            left = [flush for flush in self.flushes if not any(flush is each for each in ended)]
            if len(left) < len(self.flushes):
                await self._set(self.paused_until, left)
                logs.info("flush_ended")

    async def _set(self, paused_until: float, flushes: list[Flush]) -> None:
        def save(db: Connection) -> None:
            meta.put(db, "paused_until", paused_until)
            meta.put(db, "paused_after_restore", self.paused_after_restore)
            meta.put(db, "flushes", [astuple(flush) for flush in flushes])

        await self.database.write(save)
        self.paused_until, self.flushes = paused_until, flushes
