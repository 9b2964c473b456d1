"""What the gate was doing from moment to moment. The history, each window's report and the totals are read from it.

Every second has exactly one *activity*: a kind of work, a kind of failure, a reason for waiting, or being off. People's
use of the model is recorded beside that. Seconds are added up in slots of five minutes, so the timeline stays small
however often the activity changes. Its times are those of `Clock.seconds`, and it holds no names.

A *period* is a row of the history: a window, a flush, or a day's other deliveries of one kind.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from typing import NamedTuple

from hsgate.gpu.waits import WaitReason
from hsgate.times import DAY

SLOT_SECONDS = 300
KEPT_SECONDS = 8 * DAY
_MOST_STRETCHES = 20_000


class Activity(StrEnum):
    """The activities that are not a `WaitReason`."""

    DELIVERING = auto()
    CONSOLIDATING = auto()
    HINDSIGHT_FAILING = auto()
    MODEL_FAILING = auto()
    GATE_FAILING = auto()
    OFF = auto()
    CHAT = auto()
    """People are using the model. It goes on beside the gate's own activity."""


WORK = (Activity.DELIVERING, Activity.CONSOLIDATING)
GIVING_WAY = (WaitReason.PERSON, WaitReason.RECALL, WaitReason.BUSY)


class PeriodKind(StrEnum):
    """What set a period's deliveries off. Whatever goes while a window is open counts in the window."""

    WINDOW = auto()
    FLUSH = auto()
    IDLE = auto()
    MAX_AGE = auto()
    URGENT = auto()

    @property
    def lasts_a_day(self) -> bool:
        return self not in (PeriodKind.WINDOW, PeriodKind.FLUSH)


class PeriodKey(NamedTuple):
    kind: str
    started_at: float


NO_PERIOD = PeriodKey("", 0)


@dataclass(frozen=True, slots=True)
class Period:
    id: int
    kind: PeriodKind
    started_at: float
    until: float
    ended: bool
    delivered: int
    superseded: int
    failures: int
    set_aside: int
    left: int
    due_by: float | None
    """Work that came by this time should have gone in it. None if the period promises nothing."""
    oldest_left: int | None
    """The number of the oldest such write that it left."""

    @property
    def key(self) -> PeriodKey:
        return PeriodKey(self.kind, self.started_at)

    @property
    def is_lost(self) -> bool:
        return bool(self.left) and self.oldest_left is not None


@dataclass(frozen=True, slots=True)
class Stretch:
    """The seconds that one activity took between two moments."""

    activity: str
    period: PeriodKey
    first: float
    last: float
    seconds: float

    @property
    def slot(self) -> int:
        return int(self.first // SLOT_SECONDS)

    def joined(self, other: "Stretch") -> "Stretch":
        first, last = min(self.first, other.first), max(self.last, other.last)
        return replace(self, first=first, last=last, seconds=self.seconds + other.seconds)


@dataclass
class Timeline:
    worked: float = 0
    """The seconds of work in all, with those that are too old to be kept."""
    _stretches: dict[tuple[int, PeriodKey, str], Stretch] = field(default_factory=dict)
    """The oldest comes first."""

    def __iter__(self) -> Iterator[Stretch]:
        return iter(self._stretches.values())

    def add(self, activity: str, period: PeriodKey, start: float, end: float) -> None:
        self.worked += max(end - start, 0) if activity in WORK else 0
        while start < end:
            until = min((start // SLOT_SECONDS + 1) * SLOT_SECONDS, end)
            self.put(Stretch(activity, period, start, until, until - start))
            start = until

    def put(self, stretch: Stretch) -> None:
        key = (stretch.slot, stretch.period, stretch.activity)
        self._stretches[key] = self._stretches[key].joined(stretch) if key in self._stretches else stretch

    def forget_old(self, now: float) -> int:
        """Forget what is too old, or too much. Returns the oldest slot that is kept."""
        for key, stretch in list(self._stretches.items()):
            if stretch.last > now - KEPT_SECONDS and len(self._stretches) <= _MOST_STRETCHES:
                return stretch.slot
            del self._stretches[key]
        return 0

    def since(self, moment: float) -> list[Stretch]:
        return [stretch for stretch in self if stretch.last > moment]


def by_activity(stretches: Iterable[Stretch]) -> list[Stretch]:
    """The gate's activities, each added up, the longest first."""
    found: dict[str, Stretch] = {}
    for each in stretches:
        if each.activity != Activity.CHAT:
            found[each.activity] = found[each.activity].joined(each) if each.activity in found else each
    return sorted(found.values(), key=lambda each: -each.seconds)
