"""`hsgate check`: what a gate would find with these settings."""

import time
from collections.abc import Callable, Iterator
from math import isfinite
from typing import Any

from twisted.internet.defer import Deferred
from twisted.internet.task import react

from hsgate.cli import advice
from hsgate.cli.install import Install
from hsgate.config import loading
from hsgate.config.settings import Settings
from hsgate.gpu import signals
from hsgate.hindsight.connections import Connections
from hsgate.hindsight.http import HttpClient
from hsgate.hindsight.probe import Survey
from hsgate.prose import printable
from hsgate.queue.model import Json
from hsgate.schedule.windows import Schedule
from hsgate.times import iso

_WINDOWS_SHOWN = 5


def run(settings: Settings, install: Install, show: Callable[[Json], None]) -> None:
    """Shows the report, and exits."""
    react(lambda reactor: Deferred.fromCoroutine(_examine(settings, install, reactor)).addCallback(show))


async def _examine(settings: Settings, install: Install, reactor: Any) -> Json:
    def moment(at: float) -> str | None:
        return iso(at, settings.zone) if isfinite(at) else None

    http, url, environ = HttpClient(Connections(reactor).agent(), reactor), settings.hindsight_base_url, install.environ
    found = await Survey(http, url, environ.get("HINDSIGHT_API_KEY", "").strip()).findings()
    busy, windows = [await signals.read_all(http, each, environ) for each in (settings.busy, settings.window_signals)]
    spans = Schedule.of(settings).upcoming(time.time())[:_WINDOWS_SHOWN]
    address_setting = loading.source_of("hindsight_base_url", environ)
    return {
        "valid": not found.wrong_server,
        "config": install.config and str(install.config),
        "timezone": str(settings.zone),
        "windows": [{"start": moment(span.start), "end": moment(span.end)} for span in spans],
        "hindsight": {"url": url, "version": found.version, "error": found.wrong_server or found.unreachable},
        "probes": [each.summary(for_window=False) for each in busy],
        "window_signals": [each.summary(for_window=True) for each in windows],
        "not_seen": list(advice.unknowns(found)),
        "changes": list(
            advice.changes(found, address_setting=address_setting, gate_consolidates=settings.drain.consolidate)
        ),
    }


def describe(report: Json) -> Iterator[str]:
    return (f"{label:<12}{printable(text)}" for label, text in _lines(report))


def _lines(report: Json) -> Iterator[tuple[str, str]]:
    yield "Config", report["config"] or "no file, so these are the defaults; name yours with --config"
    for window in report["windows"]:
        yield "Window", f"{window['start']} to {window['end']}" if window["start"] else "always open"
    if not (report["windows"] or report["window_signals"]):
        yield "Window", "none: the queue drains only on flush"
    yield from (("Signal", signal["text"]) for signal in (*report["probes"], *report["window_signals"]))
    url, version, error = report["hindsight"].values()
    if error:
        yield "Hindsight", f"{url} {'does not answer' if report['valid'] else 'is not Hindsight'}: {error}"
    else:
        yield "Hindsight", f"{url} answers, version {version or 'unknown'}"
    yield from (("Not seen", text) for text in report["not_seen"])
    yield from (("Change", text) for text in report["changes"] or ["Nothing."])
