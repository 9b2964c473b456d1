"""`hsgate init`: a short config for the best set-up that this machine allows."""

import json
import re
import shlex
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import click
from twisted.internet.defer import Deferred, gatherResults
from twisted.internet.task import react

from hsgate.cli import addresses, findings, hindsight_process, links, model_check
from hsgate.cli.addresses import LOOPBACK
from hsgate.cli.install import Install
from hsgate.config import loading
from hsgate.config.settings import GATE_PORT, PROXY_PORT, Settings
from hsgate.gpu.context import ADVISED_CONTEXT, MemoryModel
from hsgate.hindsight.capabilities import Condition
from hsgate.hindsight.connections import Connector
from hsgate.hindsight.http import HttpClient
from hsgate.hindsight.jobs import ADVISED_TIMEOUT
from hsgate.hindsight.probe import Probe
from hsgate.prose import printable
from hsgate.recall import model_files

USUAL_HINDSIGHT = f"http://{LOOPBACK}:8888"
USUAL_MODEL_SERVERS = [f"http://{LOOPBACK}:{port}" for port in (8080, 11434, 8000, 1234, 30000)]
"""llama.cpp's, Ollama's, vLLM's, LM Studio's and SGLang's."""
_PORTS_TRIED = 100


@dataclass(frozen=True)
class Plan:
    hindsight: str
    listen: str
    model: str | None = None
    model_listen: str | None = None
    own_host: str = LOOPBACK
    """This machine's address as Hindsight reaches it."""
    is_multilingual: bool = False

    def as_yaml(self) -> str:
        lines = [
            "# Written by `hsgate init`. The example config.yaml explains every setting.",
            f"hindsight_base_url: {json.dumps(self.hindsight)}",
            f"listen: {json.dumps(self.listen)}",
        ]
        if self.is_multilingual:
            lines += ["", "# Your locale is not English, so queued text is searched with a model for many languages."]
            lines += [f"embedding_model: {model_files.MULTILINGUAL}"]
        if self.model is None:
            lines += ["", "# Memory work runs at night.", "windows:", '  - {start: "01:00", end: "07:00"}']
        else:
            lines += ["", "# Memory work runs whenever nobody is using the model, and gives way when somebody does."]
            lines += ["windows: []", "drain:", "  idle_seconds: 60", "model:", f"  base_url: {json.dumps(self.model)}"]
            lines += [f"  listen: {json.dumps(self.model_listen)}"]
            lines += [f"  timeout_seconds: {ADVISED_TIMEOUT}  # As HINDSIGHT_API_LLM_TIMEOUT on Hindsight."]
        return "\n".join([*lines, ""])


class Addresses(NamedTuple):
    """The addresses that the user has given as options. Each field is named as its option is."""

    hindsight: str | None
    model: str | None
    listen: str | None
    model_listen: str | None


def run(given: Addresses, path: Path, install: Install, *, overwrite: bool) -> None:
    """Writes the config, says what is left to do, and exits."""
    if path.exists() and not overwrite:
        if not sys.stdin.isatty():
            raise click.ClickException(f"{path} exists. Name another with --config, or add --overwrite.")
        click.confirm(f"{path} exists. Overwrite it?", abort=True)
        overwrite = True

    async def set_up(reactor: Any) -> None:
        try:
            plan = await _plan(HttpClient(Connector(reactor).agent(), reactor), given, install)
            plan = replace(plan, is_multilingual=not _is_english(install.environ))
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("w" if overwrite else "x") as file:
                file.write(plan.as_yaml())
            _say(f"Wrote {path}, to drain {'in the lulls' if plan.model else 'from 01:00 to 07:00'}.")
            settings = loading.load(path, install.environ)
        except (click.ClickException, click.Abort, OSError, loading.ConfigError) as error:
            click.echo(printable(f"Error: {str(error) or 'aborted'}"), err=True)
            sys.exit(getattr(error, "exit_code", 1))
        click.echo("\n".join(next_steps(settings, path, plan.own_host, is_service=install.is_service)))

    react(lambda reactor: Deferred.fromCoroutine(set_up(reactor)))


