"""`hsgate check`: whether the config is right, and whether each link of the running system works."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from math import isfinite
from typing import Any

import click
from twisted.internet.defer import Deferred
from twisted.internet.task import react

from hsgate.cli import addresses, advice, findings, model_check
from hsgate.cli.admin_client import Api
from hsgate.cli.advice import Findings
from hsgate.cli.install import Install
from hsgate.cli.links import CHAT, Examined, Link, LinkState, Observed, Proxy, links
from hsgate.config import loading
from hsgate.config.settings import GATE_PORT, PROXY_PORT, ModelSettings, Settings
from hsgate.gpu import signals
from hsgate.gpu.clients import ClientKind
from hsgate.gpu.context import MemoryModel, ServerKind
from hsgate.hindsight.capabilities import Condition
from hsgate.hindsight.connections import Connector
from hsgate.hindsight.http import HttpClient
from hsgate.hindsight.probe import Probe
from hsgate.prose import duration, printable
from hsgate.queue import file
from hsgate.queue.model import Json
from hsgate.schedule.windows import Schedule
from hsgate.times import iso

_WINDOWS_SHOWN = 5
_LABELS = {LinkState.WORKS: "Works", LinkState.BROKEN: "Broken", LinkState.NOT_SEEN: "Not seen"}


def run(settings: Settings, install: Install, show: Callable[[Json], None], *, prove: bool) -> None:
    """Shows the report, and exits."""
    is_running = install.folder.is_claimed()

    def examine(reactor: Any) -> Deferred[None]:
        check = _Check(settings, install, is_running, HttpClient(Connector(reactor).agent(), reactor))
        return Deferred.fromCoroutine(check.report(prove=prove)).addCallback(show)

    react(examine)


@dataclass
class _Check:
    """One run of `hsgate check`. It asks the gate and the servers, and `links.py` judges the answers."""

    settings: Settings
    install: Install
    is_running: bool
    http: HttpClient

    def __post_init__(self) -> None:
        self._probe = Probe(self.http, self.settings.hindsight_base_url)
        self._key = self.install.environ.get("HINDSIGHT_API_KEY", "").strip()

    async def report(self, *, prove: bool) -> Json:
        settings, environ = self.settings, self.install.environ
        found = await findings.find(self._probe, self._key)
        test_call, came_through = await self._prove(found) if prove and found.answers else (None, None)
        setup, status = self._ask_the_gate("setup"), self._ask_the_gate("status")
        known = setup.get("extraction") or {}
        # Hindsight's server is the one that its last extraction went to, and otherwise the first.
        own = next((each for each in settings.model if each.base_url == known.get("server")), None)
        servers = {each: await self._examine(each, known if each is own else {}) for each in settings.model}
        own = own or next(iter(settings.model), None)
        proxy = self._proxy(own, servers, found, came_through) if own else None
        each_link = list(links(replace(self._observed(found, setup, status, proxy), test_call=test_call)))

        read = partial(signals.read_all, self.http, wall=time.time, zone=settings.zone, environ=environ)
        busy, windows = (
            await read(settings.busy, for_window=False),
            await read(settings.window_signals, for_window=True),
        )
        failing = [reading.signal.name for reading in (*busy, *windows) if reading.error]
        faults = [f"Mend the signal {name}, or its entry in the config: it cannot be read." for name in failing]
        faults += [*self._faults_of_the_queue(), *advice.faults_of_the_schedule(settings), *self._not_in_force(setup)]
        address_setting = loading.source_of("hindsight_base_url", environ)
        changes = [
            *advice.changes(found, address_setting=address_setting, gate_consolidates=settings.drain.consolidate)
        ]
        changes += [*faults, *dict.fromkeys(link.cure for link in each_link if link.cure)]
        notes = list(advice.unknowns(found))
        notes += (
            advice.ways_to_save(status.get("model"), servers[own].model.kind) if own else [advice.WITHOUT_THE_PROXY]
        )
        problems = status.get("problems", [])
        passed = not (faults or problems or any(link.state is LinkState.BROKEN for link in each_link))
        passed &= not prove or (test_call is not None and test_call.state is LinkState.WORKS)
        return {
            "passed": passed,
            "done": passed and not changes,
            "valid": found.condition is not Condition.NOT_HINDSIGHT,
            "config": str(self.install.config) if self.install.config else None,
            "timezone": str(settings.zone),
            "windows": self._windows(),
            "idle_seconds": settings.drain.idle_seconds,
            "hindsight": {
                "url": self._probe.url,
                "version": found.version,
                "error": None if found.answers else found.cause,
            },
            "probes": [each.summary(for_window=False) for each in busy],
            "window_signals": [each.summary(for_window=True) for each in windows],
            "model": _summary(servers[own]) | {"hindsight_settings": proxy.lines} if own and proxy else None,
            "links": [asdict(link) for link in each_link],
            "problems": problems,
            "not_seen": notes,
            "changes": changes,
        }

    def _ask_the_gate(self, route: str) -> Json:
        """The running gate's answer, which is empty if there is no such gate."""
        with suppress(click.ClickException):
            if self.is_running:
                return Api(self.install.folder, lambda: self.settings.listen).get(route)
        return {}

    async def _prove(self, found: Findings) -> tuple[Link, bool | None]:
        """How a test call went, and whether it came through the proxy. That is None if it is not known."""
        began, was_running = time.time(), bool(self._ask_the_gate("setup"))
        link = model_check.link_of_test_call(
            await findings.have_it_extract(self._probe, self._key, next(iter(found.banks), "hsgate"))
        )
        if self._ask_the_gate("setup").get("seen", {}).get(ClientKind.HINDSIGHT, 0) >= began:
            return link, True
        return link, False if was_running and link.state is not LinkState.NOT_SEEN else None

    async def _examine(self, server: ModelSettings, known: Json) -> Examined:
        kind = ServerKind(known.get("kind", ServerKind.OTHER))
        return await model_check.examine(self.http, MemoryModel(**known | {"server": server.base_url, "kind": kind}))

    def _proxy(
        self, own: ModelSettings, servers: dict[ModelSettings, Examined], found: Findings, proof: bool | None
    ) -> Proxy:
        own_host, model = addresses.host_for(self._probe.url), servers[own].model
        is_out_of_reach = addresses.host_of(own.listen) == addresses.LOOPBACK != own_host
        return Proxy(
            urls=[addresses.url_of(each.listen, addresses.LOOPBACK, PROXY_PORT) for each in servers],
            servers=list(servers.values()),
            model=None if servers[own].error or own.is_elsewhere(model.name) else model,
            lines=addresses.lines_for_hindsight(own.listen, own_host),
            should_listen_on=addresses.host_and_port(own_host, PROXY_PORT) if is_out_of_reach else None,
            providers=found.providers,
            proof=proof,
        )

    def _observed(self, found: Findings, setup: Json, status: Json, proxy: Proxy | None) -> Observed:
        errors = {Condition.NOT_HINDSIGHT: "is not Hindsight", Condition.UNHEALTHY: "is unhealthy"}
        error = f"{errors.get(found.condition, 'does not answer')}: {found.cause or 'it fails'}"
        return Observed(
            zone=self.settings.zone,
            url=addresses.url_of(self.settings.listen, addresses.LOOPBACK, GATE_PORT),
            is_running=bool(setup),
            has_run=self.install.folder.address.exists(),
            seen=setup.get("seen", {}),
            timeout=setup.get("timeout"),
            problems={each["code"]: each["text"] for each in status.get("problems", ())},
            hindsight_url=self._probe.url,
            hindsight_version=found.version,
            hindsight_error=None if found.condition is Condition.UP else error,
            proxy=proxy,
        )

    def _not_in_force(self, setup: Json) -> Iterator[str]:
        started_with = self.install.folder.last_config() if setup else None
        if setup and (started_with and started_with.resolve()) != (
            self.install.config and self.install.config.resolve()
        ):
            yield f"Restart the gate with this config. It runs on {started_with or 'the defaults'}."
        elif keys := ", ".join(setup.get("needs_restart", ())):
            yield f"Restart the gate, for the change to {keys} to count."
        elif keys := ", ".join(setup.get("needs_reload", ())):
            yield f"Reload or restart the gate, for the change to {keys} to count."

    def _faults_of_the_queue(self) -> Iterator[str]:
        """Why the gate would not start on its queue. One that this user may not read is left to the gate."""
        try:
            if os.access(self.install.folder.queue, os.R_OK) and not self.is_running:
                file.check_format(self.install.folder.queue)
        except file.StoreError as error:
            yield str(error)

    def _windows(self) -> list[Json]:
        def moment(at: float) -> str | None:
            return iso(at, self.settings.zone) if isfinite(at) else None

        spans = list(Schedule.of(self.settings).spans_from(time.time()))[:_WINDOWS_SHOWN]
        return [{"start": moment(span.start), "end": moment(span.end)} for span in spans]


