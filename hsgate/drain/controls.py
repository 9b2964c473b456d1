"""The operator's two switches, pause and flush. Both survive a restart."""

from collections.abc import Sequence
from dataclasses import astuple
from math import inf
from sqlite3 import Connection

from twisted.internet.interfaces import IReactorTime

from hsgate.core.writes import Scope
from hsgate.store import backlog, rows
from hsgate.store.database import Database
from hsgate.telemetry import logs


class Controls:
    def __init__(self, database: Database, clock: IReactorTime) -> None:
        self._database = database
        self._clock = clock
        self.paused_until = -inf
        self.flushes: list[Scope] = []

    @property
    def paused(self) -> bool:
        return self._clock.seconds() < self.paused_until

    async def load(self) -> None:
        self.paused_until = await self._database.read(rows.meta, "paused_until", -inf)
        self.flushes = [Scope(*scope) for scope in await self._database.read(rows.meta, "flushes", [])]

    async def pause(self, seconds: float | None) -> None:
        self.paused_until, self.flushes = inf if seconds is None else self._clock.seconds() + seconds, []
        await self._save()
        logs.info("paused", seconds=seconds)

    async def resume(self) -> None:
        self.paused_until = -inf
        await self._save()
        logs.info("resumed")

    async def flush(self, scope: Scope) -> None:
        await self._database.write(backlog.release, scope)
        # A new object, which the drain has not yet seen and so cannot take for finished.
        self.flushes = [*(other for other in self.flushes if other != scope), Scope(scope.bank, scope.document)]
        await self._save()
        logs.info("flush_began", bank=scope.bank, document=scope.document)

    async def end_flushes(self, scopes: Sequence[Scope]) -> None:
        left = [scope for scope in self.flushes if not any(scope is ended for ended in scopes)]
        if len(left) < len(self.flushes):
            self.flushes = left
            await self._save()
            logs.info("flush_ended")

    async def _save(self) -> None:
        paused_until, flushes = self.paused_until, [astuple(scope) for scope in self.flushes]

        def save(db: Connection) -> None:
            rows.set_meta(db, "paused_until", paused_until)
            rows.set_meta(db, "flushes", flushes)

        await self._database.write(save)
