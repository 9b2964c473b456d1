"""How many background calls to run at once, found by measuring.

A GPU generates several answers in little more time than one, up to a knee. A CPU gains next to nothing, and Ollama
may queue them. No server says which it is, so the gate measures the model's seconds for each token that is generated.

It takes a sample at its present limit, and then one at double or half of that. It keeps the higher of the two limits
only if that is clearly quicker. After a trial that changes nothing, it waits for fifty times as much work, and then
tries the other way. A sample's seconds include the warming of any new slot, and a slot is not even tried until
warming it is a small part of the work that has been done.

Two things halve the limit at once. A call that fails beside others does so until the next trial, or until it has failed
alone too. People's first tokens do so for good, if they come much later when people abort several calls than otherwise.
"""

from collections import deque
from dataclasses import dataclass
from statistics import median

MOST_CALLS = 16
_CLEAR_GAIN = 1.15
_FEWEST_SAMPLED = 4
_FULL_ENOUGH = 0.75
_REST_IN_TRIALS = 50
_REST_AFTER_A_FAILURE = 3600  # Seconds of work.
_SHARE_FOR_WARMING = 0.05
_FIRST_TOKENS_KEPT, _FIRST_TOKENS_NEEDED, _MUCH_LATER = 9, 3, 2.5


@dataclass(frozen=True, slots=True)
class Finished:
    """A call that ran from its start to its end."""

    seconds: float
    """Its share of the model's time."""
    tokens: int
    at_once: float
    """The mean number of calls that ran meanwhile, with itself."""
    warming_seconds: float = 0
    """What it would have cost more in a slot that had nothing cached."""


class Concurrency:
    """Finds how many calls at once one server finishes most work with. `Runner` tells it of each finished call."""

    def __init__(self, most: int = MOST_CALLS) -> None:
        self._most = max(min(most, MOST_CALLS), 1)
        self._kept = self.limit = 1
        """The limit in force, which during a trial is not the one that is kept."""
        self._sample: list[Finished] = []
        self._cost_when_kept = 0.0
        self._tries_more = True
        self._worked = self._rest = 0.0
        self._first_tokens = {several: deque[float](maxlen=_FIRST_TOKENS_KEPT) for several in (False, True)}

    def note_finished(self, call: Finished) -> None:
        self._worked += call.seconds
        if call.tokens and _FULL_ENOUGH * self.limit <= call.at_once <= self.limit / _FULL_ENOUGH:
            self._sample.append(call)
        if len(self._sample) < max(_FEWEST_SAMPLED, 2 * self.limit):
            return
        sample, self._sample = self._sample, []
        seconds = sum(each.seconds for each in sample)
        cost = seconds / sum(each.tokens for each in sample)
        if self.limit != self._kept:
            self._end_trial(cost, seconds)
        else:
            self._cost_when_kept = cost
            self._begin_trial_if_due(call.warming_seconds)

    def note_first_token(self, seconds: float, *, aborted: int) -> None:
        """Note how long a person has waited, whose request aborted so many calls."""
        self._first_tokens[aborted > 1].append(seconds)
        usual, after_several = self._first_tokens[False], self._first_tokens[True]
        is_known = min(len(usual), len(after_several)) >= _FIRST_TOKENS_NEEDED
        if is_known and median(after_several) > _MUCH_LATER * median(usual):
            after_several.clear()
            self.step_down(self.limit)
            self._most = self.limit

    def step_down(self, too_many: int) -> None:
        self._kept = self.limit = min(max(too_many // 2, 1), self.limit)
        self._sample, self._worked, self._rest = [], 0, _REST_AFTER_A_FAILURE

    def restore(self, limit: int) -> None:
        self._kept = self.limit = min(max(limit, self.limit), self._most)
        self._sample = []

    def _begin_trial_if_due(self, warming_seconds: float) -> None:
        more, fewer = min(2 * self.limit, self._most), max(self.limit // 2, 1)
        trial = more if (self._tries_more and more > self.limit) or fewer == self.limit else fewer
        if self._worked >= max(self._rest, (trial - self.limit) * warming_seconds / _SHARE_FOR_WARMING):
            self.limit = trial

    def _end_trial(self, cost: float, seconds: float) -> None:
        has_tried_more = self.limit > self._kept
        gain_of_more = self._cost_when_kept / cost if has_tried_more else cost / self._cost_when_kept
        is_better = (gain_of_more >= _CLEAR_GAIN) == has_tried_more
        self._kept = self.limit = self.limit if is_better else self._kept
        self._tries_more = has_tried_more == is_better
        can_go_on = is_better and self.limit < self._most
        self._worked, self._rest = 0, 0 if can_go_on else _REST_IN_TRIALS * seconds
