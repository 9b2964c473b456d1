"""For how long the model server was at work for people, and for memory, in each five minutes of the wall clock."""

from dataclasses import dataclass, field
from math import inf

SLOT_SECONDS = 300
LONGEST_SILENCE = 60
"""A gate that has not looked at its clock for this long was stopped or asleep."""


@dataclass
class Load:
    """The model proxy tells it when requests begin and end, and the history takes its seconds."""

    _people: int = 0
    _calls: int = 0
    _counted_until: float = inf
    _seconds: dict[int, tuple[float, float]] = field(default_factory=dict)

    def note(self, now: float, *, people: int = 0, calls: int = 0) -> None:
        """Note a change in the number of people's requests, or of background calls, that are running."""
        start = self._counted_until if now <= self._counted_until + LONGEST_SILENCE else now
        while start < now and (self._people or self._calls):
            slot = int(start // SLOT_SECONDS)
            seconds, (for_people, for_memory) = (
                min((slot + 1) * SLOT_SECONDS, now) - start,
                self._seconds.get(slot, (0, 0)),
            )
            self._seconds[slot] = (for_people + seconds * bool(self._people), for_memory + seconds * bool(self._calls))
            start = (slot + 1) * SLOT_SECONDS
        self._counted_until, self._people, self._calls = now, self._people + people, self._calls + calls

    def take(self, now: float) -> dict[int, tuple[float, float]]:
        """The seconds for people and for memory in each slot, since they were last taken."""
        self.note(now)
        taken, self._seconds = self._seconds, {}
        return taken
