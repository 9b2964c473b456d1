"""Signs that people need the GPU."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf

from hsgate.gpu.readings import Reading

_TURN_IN_QUIET_PERIODS = 10


@dataclass(frozen=True, slots=True)
class Traffic:
    """Requests of one kind that people make: how many are running, and when the last one ended."""

    running: int = 0
    last: float = -inf
    unbroken_since: float = -inf

    def began(self, now: float, quiet: float) -> "Traffic":
        unbroken = self.running or now < self.last + quiet
        return Traffic(self.running + 1, now, self.unbroken_since if unbroken else now)

    def ended(self, now: float) -> "Traffic":
        return replace(self, running=self.running - 1, last=now)

    def delays_until(self, now: float, quiet: float) -> float:
        """Until when this traffic delays the drain. Constant traffic does so only in every other period."""
        until = (now if self.running else self.last) + quiet
        if until <= now:
            return -inf
        turn = quiet * _TURN_IN_QUIET_PERIODS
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
class Gpu:
    """What the busy signals have shown since the drain began reading them."""

    not_busy_since: float = inf
    """Since when no signal has said busy. One that fails does not count, so that it cannot stop the drain."""
    idle_since: float = inf
    """Since when every signal has answered, and said idle."""

    def sampled(self, now: float, signals: BusySignals) -> "Gpu":
        return Gpu(
            inf if signals.busy else min(self.not_busy_since, now),
            inf if signals.busy or signals.failed else min(self.idle_since, now),
        )


FREE_GPU = Gpu(-inf, -inf)