def _summary(server: Examined) -> Json:
    model = server.model
    is_llama_cpp = model.kind is ServerKind.LLAMA_CPP
    return {"url": model.server, "error": server.error, "is_llama_cpp": is_llama_cpp, "context": model.context}


def describe(report: Json) -> Iterator[str]:
    return (f"{label:<12}{printable(text)}" for label, text in _lines(report))


def _lines(report: Json) -> Iterator[tuple[str, str]]:
    if report["config"]:
        yield "Config", f"{report['config']} is valid."
    else:
        yield "Config", "There is no file, so these are the defaults. Name yours with --config."
    for window in report["windows"][:1]:
        times = f"from {window['start']} to {window['end']}" if window["start"] else "at all times"
        yield "Window", f"The next is open {times}."
    if report["idle_seconds"]:
        yield "Lulls", f"The queue drains whenever the GPU has been idle for {duration(report['idle_seconds'])}."
    yield from (("Signal", signal["text"]) for signal in (*report["probes"], *report["window_signals"]))
    yield from ((_LABELS[link["state"]], f"{link['name']}. {link['text']}") for link in report["links"])
    yield from (("Status", f"{each['text']} {each['advice']}") for each in report["problems"])
    yield from (("Note", text) for text in report["not_seen"])
    yield from (("Change", text) for text in report["changes"])
    if report["done"]:
        has_no_chat = any(link["name"] == CHAT and link["state"] != LinkState.WORKS for link in report["links"])
        yield "Done", f"No changes are needed{', unless your chat uses this GPU' if has_no_chat else ''}."
