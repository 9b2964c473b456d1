"""The last week's periods and backlog: when a period begins and ends. `ledger` counts what happens in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, time
from itertools import takewhile
from math import inf
from sqlite3 import Connection

from hsgate.core import Component
from hsgate.drain import ledger
from hsgate.drain.periods import Period, PeriodKind, Shortfall
from hsgate.hindsight.backoff import Backoff
from hsgate.queue import rows
from hsgate.queue.model import Scope
from hsgate.schedule.controls import Controls
from hsgate.schedule.policy import Trigger
from hsgate.schedule.scheduler import Scheduler
from hsgate.schedule.windows import Schedule, Span
from hsgate.times import DAY

KEPT_SECONDS = 7 * DAY
SAMPLE_SECONDS = 600
_MOST_PERIODS = 500
_SHORTEST_ABSENCE = 60
_KINDS = {Trigger.IDLE: PeriodKind.IDLE, Trigger.MAX_AGE: PeriodKind.MAX_AGE, Trigger.URGENT: PeriodKind.URGENT}
_BLOCKING = f"""SELECT count(*), total({rows.CLEARS_BY_ITSELF}) FROM runs CROSS JOIN documents USING (bank, document)
                CROSS JOIN operations ON id = operation WHERE {rows.BLOCKING}"""


@dataclass(kw_only=True, eq=False)
class History(Component):
    scheduler: Scheduler
    controls: Controls
    backoff: Backoff
    _open: Period | None = None
    _scopes: Sequence[Scope] = (Scope(),)
    _sampled_at: float = -inf
    _seen_at: float | None = None
    """When the gate is last known to have been running."""

    async def load(self) -> None:
        self._open = next((last for last in await self.database.read(periods, 1) if not last.ended), None)
        if last_samples := (await self.database.read(samples))[-1:]:
            self._seen_at = last_samples[0][0] - self.clock.skew

    async def add_time(self, seconds: float) -> None:
        await self.database.write(ledger.record, None, ledger.Entry(seconds=seconds))

    async def notice_absence(self) -> None:
        """Record the windows that closed while the gate was stopped or the machine slept. Call it at every step."""
        now, seen_at = self.clock.seconds(), self._seen_at
        if seen_at is not None and now > seen_at + _SHORTEST_ABSENCE + self.settings().drain.poll_interval_seconds:
            skew = self.clock.skew
            spans = Schedule.of(self.settings(), skew=skew).upcoming(max(seen_at, now - KEPT_SECONDS))
            closed = [Span(each.start + skew, each.end + skew) for each in takewhile(lambda s: s.end <= now, spans)]
            if closed:
                await self.database.write(_record_missed, closed, self._open)
                self._open = None
        self._seen_at = now

    async def observe(self, starting: Trigger | None) -> None:
        """Begin and end periods. Call it between operations, so that one which overruns counts where it began."""
        now, wall, last, scopes = self.clock.seconds(), self.clock.wall(), self._open, self._scopes
        kind, since = self._present_period(starting)
        changed = kind is not (last.kind if last else None) or bool(last and last.started_at < since)
        silent = now > self._sampled_at + 2 * SAMPLE_SECONDS

        def record(db: Connection) -> Period | None:
            writes = rows.tally(db, Scope())["writes"]
            if changed and not silent:  # After a silence the gate was down, and the period ended at its last sample.
                _sample(db, writes, wall)
            if changed and last:
                left = 0 if last.kind.lasts_a_day else sum(rows.tally(db, scope)["writes"] for scope in scopes)
                _end(db, min(left, writes), None if last.kind.lasts_a_day else self._shortfall(db))
            if changed and kind:
                _begin(db, kind, wall, since)
            _sample(db, writes, wall)
            return periods(db, 1)[0] if kind else None

        if changed or now >= self._sampled_at + SAMPLE_SECONDS:
            self._open, self._sampled_at = await self.database.write(record), now
        self._scopes = self.controls.flushes if kind is PeriodKind.FLUSH else (Scope(),)

    def _present_period(self, starting: Trigger | None) -> tuple[PeriodKind | None, float]:
        """The present period's kind, and the earliest wall time at which a row of that kind is still this period."""
        wall, zone = self.clock.wall(), self.settings().zone
        if window := self.scheduler.schedule.current(self.clock.seconds()):
            # A window that never closes is cut into days, and a restart may have come between two windows.
            return PeriodKind.WINDOW, max(self.clock.to_wall(window.start) - 1, wall - DAY)
        if self.controls.flushes:
            return PeriodKind.FLUSH, 0
        if starting in _KINDS:
            return _KINDS[starting], datetime.combine(datetime.fromtimestamp(wall, zone), time(), zone).timestamp()
        return None, 0

    def _shortfall(self, db: Connection) -> Shortfall | None:
        (period,) = periods(db, 1)
        held, clearing = db.execute(_BLOCKING).fetchone()
        causes = {
            Shortfall.OUTAGE: self.backoff.failures,
            Shortfall.STUCK: held > clearing,
            Shortfall.FAILED: period.failures or period.set_aside or clearing,
            Shortfall.PAUSED: self.controls.paused,
        }
        return next((cause for cause, applies in causes.items() if applies), None)


