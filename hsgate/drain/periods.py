"""A period is a window or a flush, with what was delivered in it. It holds counts, and no names."""

from dataclasses import dataclass
from datetime import tzinfo
from enum import StrEnum, auto

from hsgate.prose import count, duration, moment


class PeriodKind(StrEnum):
    WINDOW = auto()
    FLUSH = auto()


class Shortfall(StrEnum):
    """Why a period ended with writes undelivered."""

    OUTAGE = auto()
    STUCK = auto()
    FAILED = auto()
    PAUSED = auto()


_SHORTFALLS = {
    Shortfall.OUTAGE: "Hindsight or its model was failing",
    Shortfall.STUCK: "work was stuck in Hindsight",
    Shortfall.FAILED: "writes failed",
    Shortfall.PAUSED: "the drain was paused",
}


@dataclass(frozen=True, slots=True)
class Period:
    """Its times are by the wall clock."""

    id: int
    kind: PeriodKind
    started_at: float
    until: float
    ended: bool
    delivered: int
    failures: int
    set_aside: int
    seconds: float
    """In operations and their follow-on work."""
    left: int
    shortfall: Shortfall | None

    @property
    def failed(self) -> bool:
        return bool(self.ended and (self.left or self.set_aside) and self.shortfall not in (None, Shortfall.PAUSED))

    def title(self, zone: tzinfo) -> str:
        return f"{self.kind.title()} {'of' if self.ended else 'since'} {moment(self.started_at, zone)}"

    def outcome(self) -> str:
        if not (self.delivered or self.failures or self.set_aside or self.left or self.seconds):
            return "Nothing was waiting." if self.ended else "Nothing delivered so far."
        parts = [f"{count(self.delivered, 'write')} delivered in {duration(self.seconds)}"]
        if self.failures:
            parts.append(count(self.failures, "failure"))
        if self.set_aside:
            parts.append(f"{self.set_aside:,} set aside")
        if self.ended:
            parts.append(f"{self.left:,} left" if self.left else "none left")
        why = f": {_SHORTFALLS[self.shortfall]}" if self.shortfall and self.left else ""
        return ", ".join(parts) + why + ("." if self.ended else ", so far.")

    def failure(self) -> str | None:
        if not (self.kind is PeriodKind.FLUSH and self.failed and self.shortfall and self.left):
            return None
        undelivered = count(self.left + self.set_aside, "write")
        return f"The last flush did not deliver {undelivered}, because {_SHORTFALLS[self.shortfall]}."
