"""`hsgate check`: what a gate would find with these settings."""

import time
from collections.abc import Callable, Iterator
from math import isfinite
from typing import Any

from twisted.internet.defer import Deferred
from twisted.internet.task import react

from hsgate.config.settings import Settings
from hsgate.core.text import printable
from hsgate.core.times import iso
from hsgate.core.writes import Json
from hsgate.drain import signals
from hsgate.hindsight.connections import Connections
from hsgate.hindsight.http import HttpClient, Unavailable

_TIMEOUT_SECONDS = 5
_WINDOWS_SHOWN = 5


def run(settings: Settings, show: Callable[[Json], None]) -> None:
    """Shows the report, and exits."""
    react(lambda reactor: Deferred.fromCoroutine(_examine(settings, reactor)).addCallback(show))


async def _examine(settings: Settings, reactor: Any) -> Json:
    def moment(at: float) -> str | None:
        return iso(at, settings.schedule.zone) if isfinite(at) else None

    http = HttpClient(Connections(reactor).agent(), reactor)
    try:
        reply = await http.request("GET", f"{settings.hindsight_base_url}/version", _TIMEOUT_SECONDS)
        version = reply.json().get("api_version")
        error = None if version else f"HTTP {reply.status}, with no version"
    except Unavailable as failure:
        version, error = None, failure.cause
    spans = settings.schedule.upcoming(time.time())[:_WINDOWS_SHOWN]
    return {
        "valid": True,
        "timezone": str(settings.schedule.zone),
        "windows": [{"start": moment(span.start), "end": moment(span.end)} for span in spans],
        "hindsight": {"url": settings.hindsight_base_url, "version": version, "error": error},
        "probes": [each.summary(for_window=False) for each in await signals.read_all(http, settings.busy)],
        "window_signals": [
            each.summary(for_window=True) for each in await signals.read_all(http, settings.window_signals)
        ],
    }


def describe(report: Json) -> Iterator[str]:
    yield "Config      valid"
    for window in report["windows"]:
        yield f"Window      {window['start']} to {window['end']}" if window["start"] else "Window      always open"
    if not (report["windows"] or report["window_signals"]):
        yield "Window      none: the queue drains only on flush"
    hindsight = report["hindsight"]
    said = (
        f"does not answer: {hindsight['error']}" if hindsight["error"] else f"answers, version {hindsight['version']}"
    )
    yield printable(f"Hindsight   {hindsight['url']} {said}")
    for signal in (*report["probes"], *report["window_signals"]):
        yield f"Signal      {printable(signal['text'])}"
