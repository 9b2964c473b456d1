"""The addresses under which Hindsight and clients reach the gate."""

import re
import socket
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

from hsgate.cli import hindsight_process
from hsgate.config.settings import PROXY_PORT
from hsgate.hindsight.jobs import ADVISED_TIMEOUT

LOOPBACK = "127.0.0.1"


def host_for(hindsight_url: str, proc: Path = hindsight_process.PROC) -> str:
    """This machine's address as Hindsight reaches it: from another machine, from a container, or on loopback."""
    parts = urlsplit(hindsight_url)
    with suppress(OSError):
        family, *_, address = socket.getaddrinfo(parts.hostname, parts.port or 80, type=socket.SOCK_DGRAM)[0]
        if not ip_address(address[0]).is_loopback:
            with socket.socket(family, socket.SOCK_DGRAM) as route:
                route.connect(address)  # It sends nothing.
                return str(route.getsockname()[0])
    gateway = hindsight_process.gateway_of_container(proc)
    return gateway if gateway and can_listen(gateway, 0) else LOOPBACK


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
