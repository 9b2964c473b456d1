"""The retains that were refused lately, by status."""

from collections import Counter

from hsgate.clock import Clock
from hsgate.core.health import REFUSALS_SHOWN_SECONDS


class Refusals:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._by_minute: dict[int, Counter[int]] = {}

    def note(self, status: int) -> None:
        self._forget_old()
        self._by_minute.setdefault(int(self._clock.seconds() // 60), Counter())[status] += 1

    def recent(self) -> Counter[int]:
        self._forget_old()
        return sum(self._by_minute.values(), Counter())

    def _forget_old(self) -> None:
        oldest = (self._clock.seconds() - REFUSALS_SHOWN_SECONDS) // 60
        self._by_minute = {minute: counts for minute, counts in self._by_minute.items() if minute > oldest}
