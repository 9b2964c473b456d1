"""Signs that people need the GPU."""

from dataclasses import dataclass, replace
from math import inf

_TURN_IN_QUIET_PERIODS = 10


@dataclass(frozen=True, slots=True)
class Traffic:
    """Recalls and reflects through the gate."""

    running: int = 0
    last: float = -inf
    unbroken_since: float = -inf

    def began(self, now: float, quiet: float) -> "Traffic":
        unbroken = self.running or now < self.last + quiet
        return Traffic(self.running + 1, now, self.unbroken_since if unbroken else now)

    def ended(self, now: float) -> "Traffic":
        return replace(self, running=self.running - 1, last=now)

    def holds_until(self, now: float, quiet: float) -> float:
        """Constant traffic holds the drain only in every other period, so that it cannot starve the queue."""
        until = (now if self.running else self.last) + quiet
        if until <= now:
            return -inf
        turn = quiet * _TURN_IN_QUIET_PERIODS
        number = (now - self.unbroken_since) // turn
        return -inf if number % 2 else min(until, self.unbroken_since + (number + 1) * turn)


@dataclass(frozen=True, slots=True)
class Gpu:
    """What the busy signals have shown since the drain began reading them."""

    not_busy_since: float = inf
    """A signal that fails does not count against this, so that it cannot stop the drain."""
    idle_since: float = inf
    """Every signal has answered, and said idle."""

    def sampled(self, now: float, *, busy: bool, failed: bool) -> "Gpu":
        return Gpu(
            inf if busy else min(self.not_busy_since, now),
            inf if busy or failed else min(self.idle_since, now),
        )


FREE_GPU = Gpu(-inf, -inf)
