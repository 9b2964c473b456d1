"""The operator's two switches, pause and flush. Each is saved before it takes effect, and survives a restart."""

from collections.abc import Sequence
from dataclasses import astuple
from math import inf
from sqlite3 import Connection

from twisted.internet.defer import DeferredLock

from hsgate.clock import Clock
from hsgate.gpu.usage import ModelUsage
from hsgate.hindsight.jobs import ModelJob
from hsgate.queue import meta
from hsgate.queue.database import Database
from hsgate.queue.model import Scope
from hsgate.schedule import backlog
from hsgate.telemetry import logs


class Controls:
    def __init__(self, database: Database, usage: ModelUsage, clock: Clock) -> None:
        self._usage = usage
        self._database = database
        self._clock = clock
        self._lock = DeferredLock()
        self.paused_until = -inf
        self.flushes: list[Scope] = []

    @property
    def paused(self) -> bool:
        return self._clock.seconds() < self.paused_until

    async def load(self) -> None:
        self.paused_until = await self._database.read(meta.get, "paused_until", -inf)
        self.flushes = [Scope(*scope) for scope in await self._database.read(meta.get, "flushes", [])]

    async def pause(self, seconds: float | None) -> None:
        async with self._lock:
            await self._set(inf if seconds is None else self._clock.seconds() + seconds, [])
        self._usage.forget_wants()
        logs.info("paused", seconds=seconds)

    async def resume(self) -> None:
        async with self._lock:
            await self._set(-inf, self.flushes)
        logs.info("resumed")

    async def flush(self, scope: Scope) -> None:
        async with self._lock:
            await self._database.write(backlog.clear_backoff, scope)
            # A new object, which the drain has not yet seen and so cannot take for finished.
            others = [other for other in self.flushes if other != scope]
            await self._set(self.paused_until, [*others, Scope(scope.bank, scope.document)])
        self._usage.want(ModelJob, self._clock.seconds())
        logs.info("flush_began", bank=scope.bank, document=scope.document)

    async def end_flushes(self, scopes: Sequence[Scope]) -> None:
        async with self._lock:
            left = [scope for scope in self.flushes if not any(scope is ended for ended in scopes)]
            if len(left) < len(self.flushes):
                await self._set(self.paused_until, left)
                logs.info("flush_ended")

    async def _set(self, paused_until: float, flushes: list[Scope]) -> None:
        def save(db: Connection) -> None:
            meta.put(db, "paused_until", paused_until)
            meta.put(db, "flushes", [astuple(scope) for scope in flushes])

        await self._database.write(save)
        self.paused_until, self.flushes = paused_until, flushes
