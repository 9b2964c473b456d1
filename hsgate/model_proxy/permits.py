"""Whether a person's request is stuck in Hindsight for want of a permit to call the model.

Hindsight does not say how many permits it has, but it has no fewer than the most calls that it has had open at once.
"""

from dataclasses import dataclass
from math import inf

_PATIENCE = 0.5
_PATIENCE_WITH_ONE_FREE = 5  # Each worker has permits of its own, so the free one may be another's.


@dataclass
class Permits:
    relayed: int = 0
    """Hindsight's calls that were not recognised, such as a reflect's."""
    in_use: int = 0
    fewest: int = 0
    _person_served_until: float = -inf

    def count(self, background: int, now: float, *, any_for_a_person: bool) -> None:
        self.in_use = self.relayed + background
        self.fewest = max(self.fewest, self.in_use)
        is_served = any_for_a_person or self.relayed
        self._person_served_until = inf if is_served else min(self._person_served_until, now)

    def person_is_stuck_at(self, waits_since: float) -> float:
        patience = _PATIENCE if self.in_use >= self.fewest else _PATIENCE_WITH_ONE_FREE
        return max(waits_since, self._person_served_until) + patience
