"""`hsgate check`: what a gate would find with these settings."""

import time
from collections.abc import Iterator
from math import isfinite
from typing import Any

from twisted.internet.defer import Deferred

from hsgate.config.settings import Settings
from hsgate.core.text import printable
from hsgate.core.times import iso
from hsgate.core.writes import Json
from hsgate.drain import signals
from hsgate.hindsight.connections import Connections
from hsgate.hindsight.http import HttpClient, Unavailable

_TIMEOUT_SECONDS = 5
_WINDOWS_SHOWN = 5


def examine(settings: Settings) -> Json:
    from twisted.internet import reactor as installed

    reactor: Any = installed
    schedule = settings.schedule
    report: Json = {
        "valid": True,
        "timezone": str(schedule.zone),
        "windows": [
            {
                name: iso(at, schedule.zone) if isfinite(at) else None
                for name, at in (("start", span.start), ("end", span.end))
            }
            for span in schedule.upcoming(time.time())[:_WINDOWS_SHOWN]
        ],
    }
    asking = _ask(settings, HttpClient(Connections(reactor).agent(), reactor))
    reactor.callWhenRunning(
        lambda: Deferred.fromCoroutine(asking).addCallback(report.update).addBoth(lambda _: reactor.stop())
    )
    reactor.run()
    return report


def describe(report: Json) -> Iterator[str]:
    yield "Config      valid"
    for window in report["windows"]:
        yield f"Window      {window['start']} to {window['end']}" if window["start"] else "Window      always open"
    if not report["windows"]:
        yield "Window      none: the queue drains only on flush"
    hindsight = report["hindsight"]
    said = (
        f"does not answer: {hindsight['error']}" if hindsight["error"] else f"answers, version {hindsight['version']}"
    )
    yield printable(f"Hindsight   {hindsight['url']} {said}")
    for probe in report["probes"]:
        yield f"Probe       {probe['metric']} " + (
            f"fails: {probe['error']}" if probe["error"] else f"is {probe['value']:g}"
        )


async def _ask(settings: Settings, client: HttpClient) -> Json:
    try:
        reply = await client.request("GET", f"{settings.hindsight_base_url}/version", _TIMEOUT_SECONDS)
        version = reply.json().get("api_version")
        error = None if version else f"HTTP {reply.status}, with no version"
    except Unavailable as failure:
        version, error = None, failure.cause
    return {
        "hindsight": {"url": settings.hindsight_base_url, "version": version, "error": error},
        "probes": [reading.summary() for reading in await signals.read_all(client, settings.busy)],
    }
