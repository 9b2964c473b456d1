"""Notes when windows and flushes begin and end, and how large the backlog is."""

from collections.abc import Sequence
from dataclasses import dataclass
from sqlite3 import Connection

from hsgate.clock import Clock
from hsgate.drain import history, operations
from hsgate.drain.history import Period, PeriodKind, Shortfall
from hsgate.queue import rows
from hsgate.queue.database import Database
from hsgate.queue.model import Scope
from hsgate.schedule.scheduler import Scheduler
from hsgate.times import DAY

SAMPLE_SECONDS = 600


@dataclass(kw_only=True)
class History:
    database: Database
    scheduler: Scheduler
    clock: Clock
    _open: Period | None = None
    _scopes: Sequence[Scope] = (Scope(),)
    _sampled_at: float | None = None

    async def load(self) -> None:
        self._open = next((last for last in await self.database.read(history.periods, 1) if not last.ended), None)

    async def add_time(self, seconds: float) -> None:
        if self._open:
            await self.database.write(history.add, seconds=seconds)

    async def observe(self) -> None:
        """Call it between operations, so that one which overruns counts in the period in which it began."""
        now, flushes = self.clock.seconds(), self.scheduler.controls.flushes
        window = self.scheduler.schedule.current(now)
        kind = PeriodKind.FLUSH if flushes else PeriodKind.WINDOW if window else None
        last, scopes, wall = self._open, self._scopes, self.clock.wall()
        # A window that never closes is cut into days, and a restart may have come between two windows.
        since = max(self.clock.to_wall(window.start) - 1, wall - DAY) if window and not flushes else 0
        changed = kind is not (last and last.kind) or bool(last and last.started_at < since)
        silent = self._sampled_at is None or now > self._sampled_at + 2 * SAMPLE_SECONDS

        def record(db: Connection) -> Period | None:
            writes = rows.tally(db, Scope())["writes"]
            if changed and not silent:  # After a silence the gate was down, and the period ended at its last sample.
                history.sample(db, writes, wall)
            if changed and last:
                left = sum(rows.tally(db, scope)["writes"] for scope in scopes)
                history.end(db, min(left, writes), self._shortfall(db))
            if changed and kind:
                history.begin(db, kind, wall)
            history.sample(db, writes, wall)
            return history.periods(db, 1)[0] if kind else None

        if changed or self._sampled_at is None or now >= self._sampled_at + SAMPLE_SECONDS:
            self._open, self._sampled_at = await self.database.write(record), now
        self._scopes = flushes or (Scope(),)

    def _shortfall(self, db: Connection) -> Shortfall | None:
        (period,) = history.periods(db, 1)
        causes = {
            Shortfall.OUTAGE: self.scheduler.backoff.failures,
            Shortfall.STUCK: operations.stuck(db, 1),
            Shortfall.FAILED: period.failures or period.set_aside,
            Shortfall.PAUSED: self.scheduler.controls.paused,
        }
        return next((cause for cause, holds in causes.items() if holds), None)
