"""What the schedule and the drain mean for a model call. It reads no disk, so it works whatever the queue's state."""

from dataclasses import dataclass
from math import inf

from hsgate.core import Component
from hsgate.drain.loop import Drain
from hsgate.gpu.usage import HoldReason, ModelUsage
from hsgate.hindsight.jobs import OPERATION_TIMEOUTS, ModelJob
from hsgate.model_proxy.admission import Conditions, Hold
from hsgate.queue.model import Kind
from hsgate.schedule import policy
from hsgate.schedule.policy import Situation, Trigger, WaitReason
from hsgate.schedule.scheduler import Scheduler

_ASKED_FOR = (Trigger.URGENT, Trigger.FLUSH, Trigger.MAX_AGE)
_CALLS_IN_A_BATCH = 4  # A consolidation shows progress only after a batch, which may take several calls in a row.
_GAP_WITHIN_A_REFRESH = 10


@dataclass(kw_only=True, eq=False)
class Pacing(Component):
    drain: Drain
    scheduler: Scheduler
    usage: ModelUsage
    _call_ended_at: float = -inf
    _next_reading_at: float = -inf
    _busy_until: float = -inf
    _refresh_began_at: float = -inf
    _refresh_ended_at: float = -inf

    def conditions(self, *, parallel: int, is_stopping: bool) -> Conditions:
        situation, job = self.scheduler.situation_in_memory(), self.drain.job
        is_asked_for = job is not None and job.trigger in _ASKED_FOR and self.scheduler.still_allows(job)
        wants_all = is_asked_for or situation.flushes or situation.demands
        # An operation of the drain's own finishes, as a retain does.
        consolidates = job is not None and job.work.kind is Kind.CONSOLIDATION
        return Conditions(
            now=situation.now,
            parallel=parallel,
            quiet_seconds=situation.drain.quiet_seconds,
            people=self.usage.people,
            closed=None if consolidates else _closed(situation),
            in_use=self._in_use(situation),
            wanted=frozenset(ModelJob) if wants_all else self.usage.wanted(situation.now),
            is_stopping=is_stopping,
        )

    @property
    def is_off_peak(self) -> bool:
        return _closed(self.scheduler.situation_in_memory()) is None

    def operation_deadline(self, job: ModelJob, raised_timeout: float | None, *, others: bool) -> float:
        """For a call that has just come: when it must have ended, for its operation to end in time.

        `others` says that calls of the same job are waiting or running.
        """
        now, timeout = self.clock.seconds(), raised_timeout or OPERATION_TIMEOUTS[job]
        if job is ModelJob.CONSOLIDATION:
            return now + (raised_timeout or timeout / _CALLS_IN_A_BATCH)
        if job is ModelJob.REFRESH:  # Nothing shows where one ends, so calls in quick succession count as one.
            if not others and now > self._refresh_ended_at + _GAP_WITHIN_A_REFRESH:
                self._refresh_began_at = now
            return self._refresh_began_at + timeout
        if (running := self.drain.job) is None:
            return now + timeout
        if running.work.kind is Kind.MULTI_ITEM:  # The drain's own request ends then.
            timeout = min(timeout, self.settings().drain.op_deadline_seconds)
        situation = self.scheduler.situation_in_memory()
        expected = policy.duration_model_for(running.work.kind, situation).at_most(running.work.size)
        return running.started + timeout - max(expected - running.seconds_of_work(now), 0)

    def note_call_ended(self, job: ModelJob) -> None:
        self._call_ended_at = self._next_reading_at = self.clock.seconds()
        if job is ModelJob.REFRESH:
            self._refresh_ended_at = self._call_ended_at

    @property
    def signals_are_due(self) -> bool:
        """Whether to read the busy signals now. They count Hindsight's own calls, so they are read between those."""
        return bool(self.settings().busy) and self.clock.seconds() >= self._next_reading_at

    async def read_signals(self) -> None:
        drain, began = self.settings().drain, self.clock.seconds()
        is_busy = await self.scheduler.is_gpu_busy()
        now = self.clock.seconds()
        self._next_reading_at = now + drain.poll_interval_seconds
        if is_busy and began < self._call_ended_at + drain.spacing_seconds:  # It may still be showing that call.
            self._busy_until = self._next_reading_at = self._call_ended_at + drain.spacing_seconds
        elif is_busy:
            self._busy_until = now + max(drain.quiet_seconds, drain.poll_interval_seconds)

    def _in_use(self, situation: Situation) -> Hold | None:
        now = situation.now
        if now < (until := situation.traffic.delays_until(now, situation.drain.quiet_seconds)):
            return Hold(HoldReason.RECALL, until)
        return Hold(HoldReason.BUSY, self._busy_until) if now < self._busy_until else None


def _closed(situation: Situation) -> Hold | None:
    if (wait := policy.closed(situation)) is None:
        return None
    reason = HoldReason.PAUSED if wait.reason is WaitReason.PAUSED else HoldReason.OUTSIDE_WINDOW
    return Hold(reason, inf if wait.until is None else wait.until)
