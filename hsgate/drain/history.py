"""The last week's windows, flushes and backlog."""

from collections.abc import Sequence
from dataclasses import dataclass
from sqlite3 import Connection

from hsgate.clock import Clock
from hsgate.drain.periods import Period, PeriodKind, Shortfall
from hsgate.queue import rows
from hsgate.queue.database import Database
from hsgate.queue.model import Scope
from hsgate.schedule.scheduler import Scheduler
from hsgate.times import DAY

KEPT_SECONDS = 7 * DAY
SAMPLE_SECONDS = 600
_MOST_PERIODS = 500
_OPEN = "id = (SELECT max(id) FROM periods) AND NOT ended"
_ANY_STUCK = f"""SELECT 1 FROM runs CROSS JOIN documents USING (bank, document) CROSS JOIN operations ON id = operation
                 WHERE {rows.STUCK}"""


@dataclass(kw_only=True)
class History:
    database: Database
    scheduler: Scheduler
    clock: Clock
    _open: Period | None = None
    _scopes: Sequence[Scope] = (Scope(),)
    _sampled_at: float | None = None

    async def load(self) -> None:
        self._open = next((last for last in await self.database.read(periods, 1) if not last.ended), None)

    async def add_time(self, seconds: float) -> None:
        if self._open:
            await self.database.write(add, seconds=seconds)

    async def observe(self) -> None:
        """Call it between operations, so that one which overruns counts in the period in which it began."""
        now, flushes = self.clock.seconds(), self.scheduler.controls.flushes
        window = self.scheduler.schedule.current(now)
        kind = PeriodKind.FLUSH if flushes else PeriodKind.WINDOW if window else None
        last, scopes, wall = self._open, self._scopes, self.clock.wall()
        # A window that never closes is cut into days, and a restart may have come between two windows.
        since = max(self.clock.to_wall(window.start) - 1, wall - DAY) if window and not flushes else 0
        changed = kind is not (last.kind if last else None) or bool(last and last.started_at < since)
        silent = self._sampled_at is None or now > self._sampled_at + 2 * SAMPLE_SECONDS

        def record(db: Connection) -> Period | None:
            writes = rows.tally(db, Scope())["writes"]
            if changed and not silent:  # After a silence the gate was down, and the period ended at its last sample.
                sample(db, writes, wall)
            if changed and last:
                left = sum(rows.tally(db, scope)["writes"] for scope in scopes)
                end(db, min(left, writes), self._shortfall(db))
            if changed and kind:
                begin(db, kind, wall)
            sample(db, writes, wall)
            return periods(db, 1)[0] if kind else None

        if changed or self._sampled_at is None or now >= self._sampled_at + SAMPLE_SECONDS:
            self._open, self._sampled_at = await self.database.write(record), now
        self._scopes = flushes or (Scope(),)

    def _shortfall(self, db: Connection) -> Shortfall | None:
        (period,) = periods(db, 1)
        causes = {
            Shortfall.OUTAGE: self.scheduler.backoff.failures,
            Shortfall.STUCK: db.execute(_ANY_STUCK).fetchone(),
            Shortfall.FAILED: period.failures or period.set_aside,
            Shortfall.PAUSED: self.scheduler.controls.paused,
        }
        return next((cause for cause, applies in causes.items() if applies), None)


def periods(db: Connection, limit: int = _MOST_PERIODS) -> list[Period]:
    """Newest first."""
    found = (dict(row) for row in db.execute("SELECT * FROM periods ORDER BY id DESC LIMIT ?", (limit,)))
    return [
        Period(
            **row
            | {
                "kind": PeriodKind(row["kind"]),
                "ended": bool(row["ended"]),
                "shortfall": Shortfall(row["shortfall"]) if row["shortfall"] else None,
            }
        )
        for row in found
    ]


def samples(db: Connection) -> list[tuple[int, int]]:
    return [(at, writes) for at, writes in db.execute("SELECT at, writes FROM samples ORDER BY at")]


def begin(db: Connection, kind: PeriodKind, now: float) -> None:
    number = db.execute("INSERT INTO periods (kind, started_at, until) VALUES (?, ?2, ?2)", (kind, now)).lastrowid or 0
    db.execute("DELETE FROM periods WHERE id <= ?", (number - _MOST_PERIODS,))


def add(db: Connection, *, delivered: int = 0, failures: int = 0, set_aside: int = 0, seconds: float = 0) -> None:
    """To the open period, if there is one."""
    db.execute(
        f"""UPDATE periods SET delivered = delivered + ?, failures = failures + ?, set_aside = set_aside + ?,
            seconds = seconds + ? WHERE {_OPEN}""",
        (delivered, failures, set_aside, seconds),
    )


def end(db: Connection, left: int, shortfall: Shortfall | None) -> None:
    """It ends at its last sample."""
    db.execute(f'UPDATE periods SET ended = 1, "left" = ?, shortfall = ? WHERE {_OPEN}', (left, shortfall))


def sample(db: Connection, writes: int, now: float) -> None:
    db.execute("INSERT OR REPLACE INTO samples VALUES (?, ?)", (int(now), writes))
    db.execute(f"UPDATE periods SET until = max(until, ?) WHERE {_OPEN}", (now,))
    db.execute(
        """DELETE FROM samples WHERE at NOT BETWEEN ? AND ?
           OR at <= (SELECT at FROM samples ORDER BY at DESC LIMIT 1 OFFSET ?)""",
        (now - KEPT_SECONDS, now, 8 * _MOST_PERIODS),
    )
    db.execute("DELETE FROM periods WHERE until < ? AND id < (SELECT max(id) FROM periods)", (now - KEPT_SECONDS,))