async def _plan(http: HttpClient, given: Addresses, install: Install) -> Plan:
    variables = loading.overrides_in(install.environ)
    listen, model_listen = given.listen or variables.get("listen"), given.model_listen or variables.get("model.listen")
    model = given.model or variables.get("model.base_url")
    model = _checked("--model", {"model": {"base_url": model}}) if model else None
    for option, address in (("--listen", listen), ("--model-listen", model_listen)):
        if address:
            _checked(option, {"listen": address})
    hindsight = await _find_hindsight(http, given.hindsight or variables.get("hindsight_base_url"))
    if not (given.hindsight or model):
        model = await _find_model_server(http)
    if given.model_listen and not model:
        raise click.UsageError("--model-listen is for the model proxy, which needs a server. Give it with --model.")
    if model:
        _tell_of(await model_check.examine(http, MemoryModel(server=model)))

    def free_address(host: str, usual: int, taken: Sequence[str] = ()) -> str:
        """The usual port, unless something other than this user's gate has it."""
        ports = [usual] if install.folder.is_claimed() else range(usual, usual + _PORTS_TRIED)
        free = (port for port in ports if addresses.can_listen(host, port) and f"{port}" not in taken)
        return addresses.host_and_port(host, next(free, usual))

    if model is None:
        return Plan(hindsight, listen or free_address(LOOPBACK, GATE_PORT))
    own_host = addresses.host_for(hindsight)
    if own_host != LOOPBACK and not model_listen:
        _say(f"Hindsight cannot reach this machine's loopback, so the model proxy listens on {own_host}.")
        _say("It checks no key, so whoever can reach that address can use your model.")
    model_listen = model_listen or free_address(own_host, PROXY_PORT, (listen or "").split(":"))
    listen = listen or free_address(LOOPBACK, GATE_PORT, model_listen.split(":"))
    return Plan(hindsight, listen, model, model_listen, own_host)


def _is_english(environ: Mapping[str, str]) -> bool:
    """Whether the locale's language is English, or is not set."""
    locale = next(filter(None, map(environ.get, ("LC_ALL", "LC_MESSAGES", "LANG"))), "C")
    return re.split(r"[_.@-]", locale)[0] in ("en", "C", "POSIX")


def _tell_of(server: links.Examined) -> None:
    if server.error:
        _say(f"The model server at {server.model.server} fails for now: {server.error}.")
    elif (room := links.room_for_prompts(server.model)).state is not links.LinkState.WORKS:
        _say(f"{room.text} {room.cure}".strip())
    elif (server.model.context or 0) < ADVISED_CONTEXT:
        _say(room.text)


async def _find_hindsight(http: HttpClient, given: str | None) -> str:
    url = _checked("--hindsight", {"hindsight_base_url": given}) if given else USUAL_HINDSIGHT
    found = await findings.find(Probe(http, url), "")
    if found.answers or found.found_at:
        _say(f"Found Hindsight at {found.found_at or url}.")
        return found.found_at or url
    if given is None:
        if not sys.stdin.isatty():
            raise click.UsageError(f"Found no Hindsight at {url}. Give its address with --hindsight.")
        return await _find_hindsight(http, _ask("Found no Hindsight. Its address", url))
    if found.condition is Condition.NOT_HINDSIGHT:
        raise click.UsageError(f"What answers at {url} is not Hindsight: {found.cause}.")
    _say(f"Hindsight does not answer at {url} for now: {found.cause}.")
    return url


async def _find_model_server(http: HttpClient) -> str | None:
    asking = [Deferred.fromCoroutine(model_check.examine(http, MemoryModel(server=url))) for url in USUAL_MODEL_SERVERS]
    urls: list[str] = [each.model.server for each in await gatherResults(asking) if not each.error]
    _say(f"Found a model server at {' and at '.join(urls)}." if urls else "Found no model server.")
    if len(urls) == 1 or not (urls or sys.stdin.isatty()):
        return next(iter(urls), None)
    if not sys.stdin.isatty():
        raise click.UsageError("Say which one Hindsight uses, with --model.")
    answer = _ask("The address of the one that Hindsight uses, or none", next(iter(urls), "none"))
    return None if answer.strip().lower() == "none" else _checked("--model", {"model": {"base_url": answer}})


def _checked(option: str, document: dict[str, Any]) -> str:
    """An address as the config would have it."""
    try:
        settings = loading.parse(json.dumps(document).encode(), {}, option)
    except loading.ConfigError as error:
        raise click.UsageError(str(error)) from None
    return settings.model[0].base_url if settings.model else settings.hindsight_base_url


def next_steps(settings: Settings, path: Path, own_host: str, *, is_service: bool) -> Iterator[str]:
    config = printable(shlex.quote(str(path)))
    yield "\nStart the gate. `hsgate check` then shows what is left to do."
    if is_service:
        yield "  systemctl restart hsgate"
    else:
        yield f"  In this terminal       hsgate run --config {config}"
        yield f"  Or now, and at login   hsgate service install --config {config}"
    if model := next(iter(settings.model), None):
        lines = addresses.lines_for_hindsight(model.listen, own_host)
        yield "\n  ".join(["\nGive Hindsight these two lines, and restart it:", *lines])
        yield from map(printable, hindsight_process.where_settings_go())
    yield f"\nPoint your clients here:\n  Memory  {addresses.url_of(settings.listen, LOOPBACK, GATE_PORT)}"
    if model:
        yield f"  Chat    {addresses.url_of(model.listen, LOOPBACK, PROXY_PORT)}/v1"


def _ask(question: str, default: str) -> str:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The reactor's own would leave the question waiting.
    return str(click.prompt(question, default=default))


def _say(text: str) -> None:
    click.echo(printable(text))
