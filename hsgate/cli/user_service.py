"""`hsgate service`: the gate as a systemd user unit, or on macOS as a launchd agent. Neither needs root."""

import json
import os
import plistlib
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import click

from hsgate.cli import addresses
from hsgate.cli.install import Install
from hsgate.config import places
from hsgate.config.settings import GATE_PORT, PROXY_PORT, Settings
from hsgate.gpu.signals import VARIABLE
from hsgate.prose import count, verb

_STOP_SECONDS = 75  # The gate gives requests 60 s to finish.
_PASSED_ON = ("HINDSIGHT_GATE_", "OTEL_", "HF_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "SSL_CERT_", "TZ")
"""How the names begin of the variables that the gate reads, or that the download of the embedding model does."""
_UNIT = """\
# Written by `hsgate service install`.
[Unit]
Description=hsgate, the off-peak proxy for Hindsight

[Service]
Type=notify
ExecStart={command}
ExecReload=/bin/sh -c 'kill -HUP "$MAINPID"'
Environment={variables}
UMask=0077
Restart=on-failure
RestartSec=5
WatchdogSec=60
KillMode=mixed
TimeoutStartSec=15min
TimeoutStopSec={stop_seconds}

[Install]
WantedBy=default.target
"""


class Systemd:
    """The gate's user unit."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.file = Path(environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "systemd/user/hsgate.service")
        self.notes = [
            "To read its log, run `journalctl --user -u hsgate`.",
            "To keep it running while you are logged out, run `loginctl enable-linger`.",
        ]

    def content(self, command: Sequence[str], variables: Mapping[str, str]) -> bytes:
        def quoted(word: str) -> str:
            return json.dumps(word, ensure_ascii=False).replace("%", "%%")

        program, *arguments = map(quoted, command)
        return _UNIT.format(
            command=" ".join([program, *(each.replace("$", "$$") for each in arguments)]),
            variables=" ".join(quoted(f"{name}={value}") for name, value in variables.items()),
            stop_seconds=_STOP_SECONDS,
        ).encode()

    def variables(self) -> dict[str, str]:
        lines = self.file.read_text().replace("%%", "%").splitlines()
        given = " ".join(line.removeprefix("Environment=") for line in lines if line.startswith("Environment="))
        return dict(each.split("=", 1) for each in shlex.split(given))

    def start(self) -> None:
        for arguments in (["daemon-reload"], ["enable", "hsgate"], ["restart", "hsgate"]):
            _run("systemctl", "--user", *arguments)

    def stop(self) -> None:
        _run("systemctl", "--user", "disable", "--now", "hsgate")


class Launchd:
    """The gate's launchd agent."""

    def __init__(self) -> None:
        self.file, self._domain = Path.home() / "Library/LaunchAgents/hsgate.plist", f"gui/{os.getuid()}"
        self._log = Path.home() / "Library/Logs/hsgate.log"
        self.notes = [f"Its log is {self._log}."]

    def content(self, command: Sequence[str], variables: Mapping[str, str]) -> bytes:
        agent = {
            "Label": "hsgate",
            "ProgramArguments": list(command),
            "EnvironmentVariables": dict(variables),
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ProcessType": "Interactive",  # Chat passes through it, so it must not be throttled.
            "ExitTimeOut": _STOP_SECONDS,
            "Umask": 0o077,
            "StandardOutPath": str(self._log),
            "StandardErrorPath": str(self._log),
        }
        return plistlib.dumps(agent)

    def variables(self) -> dict[str, str]:
        return dict(plistlib.loads(self.file.read_bytes())["EnvironmentVariables"])

    def start(self) -> None:
        self.stop()
        _run("launchctl", "bootstrap", self._domain, str(self.file))

    def stop(self) -> None:
        name = f"{self._domain}/hsgate"
        if subprocess.run(["launchctl", "print", name], capture_output=True, check=False).returncode == 0:
            _run("launchctl", "bootout", name)


def for_this_system(environ: Mapping[str, str]) -> Systemd | Launchd:
    return Launchd() if sys.platform == "darwin" else Systemd(environ)


def install(service: Systemd | Launchd, config: Path, settings: Settings, environ: Mapping[str, str]) -> Iterator[str]:
    """Write the service's file and start it. Yields what to tell the user."""
    copied = _variables_in_use(settings, environ)
    variables = copied | {places.CONFIG: str(config), places.DATA: str(places.data_folder(environ))}
    service.file.parent.mkdir(parents=True, exist_ok=True)
    service.file.touch()
    service.file.chmod(0o600)  # A variable may hold a signal's token.
    service.file.write_bytes(service.content([sys.executable, "-P", "-m", "hsgate", "run"], variables))
    yield (
        f"Wrote {service.file}, with the present value of {', '.join(copied)}." if copied else f"Wrote {service.file}."
    )
    service.start()
    yield "The gate has been started, and will start at each login. Run `hsgate check` to test it."
    yield from service.notes


def uninstall(service: Systemd | Launchd) -> str:
    service.stop()
    service.file.unlink()
    return f"Stopped the gate, and removed {service.file}."


def what_is_left(writes: int, gone: Install, settings: Settings | None, environ: Mapping[str, str]) -> Iterator[str]:
    """What a user whose shell has `environ` must still do once the gate has gone."""
    data = gone.folder.path
    if writes:
        yield f"{count(writes, 'write')} in {data} {verb(writes, 'has', 'have')} not reached Hindsight."
        yield "To deliver what is queued, run these, and then uninstall again:"
        if data != places.data_folder(environ):
            yield f"  export {places.DATA}={shlex.quote(str(data))}"
        yield f"  hsgate service install --config {shlex.quote(str(gone.config))}"
        yield "  hsgate flush --wait"
    else:
        yield f"Nothing is queued, so you may delete {data}."
    if settings is None:
        yield "Give your clients, and Hindsight, the addresses that they had before the gate."
        return
    yield "Put these addresses back:"
    gate = addresses.url_of(settings.listen, addresses.LOOPBACK, GATE_PORT)
    yield f"  In memory clients   {settings.hindsight_base_url} in place of {gate}"
    for model in settings.model:
        proxy = addresses.url_of(model.listen, addresses.LOOPBACK, PROXY_PORT)
        yield f"  In chat clients     {model.base_url} in place of {proxy}"
    if settings.model:
        yield f"  In Hindsight        HINDSIGHT_API_LLM_BASE_URL={settings.model[0].base_url}/v1"
    if settings.drain.consolidate:
        yield "Also remove HINDSIGHT_API_ENABLE_AUTO_CONSOLIDATION=false from Hindsight's settings."


def _variables_in_use(settings: Settings, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that the gate reads. A service does not inherit them from the user's shell."""
    headers = (value for signal in (*settings.busy, *settings.window_signals) for value in signal.headers.values())
    named = {name for value in headers for name in VARIABLE.findall(value.get_secret_value())}
    return {name: environ[name] for name in sorted(environ) if name in named or name.upper().startswith(_PASSED_ON)}


def _run(*command: str) -> None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise click.ClickException(f"This system has no {command[0]}. Start the gate with `hsgate run`.") from None
    if done.returncode:
        raise click.ClickException(f"`{' '.join(command)}` has failed: {done.stderr.strip()}")
