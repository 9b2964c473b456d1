"""What the model proxy has seen, for the drain and for status. Without the proxy, all of it stays empty."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum, auto
from math import inf

from hsgate.gpu.activity import Traffic
from hsgate.hindsight.jobs import ModelJob

PERSON = "person"
"""The name under which people's requests stand beside the jobs in the totals."""
_WANTED_SECONDS = 30  # Longer than Hindsight takes to start an operation, or to go from one call to the next.


class HoldReason(StrEnum):
    PERSON = auto()
    QUIET = auto()
    BUSY = auto()
    RECALL = auto()
    OUTSIDE_WINDOW = auto()
    PAUSED = auto()
    TURN = auto()
    """`model.parallel` calls are running."""


SCHEDULED = (HoldReason.OUTSIDE_WINDOW, HoldReason.PAUSED)


class Measure(StrEnum):
    CALLS = auto()
    SECONDS = auto()
    OFF_PEAK_SECONDS = auto()
    EVALUATED_TOKENS = auto()
    CACHED_TOKENS = auto()
    GENERATED_TOKENS = auto()
    ABORTS = auto()
    WASTED_SECONDS = auto()
    DEFERRALS = auto()
    LET_THROUGH = auto()


@dataclass(frozen=True, slots=True)
class TimeoutTooShort:
    """A call had to go while it should have waited, or Hindsight would have given up on it."""

    at: float
    timeout: float
    variable: str
    """The timeout to raise."""


@dataclass
class ModelUsage:
    totals: defaultdict[str, defaultdict[str, float]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(float))
    )
    """The totals by job, and then by measure."""
    people: Traffic = field(default_factory=Traffic)
    running: int = 0
    waiting: Counter[HoldReason] = field(default_factory=Counter)
    too_short: dict[ModelJob, TimeoutTooShort] = field(default_factory=dict)
    missing: dict[ModelJob, bool] = field(default_factory=dict)
    """Jobs whose calls did not come when they should have, each with whether a person's came instead."""
    _arrived_at: dict[ModelJob, float] = field(default_factory=dict)
    _deferred_until: dict[ModelJob, float] = field(default_factory=dict)
    _wanted_until: dict[ModelJob, float] = field(default_factory=dict)
    _requests: Counter[ModelJob] = field(default_factory=Counter)
    _held_seconds: float = 0
    _held_since: float | None = None

    def add(self, job: str, measure: Measure, amount: float = 1) -> None:
        self.totals[job][measure] += amount

    # Time that is not work.

    def held_seconds(self, now: float) -> float:
        """The total time for which calls have waited for people while none ran, and that aborts have thrown away."""
        return self._held_seconds + (0 if self._held_since is None else now - self._held_since)

    def note_calls(self, running: int, waiting: Counter[HoldReason], now: float) -> None:
        self._held_seconds, self.running, self.waiting = self.held_seconds(now), running, waiting
        is_held = not running and any(reason not in SCHEDULED for reason in waiting)
        self._held_since = now if is_held else None

    def note_abort(self, job: ModelJob, wasted: float) -> None:
        self.add(job, Measure.ABORTS)
        self.add(job, Measure.WASTED_SECONDS, wasted)
        self._held_seconds += wasted

    @property
    def waits_for_the_schedule(self) -> bool:
        return any(reason in SCHEDULED for reason in self.waiting)

    # Work that somebody has asked for.

    def want(self, jobs: Iterable[ModelJob], now: float) -> None:
        """Give these jobs priority. Hindsight merges new requests into a deferred job, so it lasts until its retry."""
        for job in jobs:
            self._wanted_until[job] = max(now, self._deferred_until.get(job, now)) + _WANTED_SECONDS

    def forget_wants(self) -> None:
        self._wanted_until.clear()

    def request_began(self, job: ModelJob) -> None:
        self._requests[job] += 1

    def request_ended(self, job: ModelJob) -> None:
        self._requests[job] -= 1

    def wanted(self, now: float) -> frozenset[ModelJob]:
        return frozenset(job for job in ModelJob if self._requests[job] or now < self._wanted_until.get(job, -inf))

    def note_deferral(self, job: ModelJob, until: float) -> None:
        self.add(job, Measure.DEFERRALS)
        self._deferred_until[job] = until

    # Whether Hindsight is set up to use the proxy.

    def note_arrival(self, job: ModelJob, timeout: float, now: float) -> None:
        self._arrived_at[job] = now
        self.missing.pop(job, None)
        if job in self.too_short and timeout > self.too_short[job].timeout:
            del self.too_short[job]

    def expect_calls(self, job: ModelJob, since: float) -> None:
        """Note a job's calls as missing if none has come since Hindsight began work of that job."""
        if self._arrived_at.get(job, -inf) < since:
            self.missing[job] = self.people.last >= since
