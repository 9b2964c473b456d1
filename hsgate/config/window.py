"""A window's times."""

from dataclasses import dataclass
from datetime import datetime

MINUTES_PER_DAY = 1440
EVERY_DAY = frozenset(range(7))


@dataclass(frozen=True, slots=True)
class Window:
    """A daily window, in minutes after midnight, end excluded. One that wraps belongs to its first day. Monday is 0."""

    start: int
    end: int
    days: frozenset[int] = EVERY_DAY

    def contains(self, wall: datetime) -> bool:
        minute, day = wall.hour * 60 + wall.minute, wall.weekday()
        if self.start < self.end:
            return day in self.days and self.start <= minute < self.end
        return (day in self.days and minute >= self.start) or ((day - 1) % 7 in self.days and minute < self.end)
