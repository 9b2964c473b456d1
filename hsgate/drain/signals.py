"""Reading signals: those that say that the GPU is busy, and those that open a window."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite
from urllib.parse import urljoin, urlsplit

from twisted.internet.defer import Deferred, gatherResults

from hsgate.config.settings import Signal
from hsgate.core.signals import Selector, Value, found_in, series_on
from hsgate.core.writes import Json
from hsgate.hindsight.http import HttpClient, Reply, Unavailable

_MOST_REDIRECTS = 3
_LONGEST_SHOWN = 40


@dataclass(frozen=True, slots=True)
class Reading:
    signal: Signal
    value: Value | None = None
    holds: bool = False
    error: str | None = None
    too_slow: bool = False

    @property
    def busy(self) -> bool:
        """A server that is too slow to answer is at work. One that refuses the connection is not running."""
        return self.holds or self.too_slow

    def summary(self, *, for_window: bool) -> Json:
        value = (
            self.value
            if isinstance(self.value, float) and isfinite(self.value)
            else self.value and str(self.value)[:_LONGEST_SHOWN]
        )
        state = ("shut", "open")[self.holds] if for_window else ("idle", "busy")[self.busy]
        shown = f"{value:g}" if isinstance(value, float) else value
        said = f"fails: {self.error}" if self.error else f"is {shown}"
        return {
            "metric": self.signal.name,
            "value": value,
            "open" if for_window else "busy": self.holds if for_window else self.busy,
            "error": self.error,
            "text": f"{self.signal.name} {said}"
            + (f", so the window is {state}" if for_window else "" if self.error and not self.busy else f", {state}"),
        }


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


async def read_all(client: HttpClient, signals: Sequence[Signal]) -> list[Reading]:
    """Signals on the same page share one request."""
    pages = [(signal.url, signal.headers, signal.timeout_seconds) for signal in signals]
    firsts = sorted({pages.index(page) for page in pages})
    asking = [Deferred.fromCoroutine(_fetch(client, signals[first])) for first in firsts]
    answers = dict(zip(firsts, await gatherResults(asking, consumeErrors=True), strict=True))
    return [_read(answers[pages.index(page)], signal) for page, signal in zip(pages, signals, strict=True)]


def _read(answer: Reply | Unavailable, signal: Signal) -> Reading:
    if isinstance(answer, Unavailable):
        return Reading(signal, error=answer.cause, too_slow=answer.timed_out)
    return reading_from(answer.body, signal) if answer.ok else Reading(signal, error=f"HTTP {answer.status}")


async def _fetch(client: HttpClient, signal: Signal) -> Reply | Unavailable:
    try:
        url, headers = signal.url, _headers(signal)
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


def _headers(signal: Signal) -> list[tuple[str, str]]:
    def from_environment(reference: re.Match[str]) -> str:
        if not (value := os.environ.get(reference[1], "").strip()):
            raise Unavailable(f"{reference[1]} is not set in the environment")
        return value

    headers = {"accept": "text/plain;version=0.0.4, */*;q=0.1" if signal.metric else "application/json"}
    for name, secret in signal.headers.items():
        headers[name] = re.sub(r"\$\{(\w+)\}", from_environment, secret.get_secret_value().strip())
        if re.search(r"[^ -~]", headers[name]):
            raise Unavailable(f"the {name} header holds a character that cannot be sent")
    return list(headers.items())
