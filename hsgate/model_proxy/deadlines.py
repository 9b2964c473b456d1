"""When a held call is due: shortly before its client would give up on it, or Hindsight on its operation.

A call does not name its operation. So an operation is taken to have begun with the first of its job's calls that have
followed one another closely, which is never later than the truth.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from math import inf

from hsgate.gpu.arbiter import DrainWork
from hsgate.hindsight.jobs import DEFAULT_TIMEOUT, HINDSIGHTS_JOBS, ModelJob

HELD_SHARE = 5 / 6
"""The part of its timeout for which a call may be held. If the rest is too short, Hindsight's retry gets the answer."""
_GAP_WITHIN_AN_OPERATION = 15

# Hindsight's defaults are 300 s for a refresh, an hour for a retain, and two for a consolidation that gets nowhere.
_LONGEST_HOLD_OF_A_REFRESH = 60
_RETAIN_SECONDS, _LEAST_LEFT_TO_A_RETAIN = 3600, 1200
_LONGEST_HOLD_OF_A_CONSOLIDATION = 3600
_SLOWDOWN_BESIDE_PEOPLE = 2


@dataclass
class Deadlines:
    """Works out until when each call can be held. `Dispatcher` tells it of calls and timeouts, and asks it."""

    configured_timeout: float | None
    _seen_timeouts: dict[ModelJob, float] = field(default_factory=dict)
    _began: dict[ModelJob, float] = field(default_factory=dict)
    _open: Collection[ModelJob] = ()
    _closed_at: dict[ModelJob, float] = field(default_factory=dict)

    def timeout_of(self, job: ModelJob, stated: float | None) -> float:
        if stated or job not in HINDSIGHTS_JOBS:
            return stated or inf
        return self._seen_timeouts.get(job) or self.configured_timeout or DEFAULT_TIMEOUT

    def note_timed_out(self, job: ModelJob, seconds: float) -> None:
        """Note that Hindsight hung up on a call after so long, and then tried it again."""
        self._seen_timeouts[job] = seconds

    def note_answered(self, job: ModelJob, seconds: float) -> None:
        """Note that Hindsight waited so long for an answer. An earlier, quicker hang-up was then no timeout."""
        if seconds > self._seen_timeouts.get(job, inf):
            del self._seen_timeouts[job]

    def note_restart(self) -> None:
        self._seen_timeouts.clear()

    def note_open(self, jobs: Collection[ModelJob], now: float, *, has_unmarked_calls: bool) -> None:
        """Note the jobs that have calls open. A refresh goes on while any call may be its own, or keep its permit."""
        hindsight_is_calling = has_unmarked_calls or any(job in HINDSIGHTS_JOBS for job in jobs)
        self._closed_at |= dict.fromkeys(self._open, now)
        for job in list(self._began):
            if now > self._closed_at[job] + _GAP_WITHIN_AN_OPERATION:
                del self._began[job]
        self._began = dict.fromkeys(jobs, now) | self._began
        self._open = {*jobs, *([ModelJob.REFRESH] if hindsight_is_calling and ModelJob.REFRESH in self._began else [])}

    def began(self, job: ModelJob) -> float:
        return self._began[job]

    def closed_at(self, job: ModelJob) -> float:
        """When the job last had a call open. Infinite while it has."""
        return inf if job in self._open else self._closed_at.get(job, -inf)

    def due(self, job: ModelJob, arrived: float, stated_timeout: float | None, work: DrainWork | None) -> float:
        return min(arrived + HELD_SHARE * self.timeout_of(job, stated_timeout), self._by_operation(job, arrived, work))

    def _by_operation(self, job: ModelJob, arrived: float, work: DrainWork | None) -> float:
        match job:
            case ModelJob.REFRESH:
                return self._began[job] + _LONGEST_HOLD_OF_A_REFRESH
            case ModelJob.CONSOLIDATION:
                return arrived + _LONGEST_HOLD_OF_A_CONSOLIDATION
            case ModelJob.RETAIN if work and arrived >= work.began:
                needed = max(_LEAST_LEFT_TO_A_RETAIN, _SLOWDOWN_BESIDE_PEOPLE * work.seconds_left)
                return work.began + _RETAIN_SECONDS - needed
            case ModelJob.RETAIN:
                return self._began[job] + _RETAIN_SECONDS - _LEAST_LEFT_TO_A_RETAIN
        return inf
