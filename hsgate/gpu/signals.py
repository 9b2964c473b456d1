"""Reading signals: those that say that the GPU is busy, and those that open a window."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import tzinfo
from urllib.parse import urljoin, urlsplit

from twisted.internet.defer import Deferred, gatherResults

from hsgate.config.settings import Signal
from hsgate.gpu.readings import Reading, reading_from
from hsgate.hindsight.http import HttpClient, Reply, Unavailable

VARIABLE = re.compile(r"\$\{(\w+)\}")
"""How a signal's header names a variable of the environment."""
LARGEST_PAGE = 4 << 20
_MOST_REDIRECTS = 3
_NOT_LOADED = b"model is not loaded"
"""How llama.cpp in router mode answers for a model that nobody is using."""


async def read_all(
    client: HttpClient,
    signals: Sequence[Signal],
    wall: Callable[[], float],
    zone: tzinfo,
    *,
    for_window: bool,
    environ: Mapping[str, str] = os.environ,
) -> list[Reading]:
    """Read the signals. Those on the same page share one request."""

    def read(answer: Reply | Unavailable, signal: Signal) -> Reading:
        if isinstance(answer, Unavailable):
            return Reading(signal, error=answer.cause, too_slow=answer.timed_out)
        if not for_window and answer.status == 400 and _NOT_LOADED in answer.body:
            return Reading(signal, 0.0)
        if not answer.ok:
            return Reading(signal, error=f"HTTP {answer.status}", retry_after=answer.retry_after(wall()))
        return reading_from(answer.body, signal, wall(), zone, for_window)

    pages = [(signal.url, signal.headers, signal.timeout_seconds) for signal in signals]
    firsts = sorted({pages.index(page) for page in pages})
    asking = [Deferred.fromCoroutine(_fetch(client, signals[first], environ)) for first in firsts]
    answers = dict(zip(firsts, await gatherResults(asking, consumeErrors=True), strict=True))
    return [read(answers[pages.index(page)], signal) for page, signal in zip(pages, signals, strict=True)]


async def _fetch(client: HttpClient, signal: Signal, environ: Mapping[str, str]) -> Reply | Unavailable:
    try:
        url, headers = signal.url, _headers(signal, environ)
        for _ in range(_MOST_REDIRECTS + 1):
            reply = await client.request("GET", url, signal.timeout_seconds, headers, most_bytes=LARGEST_PAGE)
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
        headers[name] = VARIABLE.sub(from_environment, secret.get_secret_value().strip())
        if re.search(r"[^ -~]", headers[name]):
            raise Unavailable(f"the {name} header holds a character that cannot be sent")
    return list(headers.items())
