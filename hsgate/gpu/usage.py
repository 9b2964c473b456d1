"""The model proxy's counts, for status and the metrics. Without the proxy they stay empty."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import StrEnum, auto
from math import inf

from hsgate.gpu.clients import ClientRecord
from hsgate.gpu.context import MemoryModel
from hsgate.gpu.load import Load
from hsgate.gpu.waits import WaitReason
from hsgate.hindsight.jobs import HINDSIGHTS_JOBS, ModelJob

PERSON = "person"
"""The name under which people's requests stand beside the jobs in the totals."""


class Measure(StrEnum):
    CALLS = auto()
    SECONDS = auto()
    EVALUATED_TOKENS = auto()
    CACHED_TOKENS = auto()
    EVALUATED_OR_CACHED_TOKENS = auto()
    GENERATED_TOKENS = auto()
    THINKING_TOKENS = auto()
    ABORTS = auto()
    WASTED_SECONDS = auto()
    LET_THROUGH = auto()


@dataclass(frozen=True, slots=True)
class CallCounts:
    """The background calls that are open now."""

    running: Counter[ModelJob] = field(default_factory=Counter)
    waiting: Counter[WaitReason] = field(default_factory=Counter)
    most_at_once: int = 1
    is_holding: bool = False
    """Whether Hindsight has calls that wait, and none that runs."""
    model_is_down_until: float = -inf
    """Until when the last failure to reach Hindsight's model server shows that it is down."""

    @property
    def last_try_failed(self) -> bool:
        return self.model_is_down_until > -inf

    def wait_for_the_model(self, now: float) -> bool:
        return now < self.model_is_down_until and bool(self.running or self.waiting)


@dataclass
class ModelUsage:
    """What has passed through the model proxy. The proxy adds to it, and status, the metrics and the drain read it."""

    totals: defaultdict[str, defaultdict[str, float]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(float))
    )
    """The totals by job, and then by measure."""
    clients: ClientRecord = field(default_factory=ClientRecord)
    load: Load = field(default_factory=Load)
    calls: CallCounts = field(default_factory=CallCounts)
    extraction: MemoryModel | None = None
    """The model of the last extraction call."""
    missing: dict[ModelJob, bool] = field(default_factory=dict)
    """Jobs whose calls did not come when they should have, each with whether a person's came instead."""
    _arrived_at: dict[ModelJob, float] = field(default_factory=dict)
    _held_seconds: float = 0
    _counted_until: float = 0

    def add(self, job: str, measure: Measure, amount: float = 1) -> None:
        self.totals[job][measure] += amount

    def note_calls(self, calls: CallCounts, now: float) -> None:
        self._held_seconds, self._counted_until, self.calls = self.held_seconds(now), now, calls

    def note_waste(self, job: ModelJob, wasted: float) -> None:
        self.add(job, Measure.WASTED_SECONDS, wasted)
        self._held_seconds += wasted if job in HINDSIGHTS_JOBS else 0

    def held_seconds(self, now: float) -> float:
        """The total time for which Hindsight's calls have waited while none ran, and that aborts have thrown away."""
        return self._held_seconds + (now - self._counted_until if self.calls.is_holding else 0)

    def note_arrival(self, job: ModelJob, now: float) -> None:
        self._arrived_at[job] = now
        self.missing.pop(job, None)

    def expect_calls(self, job: ModelJob, since: float, *, last_person: float) -> None:
        """Note a job's calls as missing if none has come since Hindsight began work of that job."""
        if self._arrived_at.get(job, -inf) < since:
            self.missing[job] = last_person >= since
