"""The addresses under which Hindsight and clients reach the gate."""

import re
import socket
from contextlib import suppress
from ipaddress import IPv4Address, ip_address
from pathlib import Path
from urllib.parse import urlsplit

from hsgate.config.settings import PROXY_PORT
from hsgate.hindsight.jobs import ADVISED_TIMEOUT

LOOPBACK = "127.0.0.1"
_HINDSIGHTS_COMMAND = re.compile(rb"(^|[/\0])hindsight[-_]api(\.\w+)?\0")
_DEFAULT_ROUTE = re.compile(r"^\S+\t00000000\t([0-9A-F]{8})\t", re.MULTILINE)


def host_for(hindsight_url: str, proc: Path = Path("/proc")) -> str:
    """This machine's address as Hindsight reaches it: from another machine, from a container, or on loopback."""
    parts = urlsplit(hindsight_url)
    with suppress(OSError):
        family, *_, address = socket.getaddrinfo(parts.hostname, parts.port or 80, type=socket.SOCK_DGRAM)[0]
        if not ip_address(address[0]).is_loopback:
            with socket.socket(family, socket.SOCK_DGRAM) as route:
                route.connect(address)  # It sends nothing.
                return str(route.getsockname()[0])
    gateway = _gateway_of_its_container(proc)
    return gateway if gateway and can_listen(gateway, 0) else LOOPBACK


def _gateway_of_its_container(proc: Path) -> str | None:
    """The default route of Hindsight's process, if every such process has another network than this one."""
    routes = []
    for process in proc.glob("[0-9]*"):
        with suppress(OSError):
            if _HINDSIGHTS_COMMAND.search((process / "cmdline").read_bytes()):
                routes.append((process / "net/route").read_text())
    if not routes or (proc / "self/net/route").read_text() in routes:
        return None
    found = _DEFAULT_ROUTE.search(routes[0])
    return str(IPv4Address(socket.ntohl(int(found[1], 16)))) if found else None


def can_listen(host: str, port: int) -> bool:
    with (
        suppress(OSError),
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET),
    ):
        return True
    return False


def host_and_port(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def host_of(endpoint: str) -> str | None:
    """The address on which an endpoint listens. None for one that does not say, as systemd's does not."""
    match = re.fullmatch(r"tcp6?:\d+:interface=(.*)", endpoint)
    return match[1].replace("\\", "") if match else None


def url_of(endpoint: str, own_host: str, usual_port: int) -> str:
    """The URL of an endpoint, for somebody who reaches this machine as `own_host`."""
    host = host_of(endpoint)
    port = endpoint.split(":")[1] if host else usual_port
    return f"http://{host_and_port(own_host if host in (None, '0.0.0.0', '::') else str(host), port)}"


def lines_for_hindsight(endpoint: str, own_host: str) -> list[str]:
    """The line that points Hindsight at the model proxy, and the one that lets its calls wait there."""
    url = f"{url_of(endpoint, own_host, PROXY_PORT)}/hindsight/v1"
    return [f"HINDSIGHT_API_LLM_BASE_URL={url}", f"HINDSIGHT_API_LLM_TIMEOUT={ADVISED_TIMEOUT}"]
