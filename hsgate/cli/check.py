"""`hsgate check`: what a gate would find with these settings."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import isfinite
from typing import Any
from urllib.parse import urlsplit

from twisted.internet.defer import Deferred
from twisted.internet.task import react

from hsgate.cli import advice, model_check
from hsgate.cli.advice import Findings
from hsgate.cli.install import Install
from hsgate.config import loading
from hsgate.config.settings import Settings
from hsgate.gpu import signals
from hsgate.hindsight.bank_settings import BankSettings
from hsgate.hindsight.capabilities import Capabilities, Condition
from hsgate.hindsight.client import path_of
from hsgate.hindsight.connections import Connector
from hsgate.hindsight.http import HttpClient, Unavailable
from hsgate.hindsight.probe import Probe
from hsgate.prose import duration, printable
from hsgate.queue import file
from hsgate.queue.model import Json
from hsgate.schedule.windows import Schedule
from hsgate.times import iso

_WINDOWS_SHOWN = 5
_MOST_BANKS = 20


def run(settings: Settings, install: Install, show: Callable[[Json], None]) -> None:
    """Shows the report, and exits."""
    react(lambda reactor: Deferred.fromCoroutine(_examine(settings, install, reactor)).addCallback(show))


async def _examine(settings: Settings, install: Install, reactor: Any) -> Json:
    def moment(at: float) -> str | None:
        return iso(at, settings.zone) if isfinite(at) else None

    http, url, environ = HttpClient(Connector(reactor).agent(), reactor), settings.hindsight_base_url, install.environ
    found = await _findings(Probe(http, url), environ.get("HINDSIGHT_API_KEY", "").strip())
    read = partial(signals.read_all, http, wall=time.time, zone=settings.zone, environ=environ)
    busy, windows = await read(settings.busy, for_window=False), await read(settings.window_signals, for_window=True)
    failing = [reading.signal.name for reading in (*busy, *windows) if reading.error]
    spans = Schedule.of(settings).upcoming(time.time())[:_WINDOWS_SHOWN]
    address_setting = loading.source_of("hindsight_base_url", environ)
    notes = list(advice.unknowns(found))
    changes = list(advice.changes(found, address_setting=address_setting, gate_consolidates=settings.drain.consolidate))
    changes += [f"Mend the signal {name}, or its entry in the config: it cannot be read." for name in failing]
    if queue_problem := _queue_problem(install):
        changes.append(queue_problem)
    model = None
    if settings.model:
        model = await model_check.examine(http, settings.model)
        changes += model_check.changes(model)
    if not model:
        notes.append(model_check.WITHOUT_THE_PROXY)
    elif model["is_llama_cpp"]:
        notes.append(model_check.FOR_LLAMA_CPP)
    return {
        "passed": not (failing or queue_problem or (model and model["error"])),
        "valid": found.condition is not Condition.NOT_HINDSIGHT,
        "config": str(install.config) if install.config else None,
        "timezone": str(settings.zone),
        "windows": [{"start": moment(span.start), "end": moment(span.end)} for span in spans],
        "idle_seconds": settings.drain.idle_seconds,
        "hindsight": {"url": url, "version": found.version, "error": None if found.answers else found.cause},
        "probes": [each.summary(for_window=False) for each in busy],
        "window_signals": [each.summary(for_window=True) for each in windows],
        "model": model,
        "not_seen": notes,
        "changes": changes,
    }


def _queue_problem(install: Install) -> str | None:
    """Why the gate would not start on its queue. One that this user may not read is left to the gate."""
    try:
        if os.access(install.folder.queue, os.R_OK) and not install.folder.is_claimed():
            file.check_format(install.folder.queue)
    except file.StoreError as error:
        return str(error)
    return None


async def _findings(probe: Probe, key: str) -> Findings:
    seen = await probe.observe()
    if seen.condition is Condition.NOT_HINDSIGHT:
        return Findings(condition=seen.condition, cause=seen.cause, found_at=await _shorter_address(probe))
    version = json.loads(seen.version or b"{}")
    found = Findings(
        condition=seen.condition,
        cause=seen.cause,
        version=version.get("api_version"),
        supported=Capabilities.of(version).supported,
        has_worker=Capabilities.of(version).has_worker,
    )
    if seen.condition is not Condition.UP:
        return found
    try:
        return await _with_banks(replace(found, shows_restarts=await probe.started_at() is not None), probe, key)
    except Unavailable:
        return replace(found, condition=Condition.UNHEALTHY)


async def _with_banks(found: Findings, probe: Probe, key: str) -> Findings:
    headers = [("authorization", f"Bearer {key}")] if key else []
    listing = await probe.get("/v1/default/banks", headers)
    consolidating = {}
    for bank in [each["bank_id"] for each in listing.json().get("banks", ())][:_MOST_BANKS]:
        settings = BankSettings.of((await probe.get(path_of(bank, "config"), headers)).json())
        if settings.keeps_observations and settings.consolidates_by_itself is not None:
            consolidating[bank] = settings.consolidates_by_itself
    return replace(found, needs_key=listing.refuses_key, consolidating=consolidating)


async def _shorter_address(probe: Probe) -> str | None:
    while urlsplit(probe.url).path:
        probe = replace(probe, url=probe.url.rpartition("/")[0])
        with suppress(Unavailable):
            if (await probe.identify()).condition is Condition.UP:
                return probe.url
    return None


def describe(report: Json) -> Iterator[str]:
    return (f"{label:<12}{printable(text)}" for label, text in _lines(report))


def _lines(report: Json) -> Iterator[tuple[str, str]]:
    if report["config"]:
        yield "Config", f"{report['config']} is valid."
    else:
        yield "Config", "There is no file, so these are the defaults. Name yours with --config."
    for window in report["windows"]:
        yield (
            "Window",
            f"It is open from {window['start']} to {window['end']}." if window["start"] else "It is always open.",
        )
    if report["idle_seconds"]:
        yield "Lulls", f"The queue drains whenever the GPU has been idle for {duration(report['idle_seconds'])}."
    elif not (report["windows"] or report["window_signals"]):
        yield "Window", "No window is set."
    yield from (("Signal", signal["text"]) for signal in (*report["probes"], *report["window_signals"]))
    url, version, error = report["hindsight"].values()
    if error:
        yield "Hindsight", f"{url} {'does not answer' if report['valid'] else 'is not Hindsight'}: {error}."
    else:
        yield "Hindsight", f"{url} answers, and is version {version}." if version else f"{url} answers."
    if model := report["model"]:
        yield "Model", f"{model['url']} {'fails: ' + model['error'] if model['error'] else 'answers'}."
        yield "Hindsight", "To send its calls through the model proxy, it needs this line:"
        yield from (("", line) for line in model["hindsight_settings"])
    yield from (("Note", text) for text in report["not_seen"])
    yield from (("Change", text) for text in report["changes"] or ["No changes are needed."])
