"""A period is a row of the history: a window, a flush, or a day's other deliveries of one kind. It holds no names."""

from dataclasses import dataclass
from datetime import tzinfo
from enum import StrEnum, auto

from hsgate.prose import count, day, duration, moment, verb


class PeriodKind(StrEnum):
    """What set a period's deliveries off. Whatever goes while a window is open counts in the window."""

    WINDOW = auto()
    FLUSH = auto()
    IDLE = auto()
    MAX_AGE = auto()
    URGENT = auto()

    @property
    def lasts_a_day(self) -> bool:
        return self in _OF_A_DAY


class Shortfall(StrEnum):
    """Why a period ended with writes undelivered."""

    MISSED = auto()
    OUTAGE = auto()
    STUCK = auto()
    FAILED = auto()
    PAUSED = auto()


_OF_A_DAY = {PeriodKind.IDLE: "Lulls", PeriodKind.MAX_AGE: "Overdue writes", PeriodKind.URGENT: "Urgent writes"}
_SHORTFALLS = {
    Shortfall.MISSED: "the gate was stopped or the machine was asleep",
    Shortfall.OUTAGE: "Hindsight or its model was failing",
    Shortfall.STUCK: "work was stuck in Hindsight",
    Shortfall.FAILED: "writes failed",
    Shortfall.PAUSED: "the drain was paused",
}


@dataclass(frozen=True, slots=True)
class Period:
    """A row of the history. Its times are by the wall clock."""

    id: int
    kind: PeriodKind
    started_at: float
    until: float
    ended: bool
    delivered: int
    superseded: int
    failures: int
    set_aside: int
    seconds: float
    """The time spent in operations and their follow-on work."""
    left: int
    shortfall: Shortfall | None

    @property
    def failed(self) -> bool:
        return bool(self.ended and (self.left or self.set_aside) and self.shortfall not in (None, Shortfall.PAUSED))

    def title(self, zone: tzinfo) -> str:
        if self.kind.lasts_a_day:
            return f"{_OF_A_DAY[self.kind]} on {day(self.started_at, zone)}"
        return f"{self.kind.title()} {'of' if self.ended else 'since'} {moment(self.started_at, zone)}"

    def outcome(self) -> str:
        if not (self.delivered or self.failures or self.set_aside or self.left or self.seconds):
            return "Nothing was waiting." if self.ended else "Nothing has been delivered so far."
        said = f"{count(self.delivered, 'write')} {verb(self.delivered, 'was', 'were')} delivered"
        if self.delivered and self.seconds:
            said += f" in {duration(self.seconds)}"
        if self.superseded:
            said += f", in place of {count(self.superseded, 'earlier one')}"
        sentences = [f"{said}." if self.delivered else "Nothing was delivered."]
        if self.failures:
            sentences.append(f"{count(self.failures, 'attempt')} failed.")
        if self.set_aside:
            sentences.append(f"{count(self.set_aside, 'write')} {verb(self.set_aside, 'was', 'were')} set aside.")
        if self.left:
            why = f", because {_SHORTFALLS[self.shortfall]}" if self.shortfall else ""
            sentences.append(f"{count(self.left, 'write')} {verb(self.left, 'was', 'were')} left{why}.")
        return " ".join(sentences)

    def failure(self) -> str | None:
        if not (self.kind is PeriodKind.FLUSH and self.failed and self.shortfall and self.left):
            return None
        undelivered = count(self.left + self.set_aside, "write")
        return f"The last flush did not deliver {undelivered}, because {_SHORTFALLS[self.shortfall]}."
