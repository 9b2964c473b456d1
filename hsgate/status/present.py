"""One snapshot of the present, and what follows from it. Status, its checks and the metrics all read this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import isfinite

from hsgate.config.settings import Settings
from hsgate.drain.periods import Period
from hsgate.gpu.readings import Reading
from hsgate.gpu.usage import ModelUsage
from hsgate.gpu.waits import Wait, WaitReason
from hsgate.hindsight.backoff import Backoff
from hsgate.hindsight.capabilities import Observation
from hsgate.queue.model import Json
from hsgate.schedule import policy
from hsgate.schedule.policy import Job, Situation, Work
from hsgate.status import estimate
from hsgate.status.estimate import BacklogSample, Counts, Failing, Start
from hsgate.status.outlook import Outlook

BANKS_SHOWN = 50
_HOLD_A_JOB = (WaitReason.PERSON, WaitReason.RELOAD, WaitReason.BUSY)


@dataclass(frozen=True, slots=True, kw_only=True)
class QueueState:
    counts: Counts
    candidates: Sequence[Work]
    """What the scheduler would choose from."""
    banks: Sequence[Json]
    """The banks with writes, the largest first."""
    failing: Failing | None
    savings: Json
    no_facts: Json
    last_period: Period | None
    failed_flush: Period | None
    """The last flush, for as long as the oldest write that it left is queued."""
    last_drain: float
    restored_writes: int


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """The estimates take milliseconds, so each is worked out only if it is read."""

    outlook: Outlook
    queue: QueueState
    sample: BacklogSample
    has_room: bool
    job: Job | None
    """The running job. A brief poll of a postponed operation does not count as one."""
    awaits_follow_on: bool
    batch_limit: int
    last_tick: float
    has_crashed: bool
    backoff: Backoff
    usage: ModelUsage
    longest_demand_since: float
    consolidation_needs_key: bool
    stuck: Sequence[Json]
    hindsight: Observation | None
    hindsight_reachable: bool | None
    hindsight_back_at: float
    window_readings: Sequence[Reading]
    recent_errors: Mapping[int, int]
    unpaced: Sequence[Json]
    searchable_bytes: int
    partly_searched: bool
    by_meaning: bool
    why_not_by_meaning: str | None
    reload_seconds: float | None
    """What disturbing a person was last measured to cost them, or None if it has not been."""

    @property
    def settings(self) -> Settings:
        return self.outlook.settings

    @property
    def situation(self) -> Situation:
        return self.outlook.situation

    @property
    def paused(self) -> bool:
        return self.situation.now < self.situation.paused_until

    def wall_time(self, seconds: float | None) -> float | None:
        return None if seconds is None else seconds + self.situation.schedule.skew

    @cached_property
    def wait(self) -> Wait | None:
        """What the drain is waiting for, or None if it is at work or about to be."""
        situation, calls, wait = self.situation, self.usage.calls, None
        if self.paused and not situation.flushes:
            return Wait(WaitReason.PAUSED, situation.paused_until if isfinite(situation.paused_until) else None)
        if not self.job:
            wait = answer if isinstance(answer := policy.choose(self.queue.candidates, situation), Wait) else None
        elif situation.outage_until > situation.now:
            wait = Wait(WaitReason.OUTAGE, situation.outage_until)
        elif calls.is_holding:
            wait = next((Wait(reason) for reason in calls.waiting if reason in _HOLD_A_JOB), None)
        return self.outlook.what_matters(wait)

    @cached_property
    def start(self) -> Start | None:
        if self.job and not self.wait:
            return Start(self.situation.now, self.job.trigger)
        is_held = self.job and self.wait and self.wait.reason in _HOLD_A_JOB
        return None if is_held else self.outlook.start_of(self.queue.candidates, self.wait)

    @cached_property
    def operations_and_seconds(self) -> tuple[int, float | None]:
        sizes = {row["bank"]: row["bytes"] for row in self.queue.banks if row["writes"]}
        return estimate.operations_and_seconds(self.sample, self.queue.counts, sizes, self.situation, self.batch_limit)

    @cached_property
    def done_at(self) -> float | None:
        """When the backlog will be done. That is not known while anything fails."""
        seconds, is_failing = self.operations_and_seconds[1], self.backoff.failures or self.queue.failing or self.stuck
        if is_failing or self.start is None or seconds is None:
            return None
        return estimate.done_by(self.start, seconds, self.situation)

    @property
    def explanation(self) -> str:
        if self.wait is None:
            said = "An operation is under way." if self.job else "An operation is about to start."
            return said + " All else stays paused." * self.paused
        goes_on = " The running operation goes on." if self.job and self.wait.reason is WaitReason.PAUSED else ""
        return self.outlook.why(self.wait) + goes_on
