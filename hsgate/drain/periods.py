"""The history's rows. A *period* is a window, a flush, or a day's other deliveries of one kind.

`history.py` begins and ends the periods, and `ledger.py` keeps them in the queue. Their times are `Clock.seconds`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import NamedTuple

from hsgate.queue.model import Scope
from hsgate.times import DAY

KEPT_SECONDS = 8 * DAY


class PeriodKind(StrEnum):
    """What set a period's deliveries off. Whatever goes while a window is open counts in the window."""

    WINDOW = auto()
    FLUSH = auto()
    IDLE = auto()
    MAX_AGE = auto()
    URGENT = auto()


class PeriodKey(NamedTuple):
    kind: PeriodKind
    started_at: float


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
    oldest_left: int | None
    """The number of the oldest write that a flush has left, unless a pause ended the flush."""
    seconds: float
    last_error: str | None = field(repr=False)


@dataclass(frozen=True, slots=True)
class PeriodChange:
    """The open period ends, and another may begin."""

    at: float
    begins: PeriodKey | None
    scopes: Sequence[Scope]
    """The writes that the ending period was for."""
    should_have_sent_all: bool