def periods(db: Connection, limit: int = _MOST_PERIODS, kind: PeriodKind | None = None) -> list[Period]:
    """The periods: the one that is open, and then the latest first."""
    query = "SELECT * FROM periods WHERE kind = coalesce(?, kind) ORDER BY ended, until DESC, id DESC LIMIT ?"
    found = []
    for row in db.execute(query, (kind, limit)):
        shortfall = Shortfall(row["shortfall"]) if row["shortfall"] else None
        typed = {"kind": PeriodKind(row["kind"]), "ended": bool(row["ended"]), "shortfall": shortfall}
        found.append(Period(**dict(row) | typed))
    return found


def samples(db: Connection) -> list[tuple[int, int]]:
    return [(at, writes) for at, writes in db.execute("SELECT at, writes FROM samples ORDER BY at")]


def _record_missed(db: Connection, windows: Sequence[Span], unended: Period | None) -> None:
    writes = rows.tally(db, Scope())["writes"]
    if unended:
        _end(db, 0 if unended.kind.lasts_a_day else writes, None if unended.kind.lasts_a_day else Shortfall.MISSED)
    for window in windows:
        has_a_row = "SELECT 1 FROM periods WHERE kind = ? AND started_at >= ?"
        if writes and not db.execute(has_a_row, (PeriodKind.WINDOW, window.start - 1)).fetchone():
            db.execute(
                'INSERT INTO periods (kind, started_at, until, ended, "left", shortfall) VALUES (?, ?, ?, 1, ?, ?)',
                (PeriodKind.WINDOW, window.start, window.end - 1, writes, Shortfall.MISSED),
            )


def _begin(db: Connection, kind: PeriodKind, now: float, since: float) -> None:
    if kind.lasts_a_day:
        todays = (
            "UPDATE periods SET ended = 0 WHERE id = (SELECT max(id) FROM periods WHERE kind = ? AND started_at >= ?)"
        )
        if db.execute(todays, (kind, since)).rowcount:
            return
    number = db.execute("INSERT INTO periods (kind, started_at, until) VALUES (?, ?2, ?2)", (kind, now)).lastrowid or 0
    db.execute("DELETE FROM periods WHERE id <= ?", (number - _MOST_PERIODS,))


def _end(db: Connection, left: int, shortfall: Shortfall | None) -> None:
    """End the open period, at its last sample."""
    db.execute('UPDATE periods SET ended = 1, "left" = ?, shortfall = ? WHERE NOT ended', (left, shortfall))


def _sample(db: Connection, writes: int, now: float) -> None:
    db.execute("INSERT OR REPLACE INTO samples VALUES (?, ?)", (int(now), writes))
    db.execute("UPDATE periods SET until = max(until, ?) WHERE NOT ended", (now,))
    db.execute(
        """DELETE FROM samples WHERE at NOT BETWEEN ? AND ?
           OR at <= (SELECT at FROM samples ORDER BY at DESC LIMIT 1 OFFSET ?)""",
        (now - KEPT_SECONDS, now, 8 * _MOST_PERIODS),
    )
    db.execute("DELETE FROM periods WHERE until < ? AND id < (SELECT max(id) FROM periods)", (now - KEPT_SECONDS,))
