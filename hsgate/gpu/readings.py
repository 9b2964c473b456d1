"""What a signal's page says, and when to read it again. No error quotes the page."""

import json
import re
from dataclasses import dataclass, field
from datetime import tzinfo
from math import isfinite, isnan

import jmespath
from jmespath.exceptions import JMESPathError, UnknownFunctionError
from prometheus_client.parser import text_string_to_metric_families

from hsgate.config.conditions import Selector, Value, as_value
from hsgate.config.settings import Signal
from hsgate.gpu.slots import SlotFunctions
from hsgate.prose import duration
from hsgate.queue.model import Json
from hsgate.times import DAY

_NO_VALUE = ("unavailable", "unknown", "")  # The first two are Home Assistant's.
_LONGEST_SHOWN = 40
_STILL_FRESH_SECONDS = 90

# The seconds between two readings of a page.
_LIST_OF_SLOTS = 1800  # It holds the hours to come, and some public feeds allow only a hundred requests a day.
_WHILE_OPEN, _WHILE_SHUT = 60, 300
_FAILING_WINDOW, _FAILING_BUSY = 900, 60  # People are not noticed while a busy signal goes unread.
_SHARE_OF_ITS_AGE = 0.1


def series_on(page: bytes, selector: Selector) -> list[Value]:
    # Only the series asked for is parsed: the pages are long, and an odd line elsewhere should not matter.
    lines = (line.strip() for line in page.decode("utf-8-sig", "replace").split("\n"))
    wanted = "\n".join(line for line in lines if re.match(rf"{selector.name}[\s{{]", line))
    try:
        samples = [sample for family in text_string_to_metric_families(wanted) for sample in family.samples]
    except (ValueError, IndexError):
        raise ValueError("not in Prometheus's text format") from None
    if values := [each.value for each in samples if selector.matches(each.name, each.labels) and not isnan(each.value)]:
        return [*sorted(values, reverse=True)]
    raise ValueError("no such series on the page")


def found_in(page: bytes, expression: str, functions: SlotFunctions, *, only_one: bool) -> list[Value]:
    try:
        value = json.loads(page)
    except (ValueError, RecursionError):
        raise ValueError("not JSON") from None
    try:
        found = jmespath.search(expression, value, jmespath.Options(custom_functions=functions))
    except UnknownFunctionError:
        raise ValueError("the expression calls a function that does not exist") from None
    except (JMESPathError, TypeError, RecursionError):
        raise ValueError("the expression does not fit the page") from None
    values = found if isinstance(found, list) else [found]
    if any(isinstance(each, dict | list) for each in values):
        raise ValueError("the expression gives an object, not a number or a word")
    if only_one and len(values) > 1:
        raise ValueError(f"it gives {len(values)} values, and a window needs one; pick the present one with current()")
    if usable := [value for each in values if each is not None and (value := as_value(each)) not in _NO_VALUE]:
        return usable
    raise ValueError("unavailable" if found else "the expression finds nothing")


@dataclass(frozen=True, slots=True)
class Reading:
    """The value that a signal's page gave at one moment, or the error of that try. `SignalWatch` keeps the last one."""

    signal: Signal
    value: Value | None = None
    passes: bool = False
    error: str | None = None
    too_slow: bool = False
    retry_after: float | None = None
    at: float = 0
    page: bytes = field(default=b"", repr=False)
    """The page, kept if the value is that of the present slot in a list."""

    @property
    def is_of_a_slot(self) -> bool:
        return bool(self.page)

    @property
    def busy(self) -> bool:
        """Whether the GPU is busy. A server that is too slow to answer is at work; one that refuses is not running."""
        return self.passes or self.too_slow

    def sentence(self, *, for_window: bool) -> str:
        value = f"{self._shown:g}" if isinstance(self._shown, float) else self._shown
        said = f"cannot be read ({self.error})" if self.error else f"is {value}"
        if for_window:
            said += f", so its window is {'open' if self.passes else 'shut'}"
        elif self.busy or not self.error:
            said += f", so the GPU is {'busy' if self.busy else 'idle'}"
        return f"The signal {self.signal.name} {said}."

    def summary(self, *, for_window: bool, now: float = 0) -> Json:
        meaning = {"open": self.passes} if for_window else {"busy": self.busy}
        text = self.sentence(for_window=for_window)
        if now - self.at > _STILL_FRESH_SECONDS:
            text += f" It was read {duration(now - self.at)} ago."
        return {"metric": self.signal.name, "value": self._shown, **meaning, "error": self.error, "text": text}

    @property
    def _shown(self) -> Value | None:
        is_plain = self.value is None or (isinstance(self.value, float) and isfinite(self.value))
        return self.value if is_plain else str(self.value)[:_LONGEST_SHOWN]


def reading_from(page: bytes, signal: Signal, now: float, zone: tzinfo, for_window: bool) -> Reading:
    """A signal's reading from its page. Of a busy signal's several values, one that passes is enough."""
    functions = SlotFunctions(now, zone)
    try:
        if signal.metric:
            values = series_on(page, Selector.parse(signal.metric, signal.labels))
        else:
            values = found_in(page, signal.name, functions, only_one=for_window)
        if for_window and len(values) > 1:
            raise ValueError(f"it gives {len(values)} series, and a window needs one; pick it by its labels")
        passing = [value for value in values if signal.test.passes(value)]
    except ValueError as problem:
        return Reading(signal, error=str(problem))
    return Reading(signal, (passing or values)[0], passes=bool(passing), page=page if functions.were_used else b"")


def rest_after(reading: Reading, *, for_window: bool, failures: int, unchanged_for: float, shortest: float) -> float:
    """For how many seconds a signal's page is left alone after this reading."""
    if reading.error and not (reading.too_slow and not for_window):
        backoff = min(shortest * 2.0 ** min(failures - 1, 40), _FAILING_WINDOW if for_window else _FAILING_BUSY)
        return max(backoff, min(reading.retry_after or 0, DAY), reading.signal.interval_seconds or 0)
    if reading.signal.interval_seconds:
        return reading.signal.interval_seconds
    if not for_window:
        return 0  # The scheduler reads it only when work could start.
    if reading.is_of_a_slot:
        return _LIST_OF_SLOTS
    return max(min(unchanged_for * _SHARE_OF_ITS_AGE, _WHILE_OPEN if reading.passes else _WHILE_SHUT), shortest)
