"""Finding the running gate, and calling it."""

import json
import re
import socket
from collections.abc import Callable
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlencode, urlsplit

import click

from hsgate.queue.folder import Folder
from hsgate.queue.model import Json

_TIMEOUT_SECONDS = 120


class NotRunning(click.ClickException):
    exit_code = 3


class _UnixConnection(HTTPConnection):
    def __init__(self, path: str) -> None:
        super().__init__("localhost", timeout=_TIMEOUT_SECONDS)
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(self._path)


class Api:
    """A client of the running gate, which leaves its token and its address in the data folder.

    The config says only where a gate would listen, and may be half edited, so it is the last resort.
    """

    def __init__(self, folder: Folder, configured_endpoint: Callable[[], str]) -> None:
        try:
            self.token = folder.token.read_text().strip()
            address = folder.address.read_text().strip() if folder.address.exists() else ""
        except FileNotFoundError:
            raise NotRunning(
                f"No gate has run in {folder.path}. Start yours, or name its data folder in HINDSIGHT_GATE_DATA."
            ) from None
        address = address or re.sub(r"tcp:(\d+):interface=(.*)", r"http://\2:\1", configured_endpoint())
        self.address = address.replace("//0.0.0.0:", "//127.0.0.1:").replace("[::]", "[::1]")

    def get(self, name: str, **arguments: Any) -> Json:
        return self._call("GET", f"/admin/{name}?{urlencode(_given(arguments))}", None)

    def post(self, name: str, **arguments: Any) -> Json:
        return self._call("POST", f"/admin/{name}", json.dumps(_given(arguments)))

    def _call(self, method: str, path: str, body: str | None) -> Json:
        url = urlsplit(self.address)
        over_tcp = HTTPSConnection if url.scheme == "https" else HTTPConnection
        connection = (
            _UnixConnection(url.path) if url.scheme == "unix" else over_tcp(url.netloc, timeout=_TIMEOUT_SECONDS)
        )
        was_sent = False
        try:
            connection.connect()
            was_sent = method == "POST" and path != "/admin/find" and '"dry_run": true' not in (body or "")
            connection.request(method, path, body, {"Authorization": f"Bearer {self.token}"})
            response = connection.getresponse()
            answer: Json = json.load(response)
        except (OSError, HTTPException, ValueError) as error:
            then = "It may have been applied all the same." if was_sent else "Is it running?"
            raise NotRunning(f"The gate does not answer at {self.address} ({error}). {then}") from None
        finally:
            connection.close()
        if response.status != 200:
            raise click.ClickException(str(answer.get("detail")))
        return answer


def _given(arguments: Json) -> Json:
    return {name: value for name, value in arguments.items() if value is not None}
