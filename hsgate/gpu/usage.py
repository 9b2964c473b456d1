"""What the model proxy and the rest of the gate tell each other. Without the proxy, nothing reads or fills it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import StrEnum, auto
from math import inf

from hsgate.gpu.activity import Traffic
from hsgate.gpu.own_operations import OwnOperations
from hsgate.gpu.people import Service
from hsgate.gpu.waits import WaitReason
from hsgate.hindsight.jobs import ModelJob

PERSON = "person"
"""The name under which people's requests stand beside the jobs in the totals."""
_WANTED_SECONDS = 30  # Longer than Hindsight takes to start an operation, or to go from one call to the next.


class Measure(StrEnum):
    CALLS = auto()
    SECONDS = auto()
    OFF_PEAK_SECONDS = auto()
    EVALUATED_TOKENS = auto()
    CACHED_TOKENS = auto()
    GENERATED_TOKENS = auto()
    THINKING_TOKENS = auto()
    ABORTS = auto()
    WASTED_SECONDS = auto()
    DEFERRALS = auto()
    """Calls that were refused, so that their work comes back later."""
    LET_THROUGH = auto()


@dataclass
class ModelUsage:
    totals: defaultdict[str, defaultdict[str, float]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(float))
    )
    """The totals by job, and then by measure."""
    people: Traffic = field(default_factory=Traffic)
    service: Service = field(default_factory=Service)
    running: int = 0
    is_consolidating: bool = False
    """Whether a consolidation's or a refresh's call is running."""
    most_at_once: int = 1
    aborts_are_cheap: bool = False
    """Whether extraction goes on after an abort from where it was."""
    waiting: Counter[WaitReason] = field(default_factory=Counter)
    own: OwnOperations = field(default_factory=OwnOperations)
    cut_off_at: dict[ModelJob, float] = field(default_factory=dict)
    """When a call of each job last went without its answer."""
    hindsight_idle_since: float = -inf
    """Since when Hindsight has had no call open at the proxy. Infinite while it has."""
    model_is_down: bool = False
    reloads: bool = False
    """Whether memory work would make Ollama unload a model that people are using."""
    awaited: Counter[ModelJob | None] = field(default_factory=Counter)
    """The requests in which a person waits for Hindsight to call its model, by the job that they wait for if any."""
    awaited_since: float = inf
    holds_nothing_until: float = -inf
    missing: dict[ModelJob, bool] = field(default_factory=dict)
    """Jobs whose calls did not come when they should have, each with whether a person's came instead."""
    on_change: Callable[[], None] = lambda: None
    """Tells the model proxy to decide again."""
    _arrived_at: dict[ModelJob, float] = field(default_factory=dict)
    _deferred_until: dict[ModelJob, float] = field(default_factory=dict)
    _wanted_until: dict[ModelJob, float] = field(default_factory=dict)
    _held_seconds: float = 0
    _held_since: float | None = None

    def add(self, job: str, measure: Measure, amount: float = 1) -> None:
        self.totals[job][measure] += amount

    # Time that is not work.

    def held_seconds(self, now: float) -> float:
        """The total time for which Hindsight's calls have waited while none ran, and that aborts have thrown away."""
        return self._held_seconds + (0 if self._held_since is None else now - self._held_since)

    @property
    def is_holding(self) -> bool:
        return self._held_since is not None

    def note_held(self, now: float, *, is_held: bool) -> None:
        self._held_seconds, self._held_since = self.held_seconds(now), now if is_held else None

    def note_waste(self, job: ModelJob, wasted: float) -> None:
        self.add(job, Measure.WASTED_SECONDS, wasted)
        self._held_seconds += 0 if job is ModelJob.BACKGROUND else wasted

    # Work that somebody has asked for, or waits for.

    def want(self, jobs: Iterable[ModelJob], now: float) -> None:
        """Give these jobs priority. Hindsight merges new requests into a deferred job, so it lasts until its retry."""
        for job in jobs:
            self._wanted_until[job] = max(now, self._deferred_until.get(job, now)) + _WANTED_SECONDS
        self.on_change()

    def forget_wants(self) -> None:
        self._wanted_until.clear()

    def is_wanted(self, job: ModelJob, now: float) -> bool:
        return now < self._wanted_until.get(job, -inf)

    def note_deferral(self, job: ModelJob, until: float) -> None:
        self._deferred_until[job] = until

    def person_waits(self, job: ModelJob | None, now: float) -> Callable[[], None]:
        """Note that a person waits for Hindsight. Returns the function to call when that ends."""

        def end() -> None:
            self.awaited -= Counter([job])
            self.awaited_since = self.awaited_since if self.awaited else inf
            self.on_change()

        self.awaited[job] += 1
        self.awaited_since = min(self.awaited_since, now)
        self.on_change()
        return end

    def hold_nothing(self, until: float) -> None:
        """Have held calls refused or let through, because Hindsight needs the worker slots that they keep."""
        self.holds_nothing_until = max(self.holds_nothing_until, until)
        self.on_change()

    # Whether Hindsight is set up to use the proxy.

    def note_arrival(self, job: ModelJob, now: float) -> None:
        self._arrived_at[job] = now
        self.missing.pop(job, None)

    def expect_calls(self, job: ModelJob, since: float) -> None:
        """Note a job's calls as missing if none has come since Hindsight began work of that job."""
        if self._arrived_at.get(job, -inf) < since:
            self.missing[job] = self.people.last >= since
