"""What the schedule and the drain mean for a model call. It reads no disk, so it works whatever the queue's state."""

from dataclasses import dataclass, replace
from functools import cache
from math import inf

from twisted.internet.defer import Deferred
from twisted.internet.task import deferLater

from hsgate.core import Component
from hsgate.drain.loop import Drain
from hsgate.gpu.activity import Gpu
from hsgate.gpu.usage import ModelUsage
from hsgate.gpu.waits import Wait
from hsgate.hindsight.jobs import ModelJob
from hsgate.hindsight.monitor import Monitor
from hsgate.model_proxy.admission import Conditions
from hsgate.model_proxy.calls import OpenCall
from hsgate.model_proxy.permits import Permits
from hsgate.queue.model import Kind
from hsgate.schedule import policy
from hsgate.schedule.controls import Controls
from hsgate.schedule.policy import Priority, Trigger
from hsgate.schedule.scheduler import Scheduler

_ASKED_FOR = (Trigger.URGENT, Trigger.FLUSH, Trigger.MAX_AGE)
_WATCH_HINDSIGHT_EVERY_SECONDS = 2
_HINDSIGHTS_STOP_SECONDS = 30


@dataclass(kw_only=True, eq=False)
class Pacing(Component):
    drain: Drain
    scheduler: Scheduler
    controls: Controls
    monitor: Monitor
    usage: ModelUsage
    _call_ended_at: float = -inf
    _next_reading_at: float = -inf
    _not_busy_since: float = -inf
    _is_reading_signals: bool = False
    _is_watching_hindsight: bool = False

    def priority_of(self, call: OpenCall) -> Priority:
        job = self.drain.job
        if call.job is ModelJob.BACKGROUND:
            return Priority.BACKGROUND
        if self._job_is_demanded() if call.operation else self.usage.awaited[call.job]:
            return Priority.PERSON
        is_asked_for = job is not None and job.trigger in _ASKED_FOR and self.scheduler.still_allows(job)
        if is_asked_for or self.controls.flushes or self.usage.is_wanted(call.job, self.clock.seconds()):
            return Priority.ASKED_FOR
        if call.job is ModelJob.RETAIN and not call.operation:  # It has gone around the gate, and somebody may wait.
            return Priority.ASKED_FOR
        return Priority.OFF_PEAK if call.refusal else Priority.BACKGROUND  # Only a refused call can wait for hours.

    def conditions(self, *, down_until: float, any_is_running: bool) -> Conditions:
        @cache
        def in_use(priority: Priority, is_cheap_to_abort: bool) -> Wait | None:
            return policy.in_use(replace(situation, aborts_are_cheap=is_cheap_to_abort), priority)

        situation, job = replace(self.scheduler.situation_in_memory(), gpu=Gpu(self._not_busy_since)), self.drain.job
        # An operation of the drain's own finishes, as a retain does.
        consolidates = job is not None and job.work.kind is Kind.CONSOLIDATION
        is_requested = self.usage.is_wanted(ModelJob.CONSOLIDATION, situation.now) and not self.controls.flushes
        return Conditions(
            now=situation.now,
            in_use=in_use,
            closed=None if consolidates else policy.closed(situation),
            person_is_running=bool(situation.people.running),
            turns=0 if self._signals_are_due and not any_is_running else self.usage.most_at_once,
            down_until=down_until,
            more_writes_follow=job is not None and job.work.consolidates_later and not is_requested,
        )

    def held_calls_must_go_at(self, permits: Permits) -> float:
        """When Hindsight's held calls will be in a person's way, or in that of Hindsight's own stop."""
        keeps_the_drain = self.scheduler.demands and self.drain.job and not self._job_is_demanded()
        if keeps_the_drain or self.clock.seconds() < self.usage.holds_nothing_until:
            return -inf
        return permits.person_is_stuck_at(self.usage.awaited_since)

    @property
    def is_off_peak(self) -> bool:
        return policy.closed(self.scheduler.situation_in_memory()) is None

    def note_call_ended(self) -> None:
        self._call_ended_at = self._next_reading_at = self.clock.seconds()

    def watch(self) -> None:
        """While calls are held, read the busy signals, and look out for Hindsight's stop."""
        is_held = bool(self.usage.waiting) and not self.usage.running
        if is_held and self._signals_are_due and not self._is_reading_signals:
            Deferred.fromCoroutine(self._read_signals())
        if is_held and self.monitor.reachable and not self._is_watching_hindsight:
            Deferred.fromCoroutine(self._watch_hindsight())

    def _job_is_demanded(self) -> bool:
        job = self.drain.job
        return job is not None and policy.is_demanded(job.work, self.scheduler.demands)

    @property
    def _signals_are_due(self) -> bool:
        """Whether to read the busy signals now. They count background calls too, so they are read between those."""
        return bool(self.settings().busy) and self.clock.seconds() >= self._next_reading_at

    async def _read_signals(self) -> None:
        drain, began, self._is_reading_signals = self.settings().drain, self.clock.seconds(), True
        try:
            is_busy = await self.scheduler.is_gpu_busy()
        finally:
            self._is_reading_signals = False
            self.usage.on_change()
        now = self.clock.seconds()
        self._next_reading_at = now + drain.poll_interval_seconds
        if is_busy and began < self._call_ended_at + drain.spacing_seconds:  # It may still be showing that call.
            self._next_reading_at = self._call_ended_at + drain.spacing_seconds
            self._not_busy_since = self._next_reading_at - drain.quiet_seconds
        elif is_busy:
            self._not_busy_since = max(now, self._next_reading_at - drain.quiet_seconds)

    async def _watch_hindsight(self) -> None:
        """A Hindsight that stops closes its port first, and then waits for its running operations."""
        self._is_watching_hindsight = True
        try:
            while self.usage.hindsight_idle_since == inf and self.usage.waiting and not self.usage.running:
                if await self.monitor.has_stopped_listening():
                    self.usage.hold_nothing(self.clock.seconds() + _HINDSIGHTS_STOP_SECONDS)
                await deferLater(self.clock, _WATCH_HINDSIGHT_EVERY_SECONDS)
        finally:
            self._is_watching_hindsight = False
