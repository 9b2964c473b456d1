"""Whose fault a failed operation is, and what then becomes of its writes."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto

from hsgate.config.settings import DrainSettings
from hsgate.queue.model import Run

KEY_REFUSED = "Hindsight refused the key"
_FAILURES_THAT_MEAN_OUTAGE = 3
_PERMANENT = re.compile("blocked by Memory Defense|Failed to parse file")
_TRANSIENT = re.compile(r"connect|timeout|timed out|rate.?limit|unavailable|(code:|HTTP) (429|5\d\d)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Narrow:
    """Send fewer of the writes together, to find the bad one."""

    max_run: int


@dataclass(frozen=True, slots=True)
class BackOff:
    until: float
    spends_attempt: bool


@dataclass(frozen=True, slots=True)
class SetAside:
    with_longer_versions: bool = False


class Fault(Enum):
    """Whose fault a failure is."""

    MODELS = auto()
    TEXT = auto()
    """The write's text fails by itself, so every version that holds that text would fail."""
    WRITE = auto()
    """It is the write's fault, but nothing shows which of its fields is the cause."""


@dataclass
class RecentFailures:
    """The documents that have failed since the last success, and those that failed just before it."""

    _since_success: set[tuple[str, str]] = field(default_factory=set)
    _before_success: set[tuple[str, str]] = field(default_factory=set)

    @property
    def documents(self) -> int:
        return len(self._since_success)

    def note(self, bank: str, document: str) -> bool:
        """Note a failure. Returns whether another document has succeeded since this one last failed."""
        is_new = (bank, document) not in self._since_success
        self._since_success.add((bank, document))
        return is_new and (bank, document) in self._before_success

    def note_success(self) -> None:
        if self._since_success:
            self._before_success, self._since_success = self._since_success, set()


def is_permanent(error: str) -> bool:
    """Whether an error is the write's own fault, and no retry would mend it."""
    return _PERMANENT.search(error) is not None


def is_transient(error: str) -> bool:
    return _TRANSIENT.search(error) is not None


def came_before_storing(error: str) -> bool:
    """Whether the document that caused the error has stored nothing."""
    return is_permanent(error) or "Fact extraction failed" in error


def is_outage(error: str, models_answer: bool | None, documents_failing: int, *, others_succeed: bool) -> bool:
    """Whether a failure is Hindsight's and not the write's. `models_answer` is None where that cannot be asked."""
    if models_answer is not None:
        return not models_answer
    return not others_succeed and (is_transient(error) or documents_failing >= _FAILURES_THAT_MEAN_OUTAGE)


def after_failure(run: Run, fault: Fault, drain: DrainSettings, now: float) -> Narrow | BackOff | SetAside:
    outage = fault is Fault.MODELS
    if not outage and run.writes > 1 and not run.repair:  # A repair sends the whole document, however few its writes.
        return Narrow(run.writes // 2)
    if fault is Fault.TEXT or (not outage and run.attempts + 1 >= drain.max_attempts):
        return SetAside(with_longer_versions=fault is Fault.TEXT)
    return BackOff(now + drain.retry_wait(run.failures + 1), spends_attempt=not outage)
