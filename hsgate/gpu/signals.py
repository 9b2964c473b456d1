"""Reading signals: those that say that the GPU is busy, and those that open a window. No fault quotes a page."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import isfinite, isnan
from urllib.parse import urljoin, urlsplit

import jmespath
from jmespath.exceptions import JMESPathError
from prometheus_client.parser import text_string_to_metric_families
from twisted.internet.defer import Deferred, gatherResults

from hsgate.config.conditions import Selector, Value, _as_value
from hsgate.config.settings import Signal
from hsgate.hindsight.http import HttpClient, Reply, Unavailable
from hsgate.prose import duration
from hsgate.queue.model import Json

_NO_VALUE = ("unavailable", "unknown", "")  # The first two are Home Assistant's.

_MOST_REDIRECTS = 3
_LONGEST_SHOWN = 40
_STILL_FRESH_SECONDS = 90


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


@dataclass(frozen=True, slots=True)
class Reading:
    signal: Signal
    value: Value | None = None
    holds: bool = False
    error: str | None = None
    too_slow: bool = False
    at: float = 0

    @property
    def busy(self) -> bool:
        """A server that is too slow to answer is at work. One that refuses the connection is not running."""
        return self.holds or self.too_slow

    def summary(self, *, for_window: bool, now: float = 0) -> Json:
        value = self.value
        if value is not None and not (isinstance(value, float) and isfinite(value)):
            value = str(value)[:_LONGEST_SHOWN]
        said = f"fails: {self.error}" if self.error else f"is {value:g}" if isinstance(value, float) else f"is {value}"
        if for_window:
            meaning = {"open": self.holds}
            said += f", so the window is {'open' if self.holds else 'shut'}"
        else:
            meaning = {"busy": self.busy}
            said += ", busy" if self.busy else "" if self.error else ", idle"
        age = f" (read {duration(now - self.at)} ago)" * (now - self.at > _STILL_FRESH_SECONDS)
        name = self.signal.name
        return {"metric": name, "value": value, **meaning, "error": self.error, "text": f"{name} {said}{age}"}


def reading_from(page: bytes, signal: Signal) -> Reading:
    """Where there are several values, one that passes the test is enough, as one busy card is."""
    try:
        if signal.metric:
            values = series_on(page, Selector.parse(signal.metric, signal.labels))
        else:
            values = found_in(page, signal.name)
        passing = [value for value in values if signal.test.passes(value)]
    except ValueError as problem:
        return Reading(signal, error=str(problem))
    return Reading(signal, (passing or values)[0], holds=bool(passing))


async def read_all(
    client: HttpClient, signals: Sequence[Signal], environ: Mapping[str, str] = os.environ
) -> list[Reading]:
    """Signals on the same page share one request."""
    pages = [(signal.url, signal.headers, signal.timeout_seconds) for signal in signals]
    firsts = sorted({pages.index(page) for page in pages})
    asking = [Deferred.fromCoroutine(_fetch(client, signals[first], environ)) for first in firsts]
    answers = dict(zip(firsts, await gatherResults(asking, consumeErrors=True), strict=True))
    return [_read(answers[pages.index(page)], signal) for page, signal in zip(pages, signals, strict=True)]


def _read(answer: Reply | Unavailable, signal: Signal) -> Reading:
    if isinstance(answer, Unavailable):
        return Reading(signal, error=answer.cause, too_slow=answer.timed_out)
    return reading_from(answer.body, signal) if answer.ok else Reading(signal, error=f"HTTP {answer.status}")


async def _fetch(client: HttpClient, signal: Signal, environ: Mapping[str, str]) -> Reply | Unavailable:
    try:
        url, headers = signal.url, _headers(signal, environ)
        for _ in range(_MOST_REDIRECTS + 1):
            reply = await client.request("GET", url, signal.timeout_seconds, headers)
            url = urljoin(url, reply.headers.getRawHeaders("location", [""])[0])
            if not 300 <= reply.status < 400 or urlsplit(url)[:2] != urlsplit(signal.url)[:2]:
                break  # The headers are for that server alone.
    except Unavailable as failure:
        return failure
    except ValueError:
        return Unavailable("a redirect that cannot be followed")
    return reply


def _headers(signal: Signal, environ: Mapping[str, str]) -> list[tuple[str, str]]:
    def from_environment(reference: re.Match[str]) -> str:
        if not (value := environ.get(reference[1], "").strip()):
            raise Unavailable(f"{reference[1]} is not set in the environment")
        return value

    headers = {"accept": "text/plain;version=0.0.4, */*;q=0.1" if signal.metric else "application/json"}
    for name, secret in signal.headers.items():
        headers[name] = re.sub(r"\$\{(\w+)\}", from_environment, secret.get_secret_value().strip())
        if re.search(r"[^ -~]", headers[name]):
            raise Unavailable(f"the {name} header holds a character that cannot be sent")
    return list(headers.items())
