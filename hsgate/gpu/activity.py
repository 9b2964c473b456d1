"""Signs that people need the GPU."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf

from hsgate.gpu.readings import Reading


@dataclass(frozen=True, slots=True)
class Traffic:
    """Requests of one kind that people make: how many are running, and when the last one ended."""

    running: int = 0
    last: float = -inf
    unbroken_since: float = -inf

    def began(self, now: float, pause: float) -> "Traffic":
        """The traffic with one more request. It counts as unbroken unless it has stopped for `pause` seconds."""
        unbroken = self.running or now < self.last + pause
        return Traffic(self.running + 1, now, self.unbroken_since if unbroken else now)

    def ended(self, now: float) -> "Traffic":
        return replace(self, running=self.running - 1, last=now)

    def all_ended(self, now: float) -> "Traffic":
        return replace(self, running=0, last=now) if self.running else self

    def delays_until(self, now: float, quiet: float, turn: float) -> float:
        """Until when this traffic delays work that needs `quiet` seconds without it.

        Unbroken traffic takes turns with that work: it delays the work for `turn` seconds, and then not for as long.
        """
        until = (now if self.running else self.last) + quiet
        if until <= now or not turn:
            return -inf
        number = (now - self.unbroken_since) // turn
        return -inf if number % 2 else min(until, self.unbroken_since + (number + 1) * turn)


@dataclass(frozen=True, slots=True)
class BusySignals:
    """One reading of all the busy signals."""

    busy: bool
    failed: bool

    @classmethod
    def of(cls, readings: Sequence[Reading]) -> "BusySignals":
        return cls(any(each.busy for each in readings), any(each.error for each in readings))


@dataclass(frozen=True, slots=True)
class BusyHistory:
    """What the busy signals have shown since the gate last began to read them."""

    not_busy_since: float = inf
    """Since when no signal has said busy. A signal that fails does not count, so that it cannot stop the drain."""
    idle_since: float = inf
    """Since when every signal has answered, and said idle."""

    def sampled(self, now: float, signals: BusySignals) -> "BusyHistory":
        return BusyHistory(
            inf if signals.busy else min(self.not_busy_since, now),
            inf if signals.busy or signals.failed else min(self.idle_since, now),
        )


NEVER_BUSY = BusyHistory(-inf, -inf)
