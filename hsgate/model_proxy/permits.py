"""Whether somebody is stuck in Hindsight for want of a permit to call the model.

Hindsight does not say how many permits it has, but it has no fewer than the most calls that it has had open at once. If
that many are open, and a call that should come does not, then that is all the permits that it has.
"""

from dataclasses import dataclass
from typing import NamedTuple


class Patience(NamedTuple):
    """The seconds to wait for a call that should come, before taking it to be stuck."""

    with_none_free: float
    with_one_free: float
    """The free permit may be another worker's, or the call may need one of its own job's, or a worker slot."""


FOR_A_PERSON, FOR_THE_DRAIN = Patience(0.5, 15), Patience(5, 30)


@dataclass
class Permits:
    unmarked: int = 0
    """Hindsight's open calls that have no mark, such as a reflect's."""
    _in_use: int = 0
    _most_seen: int = 0
    _is_limit_known: bool = False

    def count(self, marked: int) -> None:
        self._in_use = self.unmarked + marked
        if self._in_use > self._most_seen:
            self._most_seen, self._is_limit_known = self._in_use, False

    def note_restart(self) -> None:
        self._most_seen, self._is_limit_known = 0, False

    def is_stuck(self, waited: float, patience: Patience) -> bool:
        """Whether somebody needs a permit, who has had no call open for so many seconds."""
        if self._in_use < self._most_seen:
            return waited >= patience.with_one_free
        self._is_limit_known |= waited >= patience.with_none_free
        return self._is_limit_known
