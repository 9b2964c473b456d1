"""Finding a signal's value on its page, and testing it. A `ValueError` says what is wrong, without quoting the page."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from math import isnan

import jmespath
from jmespath.exceptions import JMESPathError
from prometheus_client.parser import text_string_to_metric_families

Value = float | str
_MATCHER = r'\s*([a-zA-Z_]\w*)\s*(=~|!~|!=|=)\s*("(?:[^"\\]|\\.)*")\s*'
_SELECTOR = re.compile(rf"([a-zA-Z_:][\w:]*)\s*(?:\{{((?:{_MATCHER},?)*)\s*\}})?", re.ASCII)
_NO_VALUE = ("unavailable", "unknown", "")  # The first two are Home Assistant's.


@dataclass(frozen=True, slots=True)
class Selector:
    """A series' name, with conditions on its labels as in PromQL."""

    name: str
    matchers: tuple[tuple[str, re.Pattern[str], bool], ...]

    @staticmethod
    def parse(text: str, labels: Mapping[str, str] | None = None) -> "Selector":
        hint = 'write a series such as vllm:num_requests_running or gpu_use{card="0"}'
        if not (found := _SELECTOR.fullmatch(text)):
            raise ValueError(hint)
        try:
            given = [(label, how, json.loads(value)) for label, how, value in re.findall(_MATCHER, found[2] or "")]
            given += [(label, "=", value) for label, value in (labels or {}).items()]
            matchers = [
                (label, re.compile(v if "~" in how else re.escape(v)), "!" not in how) for label, how, v in given
            ]
        except (ValueError, re.error):
            raise ValueError(hint) from None
        return Selector(found[1], tuple(matchers))

    def matches(self, name: str, labels: Mapping[str, str]) -> bool:
        return name == self.name and all(
            bool(pattern.fullmatch(labels.get(label, ""))) is wanted for label, pattern, wanted in self.matchers
        )


@dataclass(frozen=True, slots=True)
class Test:
    above: float | None
    below: float | None
    equals: str | None

    def passes(self, value: Value) -> bool:
        if self.equals is not None:
            return _as_value(self.equals) == value
        if isinstance(value, str):
            raise ValueError("its value is not a number; test it with equals")
        return (self.above is None or value > self.above) and (self.below is None or value < self.below)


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


def found_in(page: bytes, expression: str) -> list[Value]:
    try:
        found = jmespath.search(expression, json.loads(page))
    except JMESPathError:
        raise ValueError("the expression does not fit the page") from None
    except (ValueError, RecursionError):
        raise ValueError("not JSON") from None
    values = found if isinstance(found, list) else [found]
    if any(isinstance(each, dict | list) for each in values):
        raise ValueError("the expression gives an object, not a number or a word")
    if usable := [value for each in values if each is not None and (value := _as_value(each)) not in _NO_VALUE]:
        return usable
    raise ValueError("unavailable" if found else "the expression finds nothing")


def _as_value(given: object) -> Value:
    """Numbers may come as text, and `true` and `On` are words."""
    text = str(given).strip().lower()
    try:
        number = float(text)
    except ValueError:
        return text
    return "" if isnan(number) else number
