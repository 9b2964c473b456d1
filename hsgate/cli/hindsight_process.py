"""What Linux's `/proc` shows of the Hindsight that runs on this machine. On other systems, nothing is known."""

import re
import socket
from contextlib import suppress
from ipaddress import IPv4Address
from pathlib import Path

PROC = Path("/proc")
_COMMAND = re.compile(rb"(^|[/\0])hindsight[-_]api(\.\w+)?\0")
_DEFAULT_ROUTE = re.compile(r"^\S+\t00000000\t([0-9A-F]{8})\t", re.MULTILINE)
_OWN_UNIT = re.compile(r"/([^/\n]*hindsight[^/\n]*\.service)$", re.MULTILINE)
_IN_A_CONTAINER = "as `-e` options of `docker run`, or under `environment` in your compose file"
_WAYS = [
    "Where they go depends on how Hindsight was installed:",
    "  hindsight-api     in its `.env` file if it has one, or else in the shell that starts it",
    "  hindsight-embed   in ~/.hindsight/embed, or in ~/.hindsight/profiles/NAME.env",
    f"  Docker            {_IN_A_CONTAINER}",
    "  Under Docker Desktop, write host.docker.internal for 127.0.0.1.",
]


def gateway_of_container(proc: Path = PROC) -> str | None:
    """The default route of Hindsight's process, if every such process has another network than this one."""
    routes = _read_for_each(proc, "net/route")
    if not routes or (proc / "self/net/route").read_text() in routes:
        return None
    found = _DEFAULT_ROUTE.search(routes[0])
    return str(IPv4Address(socket.ntohl(int(found[1], 16)))) if found else None


def where_settings_go(proc: Path = PROC) -> list[str]:
    """Lines that say where Hindsight's variables go. They give every way, unless the process shows its own."""
    if gateway_of_container(proc):
        return [f"Hindsight runs in a container, so they go {_IN_A_CONTAINER}."]
    for group in _read_for_each(proc, "cgroup"):
        if unit := _OWN_UNIT.search(group):
            command = f"systemctl {'--user ' * ('/user@' in group)}edit {unit[1]}"
            return [f"Hindsight runs under systemd. Run `{command}`, and add each as `Environment=` under [Service]."]
    return _WAYS


def _read_for_each(proc: Path, name: str) -> list[str]:
    """The file of that name for each of Hindsight's processes."""
    found = []
    for process in proc.glob("[0-9]*"):
        with suppress(OSError):
            if _COMMAND.search((process / "cmdline").read_bytes()):
                found.append((process / name).read_text())
    return found
