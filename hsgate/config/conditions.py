"""How a signal picks its series and tests its value. A `ValueError` says what is wrong."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from math import isnan

Value = float | str
_MATCHER = r'\s*([a-zA-Z_]\w*)\s*(=~|!~|!=|=)\s*("(?:[^"\\]|\\.)*")\s*'
_SELECTOR = re.compile(rf"([a-zA-Z_:][\w:]*)\s*(?:\{{((?:{_MATCHER},?)*)\s*\}})?", re.ASCII)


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
            return as_value(self.equals) == value
        if isinstance(value, str):
            raise ValueError("its value is not a number; test it with equals")
        return (self.above is None or value > self.above) and (self.below is None or value < self.below)


def as_value(given: object) -> Value:
    """A signal's value as a number or a word. Numbers may come as text, and `true` and `On` are words."""
    text = str(given).strip().lower()
    try:
        number = float(text)
    except ValueError:
        return text
    return "" if isnan(number) else number
