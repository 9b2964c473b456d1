"""How long the gate leaves Hindsight alone after it has failed."""

from dataclasses import dataclass
from math import inf

from hsgate.config.settings import DrainSettings

_LONGEST_RETRY_AFTER = 3600
_AFTER_SILENCE, _AFTER_FAILURE = 10, 0.5
_FORGOTTEN_AFTER = 120


@dataclass
class Backoff:
    """The drain's wait after failures. Each failure in a row doubles it, and a success clears it.

    Hindsight accepts and reports on operations while its model is down, so only an operation that has ended with the
    model at work clears the model's failures. A `Retry-After` is Hindsight's word, which only the operator overrules.
    """

    _failures: int = 0
    _model_failures: int = 0
    _until: float = -inf
    _retry_after_until: float = -inf
    _questions_until: float = -inf

    @property
    def failures(self) -> int:
        return self._failures + self._model_failures

    @property
    def is_the_models(self) -> bool:
        """Whether Hindsight itself works, and only its model fails."""
        return bool(self._model_failures) and not self._failures

    @property
    def until(self) -> float:
        return max(self._until, self._retry_after_until)

    def note_failure(self, now: float, drain: DrainSettings, *, of_model: bool, retry_after: float | None) -> None:
        if of_model:
            self._model_failures += 1
        else:
            self._failures += 1
        self._until = now + drain.outage_wait(self.failures)
        if retry_after:
            self._retry_after_until = now + min(retry_after, _LONGEST_RETRY_AFTER)

    def note_success(self, *, of_model: bool = False) -> None:
        self._failures, self._questions_until = 0, -inf
        if of_model:
            self._model_failures = 0
        if not self._model_failures:
            self._until = -inf

    def note_healthy(self, now: float) -> None:
        """Note a probe's success. It says little about the drain's work, so it counts once that has stopped."""
        if now > self.until + _FORGOTTEN_AFTER:
            self.note_success()

    def skip(self) -> None:
        """Try now, since somebody is waiting. If that fails too, the wait goes on doubling."""
        self._until = -inf

    def clear(self) -> None:
        """Forget every failure and `Retry-After`, as the operator asks."""
        self.note_success(of_model=True)
        self._retry_after_until = -inf

    def note_unanswered_question(self, now: float, *, timed_out: bool) -> None:
        self._questions_until = now + (_AFTER_SILENCE if timed_out else _AFTER_FAILURE)

    def allows_questions(self, now: float) -> bool:
        """Whether to make optional lookups before acknowledging a retain. Its client would wait for each to fail."""
        return now >= self._questions_until
