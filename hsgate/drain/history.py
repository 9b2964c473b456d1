"""Keeps the timeline, and begins and ends its periods by the clock.

The drain and the model proxy say when something changes. A heartbeat of its own goes on while they hang, so a silence
means that the gate was off.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime, time
from itertools import pairwise, takewhile
from math import inf
from sqlite3 import Connection

from twisted.internet.defer import DeferredLock

from hsgate.core import Component
from hsgate.drain import periods
from hsgate.drain.periods import Change
from hsgate.drain.timeline import GIVING_WAY, KEPT_SECONDS, NO_PERIOD, WORK, Activity, PeriodKey, PeriodKind, Timeline
from hsgate.errors import StoreUnavailable
from hsgate.gpu.arbiter import Arbiter
from hsgate.gpu.people import Service
from hsgate.gpu.usage import ModelUsage
from hsgate.gpu.waits import WaitReason
from hsgate.hindsight.jobs import ModelJob
from hsgate.queue import meta
from hsgate.queue.model import Scope
from hsgate.schedule.controls import Controls
from hsgate.schedule.policy import Trigger
from hsgate.schedule.scheduler import Scheduler
from hsgate.schedule.windows import Schedule
from hsgate.times import DAY

HEARTBEAT_SECONDS = 30
_LONGEST_SILENCE = 2 * HEARTBEAT_SECONDS
_SAVE_WHILE_IDLE_SECONDS = 600
_IDLE = (WaitReason.EMPTY, WaitReason.OUTSIDE_WINDOW)
_LAST_CALL_SECONDS = 3600  # A write that comes this close to a window's end, or in its second half, may miss it.
_MOST_UNSAVED = 1000
_KINDS = {Trigger.IDLE: PeriodKind.IDLE, Trigger.MAX_AGE: PeriodKind.MAX_AGE, Trigger.URGENT: PeriodKind.URGENT}


@dataclass(kw_only=True, eq=False)
class History(Component):
    scheduler: Scheduler
    controls: Controls
    arbiter: Arbiter
    usage: ModelUsage
    timeline: Timeline = field(default_factory=Timeline)
    activity: str = Activity.OFF
    _of_the_drain: str = WaitReason.EMPTY
    _trigger: Trigger | None = None
    _has_chat: bool = False
    _period: PeriodKey = NO_PERIOD
    _flushed: Sequence[Scope] = (Scope(),)
    _unsaved: list[Change] = field(default_factory=list)
    _seen_at: float = inf
    _saved_at: float = inf
    _is_idle: bool = True
    """Whether nothing has happened since the last save."""
    _saving: DeferredLock = field(default_factory=DeferredLock)

    async def load(self) -> None:
        saved, last, stretches = await self.database.read(
            lambda db: (meta.get(db, "timeline", {}), periods.latest(db, 1), periods.stretches(db))
        )
        self.timeline.worked = saved.get("worked", 0)
        for stretch in stretches:
            self.timeline.put(stretch)
        self._period = last[0].key if last and not last[0].ended else NO_PERIOD
        self._seen_at = self._saved_at = saved.get("seen_at") or (last[0].until if last else self.clock.seconds())
        self.usage.service = Service(**saved.get("service", {}))
        self.usage.missing = saved.get("missing", {})

    def note_drain(self, activity: str, trigger: Trigger | None) -> None:
        """Note what the drain is doing from now on, and what set off its job if it has one."""
        self._of_the_drain, self._trigger = activity, trigger
        self.observe()

    def observe(self) -> None:
        """Add the time since the last look to the timeline, and look again."""
        now = self.clock.seconds()
        start = min(max(self._seen_at, now - KEPT_SECONDS), now)
        was_off = self.activity == Activity.OFF or now > start + _LONGEST_SILENCE
        schedule = self.scheduler.schedule
        if was_off:
            self._add_time_off(start, now)
        else:
            self._add_time_on(schedule, start, now)
        self._enter(schedule, now, self._trigger)
        self._seen_at, self.activity = now, self._present_activity()
        self._has_chat = bool(self.arbiter.state.people.running)
        self._is_idle &= self.activity in _IDLE and not (self._has_chat or was_off)

    async def beat(self) -> None:
        self.observe()
        if not self._is_idle or self._unsaved or self.clock.seconds() >= self._saved_at + _SAVE_WHILE_IDLE_SECONDS:
            await self.save()

    async def save_periods(self) -> None:
        """Bring the periods on disk up to date, before an operation is counted in one or they are read."""
        self.observe()
        if self._unsaved:
            await self.save()

    async def save(self) -> None:
        def write(db: Connection) -> None:
            for change in changes:
                periods.apply(db, change)
            periods.save_stretches(db, stretches, oldest_slot)
            meta.put(db, "timeline", state)

        async with self._saving:
            self.observe()
            now, changes = self._seen_at, list(self._unsaved)
            stretches, oldest_slot = self.timeline.since(self._saved_at), self.timeline.forget_old(now)
            service, missing = asdict(self.usage.service), dict(self.usage.missing)
            state = {"seen_at": now, "worked": self.timeline.worked, "service": service, "missing": missing}
            with suppress(StoreUnavailable):  # A full disk must not stop the drain that would empty it.
                await self.database.write(write)
                self._unsaved, self._saved_at, self._is_idle = self._unsaved[len(changes) :], now, True

    def _add_time_on(self, schedule: Schedule, start: float, now: float) -> None:
        for begin, end in _cut_at_windows(schedule, start, now):
            if begin > start:
                self._enter(schedule, begin, self._trigger)
            self.timeline.add(self.activity, self._period, begin, end)
        if self._has_chat:
            self.timeline.add(Activity.CHAT, NO_PERIOD, start, now)

    def _add_time_off(self, start: float, now: float) -> None:
        """Add time in which the gate did not run. No signal was read then, so only windows with set times count."""
        schedule = self._timed_schedule
        for begin, end in _cut_at_windows(schedule, start, now):
            self._enter(schedule, begin, None)
            self.timeline.add(Activity.OFF, self._period, begin, end)

    @property
    def _timed_schedule(self) -> Schedule:
        return Schedule.of(self.settings(), skew=self.clock.skew)

    def _present_activity(self) -> str:
        calls = self.usage.calls
        if self._of_the_drain in WORK and calls.is_holding:
            if calls.model_is_down:
                return Activity.MODEL_FAILING
            return next((reason for reason in calls.waiting if reason in GIVING_WAY), self._of_the_drain)
        is_consolidating = calls.running[ModelJob.CONSOLIDATION] or calls.running[ModelJob.REFRESH]
        return Activity.CONSOLIDATING if is_consolidating and not self._trigger else self._of_the_drain

    def _enter(self, schedule: Schedule, at: float, trigger: Trigger | None) -> None:
        """Move on to the period that holds at that moment."""
        last, period = self._period, self._period_at(schedule, at, trigger)
        if period != last and len(self._unsaved) < _MOST_UNSAVED:
            scopes = {PeriodKind.WINDOW.value: [Scope()], PeriodKind.FLUSH.value: self._flushed}.get(last.kind, ())
            self._unsaved.append(Change(at, period, scopes, self._due_by(last, at)))
            self._period = period
        self._flushed = self.controls.flushes or self._flushed

    def _period_at(self, schedule: Schedule, at: float, trigger: Trigger | None) -> PeriodKey:
        last = self._period
        if window := schedule.current(at):  # One that never closes is cut into days.
            goes_on = last.kind == PeriodKind.WINDOW and last.started_at > max(window.start - 1, at - DAY)
            return last if goes_on else PeriodKey(PeriodKind.WINDOW, at)
        if self.controls.flushes and (trigger or last.kind == PeriodKind.FLUSH):
            return last if last.kind == PeriodKind.FLUSH else PeriodKey(PeriodKind.FLUSH, at)
        if trigger not in _KINDS:
            return NO_PERIOD
        today = datetime.fromtimestamp(at + schedule.skew, schedule.zone)
        return PeriodKey(
            _KINDS[trigger], round(datetime.combine(today, time(), schedule.zone).timestamp() - schedule.skew)
        )

    def _due_by(self, ending: PeriodKey, at: float) -> float | None:
        """A flush promises to deliver unless it is paused, and a window if it has times and has run its course."""
        if ending.kind == PeriodKind.FLUSH:
            return None if self.controls.paused or self.controls.flushes else ending.started_at
        if ending.kind == PeriodKind.WINDOW and self._timed_schedule.current(at - 1):
            return at - min((at - ending.started_at) / 2, _LAST_CALL_SECONDS)
        return None


def _cut_at_windows(schedule: Schedule, start: float, end: float) -> Iterator[tuple[float, float]]:
    spans = takewhile(lambda span: span.start < end, schedule.spans_from(start))
    edges = [edge for span in spans for edge in (span.start, span.end) if start < edge < end]
    return pairwise([start, *edges, end] if start < end else [])
