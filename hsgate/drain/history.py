"""Keeps the record of the last eight days: the drain's periods, and a *sample* for each five minutes.

A sample has the largest backlog that was seen, and the model's seconds for people and for memory work. Nothing is
recorded for time in which the gate did not run.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime, time
from math import inf
from sqlite3 import Connection

from twisted.internet.defer import DeferredLock

from hsgate.core import Component
from hsgate.drain import ledger
from hsgate.drain.periods import KEPT_SECONDS, PeriodChange, PeriodKey, PeriodKind
from hsgate.errors import StoreUnavailable
from hsgate.gpu.clients import ClientRecord
from hsgate.gpu.load import LONGEST_SILENCE, SLOT_SECONDS
from hsgate.gpu.usage import ModelUsage
from hsgate.queue import meta, rows
from hsgate.queue.model import Scope
from hsgate.schedule.controls import Controls
from hsgate.schedule.policy import Trigger
from hsgate.schedule.scheduler import Scheduler
from hsgate.times import DAY

HEARTBEAT_SECONDS = LONGEST_SILENCE / 2
_MOST_UNSAVED = 1000
_KINDS = {Trigger.IDLE: PeriodKind.IDLE, Trigger.MAX_AGE: PeriodKind.MAX_AGE, Trigger.URGENT: PeriodKind.URGENT}


@dataclass(kw_only=True, eq=False)
class History(Component):
    """Saves the record that status shows. `Drain` tells it of each step, and a heartbeat of its own takes the samples.

    The heartbeat goes on while the drain hangs.
    """

    scheduler: Scheduler
    controls: Controls
    usage: ModelUsage
    _trigger: Trigger | None = None
    _period: PeriodKey | None = None
    _window_ends_at: float = inf
    _flushed: Sequence[Scope] = (Scope(),)
    _seen_at: float = inf
    _unsaved: list[PeriodChange] = field(default_factory=list)
    _unsaved_work: ledger.Entry | None = None
    _last_saved: object = None
    _saving: DeferredLock = field(default_factory=DeferredLock)

    async def load(self) -> None:
        saved, last = await self.database.read(lambda db: (meta.get(db, "history", {}), ledger.latest_periods(db, 1)))
        self._period = PeriodKey(last[0].kind, last[0].started_at) if last and not last[0].ended else None
        self._seen_at = saved.get("seen_at") or (last[0].until if last else self.clock.seconds())
        self.usage.clients, self.usage.missing = ClientRecord(**saved.get("clients", {})), saved.get("missing", {})

    def note_trigger(self, trigger: Trigger | None) -> None:
        """Note what set off the drain's job, or that it has none."""
        self._trigger = trigger
        self._move_on()

    def note_work(self, *, seconds: float = 0, error: str | None = None) -> None:
        """Note the time of a job that has ended, or an error that no operation's outcome has recorded."""
        before = self._unsaved_work or ledger.Entry()
        self._unsaved_work = ledger.Entry(seconds=before.seconds + seconds, error=error or before.error)

    async def save_periods(self) -> None:
        """Bring the periods on disk up to date, before an operation is counted in one or they are read."""
        self._move_on()
        if self._unsaved or self._unsaved_work:
            await self.save()

    async def save(self) -> None:
        def write(db: Connection) -> None:
            if work:
                ledger.record(db, None, work)
            for change in changes:
                ledger.change_period(db, change)
            db.executemany(
                """INSERT INTO samples VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET
                       backlog = max(coalesce(backlog, 0), coalesce(excluded.backlog, 0)),
                       people_seconds = people_seconds + excluded.people_seconds,
                       memory_seconds = memory_seconds + excluded.memory_seconds""",
                [(slot, backlog, 0, 0), *((each, None, *seconds) for each, seconds in load.items())],
            )
            db.execute("DELETE FROM samples WHERE slot < ?", (slot - KEPT_SECONDS // SLOT_SECONDS,))
            meta.put(db, "history", state | {"seen_at": self._seen_at})

        async with self._saving:
            with suppress(StoreUnavailable):  # A full disk must not stop the drain that would empty it.
                backlog = (await self.database.read(rows.tally, Scope()))["writes"]
                self._move_on()
                slot, load = int(self.clock.wall() // SLOT_SECONDS), self.usage.load.take(self.clock.wall())
                state = {"clients": asdict(self.usage.clients), "missing": dict(self.usage.missing)}
                changes, work, self._unsaved_work = list(self._unsaved), self._unsaved_work, None
                if changes or work or load or (slot, backlog, state) != self._last_saved:
                    await self.database.write(write)
                    self._unsaved, self._last_saved = self._unsaved[len(changes) :], (slot, backlog, state)

    def _move_on(self) -> None:
        """End the open period and begin the next, if another holds now."""
        now, last = self.clock.seconds(), self._period
        watched_until = now if now <= self._seen_at + LONGEST_SILENCE else self._seen_at
        period = self._present_period(now, watched_since=self._seen_at if watched_until == now else now)
        if period != last and len(self._unsaved) < _MOST_UNSAVED:
            was_a_window, was_a_flush = (
                bool(last and last.kind is kind) for kind in (PeriodKind.WINDOW, PeriodKind.FLUSH)
            )
            scopes = self._flushed if was_a_flush else [Scope()] if was_a_window else []
            ended_at = min(watched_until, self._window_ends_at if was_a_window else inf)
            has_run_its_course = was_a_flush and not (self.controls.paused or self.controls.flushes)
            self._unsaved.append(PeriodChange(ended_at, period, scopes, has_run_its_course))
            self._period = period
        window = self.scheduler.schedule.current(now)
        self._window_ends_at, self._seen_at = window.end if window else inf, now
        self._flushed = self.controls.flushes or self._flushed

    def _present_period(self, now: float, watched_since: float) -> PeriodKey | None:
        last, schedule = self._period, self.scheduler.schedule
        if window := schedule.current(now):  # One that never closes is cut into days.
            goes_on = last and last.kind is PeriodKind.WINDOW and last.started_at > max(window.start - 1, now - DAY)
            opened_at = window.start if window.start >= watched_since else now
            return last if goes_on else PeriodKey(PeriodKind.WINDOW, opened_at)
        if self.controls.flushes and last and last.kind is PeriodKind.FLUSH:
            return last
        if self.controls.flushes and self._trigger:
            return PeriodKey(PeriodKind.FLUSH, now)
        if self._trigger not in _KINDS:
            return None
        today = datetime.fromtimestamp(now + schedule.skew, schedule.zone)
        midnight = datetime.combine(today, time(), schedule.zone).timestamp()
        return PeriodKey(_KINDS[self._trigger], round(midnight - schedule.skew))
