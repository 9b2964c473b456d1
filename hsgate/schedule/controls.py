"""The operator's two switches, pause and flush. Each is saved before it takes effect, and survives a restart."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from math import inf
from sqlite3 import Connection

from twisted.internet.defer import DeferredLock

from hsgate.core import Component
from hsgate.gpu.usage import ModelUsage
from hsgate.hindsight.jobs import ModelJob
from hsgate.queue import meta
from hsgate.queue.model import Scope
from hsgate.schedule import backlog
from hsgate.telemetry import logs


@dataclass(kw_only=True, eq=False)
class Controls(Component):
    usage: ModelUsage
    paused_until: float = -inf
    paused_after_restore: bool = False
    """Whether the gate paused itself, because a restored backup may bring back what has been deleted."""
    flushes: list[Scope] = field(default_factory=list)
    _lock: DeferredLock = field(default_factory=DeferredLock)

    @property
    def paused(self) -> bool:
        return self.clock.seconds() < self.paused_until

    async def load(self) -> None:
        self.paused_until = await self.database.read(meta.get, "paused_until", -inf)
        self.paused_after_restore = await self.database.read(meta.get, "paused_after_restore", False)
        self.flushes = [Scope(*scope) for scope in await self.database.read(meta.get, "flushes", [])]

    async def pause(self, seconds: float | None, *, after_restore: bool = False) -> None:
        async with self._lock:
            self.paused_after_restore = after_restore
            await self._set(inf if seconds is None else self.clock.seconds() + seconds, [])
        self.usage.forget_wants()
        logs.info("paused", seconds=seconds)

    async def resume(self) -> None:
        async with self._lock:
            self.paused_after_restore = False
            await self._set(-inf, self.flushes)
        logs.info("resumed")

    async def flush(self, scope: Scope) -> None:
        async with self._lock:
            await self.database.write(backlog.clear_backoff, scope)
            # A new object, which the drain has not yet seen and so cannot take for finished.
            others = [other for other in self.flushes if other != scope]
            await self._set(self.paused_until, [*others, Scope(scope.bank, scope.document)])
        self.usage.want(ModelJob, self.clock.seconds())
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
            meta.put(db, "paused_after_restore", self.paused_after_restore)
            meta.put(db, "flushes", [astuple(scope) for scope in flushes])

        await self.database.write(save)
        self.paused_until, self.flushes = paused_until, flushes
