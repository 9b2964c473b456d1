"""The HTTP server: limits on connections, heads and bodies, and a count of the requests in progress."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from io import BytesIO
from tempfile import SpooledTemporaryFile
from typing import Any

from twisted.internet.defer import CancelledError
from twisted.internet.interfaces import IReactorTime
from twisted.internet.protocol import connectionDone
from twisted.internet.task import deferLater
from twisted.python.failure import Failure
from twisted.web import http, server
from twisted.web.resource import Resource

from hsgate import twisted_private
from hsgate.telemetry import logs

_LARGEST_HEAD = 128 << 10
_STALLED_SECONDS = 10
_SCHEME_AND_HOST = re.compile(rb"^https?://[^/?#]*/?", re.IGNORECASE)

_KEPT_IN_MEMORY = 1 << 20
_IDLE_SECONDS = 300
_LINGER_SECONDS = 5
_TIME_TO_SEND = 0.25


def origin_form(target: bytes) -> bytes:
    """The path and query of a target, which a request may give as a whole URL (RFC 9112, section 3.2.2)."""
    return _SCHEME_AND_HOST.sub(b"/", target)


def early_error(status: int, detail: str) -> bytes:
    """A whole response, for a request that is refused before it has been read."""
    body = json.dumps({"detail": detail}).encode()
    later = b"Retry-After: 60\r\n" if status == 503 else b""
    head = b"HTTP/1.1 %d %b\r\nContent-Type: application/json\r\n" % (status, http.RESPONSES.get(status, b"Refused"))
    return head + b"Content-Length: %d\r\nConnection: close\r\n%b\r\n%b" % (len(body), later, body)


class OpenConnections:
    def __init__(self, limit: int, clock: IReactorTime) -> None:
        self.limit = limit
        self._clock = clock
        self._last_heard: dict[Channel, float] = {}  # The longest silent first.

    def admit(self, channel: "Channel") -> bool:
        """Whether a connection has room. At the limit, the longest idle one is closed, or else a stalled one."""
        if len(self._last_heard) >= self.limit:
            stalled = self._clock.seconds() - _STALLED_SECONDS
            shed = next((other for other in self._last_heard if other.idle), None) or next(
                (other for other, at in self._last_heard.items() if at < stalled and not other.being_answered), None
            )
            if shed is None:
                return False
            self.remove(shed)
            shed.transport.abortConnection()
        self._last_heard[channel] = self._clock.seconds()
        return True

    def heard_from(self, channel: "Channel") -> None:
        if self._last_heard.pop(channel, None) is not None:
            self._last_heard[channel] = self._clock.seconds()

    def remove(self, channel: "Channel") -> None:
        self._last_heard.pop(channel, None)

    def close_all(self) -> None:
        for channel in [each for each in self._last_heard if not each.transport.disconnecting]:
            channel.loseConnection()


class Channel(http.HTTPChannel):
    """One client's connection. It enforces the limits on connections and on the size of a request's head."""

    MAX_LENGTH = totalHeadersSize = _LARGEST_HEAD
    site: Any
    transport: Any

    @property
    def idle(self) -> bool:
        return not self.requests

    @property
    def being_answered(self) -> bool:
        return twisted_private.is_answering(self)

    def connectionMade(self) -> None:
        super().connectionMade()
        with suppress(AttributeError, OSError):  # Not on a unix socket.
            self.transport.setTcpKeepAlive(True)
            self.transport.setTcpNoDelay(True)  # Or a stream's first event waits 40 ms behind its headers.
        if not self.site.connections.admit(self):
            self._refuse(503, f"hsgate is answering on all of its {self.site.connections.limit} connections.")

    def dataReceived(self, data: bytes) -> None:
        self.site.connections.heard_from(self)
        super().dataReceived(data)

    def lineReceived(self, line: bytes) -> None:
        if twisted_private.head_bytes_received(self) + len(line) > _LARGEST_HEAD:
            self.lineLengthExceeded(line)
        else:
            super().lineReceived(line)

    def lineLengthExceeded(self, line: bytes) -> None:
        self._refuse(431, f"A request's line and headers may take {_LARGEST_HEAD} bytes.")

    def requestDone(self, request: Any) -> None:
        self.site.connections.heard_from(self)
        super().requestDone(request)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self.site.connections.remove(self)
        super().connectionLost(reason)

    def _refuse(self, status: int, detail: str) -> None:
        self.transport.write(early_error(status, detail))
        self.loseConnection()


class GateRequest(server.Request):
    """One request. It refuses a body that is too large while the body is still arriving."""

    defaultContentType = None
    site: "GateSite"
    channel: Any
    content: Any
    transport: Any
    endless = False
    """Whether the answer may never end by itself, so that a stop does not wait for it."""
    upstream_status: int | None = None
    """The status from the server behind the gate, once it has answered the request itself."""
    size = 0
    _limit = 0
    _refused = False

    def gotLength(self, length: int | None) -> None:
        self.site = self.channel.site
        method, target = twisted_private.method_and_uri(self.channel)
        if length != 0:
            self._limit = self.site.largest_body(method, origin_form(target))
        self.site.in_progress.add(self)
        small = length is not None and length <= _KEPT_IN_MEMORY
        in_memory = small or not self.site.uses_disk
        self.content = BytesIO() if in_memory else SpooledTemporaryFile(_KEPT_IN_MEMORY)  # noqa: SIM115
        if length is not None and length > self._limit:
            self._refuse_size()

    def handleContentChunk(self, data: bytes) -> None:
        if self._refused:
            return
        self.size += len(data)
        if self.size > self._limit:
            self._refuse_size()
            return
        try:
            self.content.write(data)
            self.content.flush()
        except OSError:
            self._refuse(503, "hsgate has no disk space to hold this request's body.")

    def requestReceived(self, command: bytes, path: bytes, version: bytes) -> None:
        if self._refused:
            self.channel.loseConnection()
        else:
            super().requestReceived(command, origin_form(path), version)

    def process(self) -> None:
        """Hand the request to the site. Twisted's own would walk a tree of resources, and add headers of its own."""
        try:
            self.site.handle(self)
        except Exception as error:
            logs.crash("request_error", error)
            self.transport.abortConnection()

    def finish(self) -> None:
        if self.site.closing:
            self.channel.persistent = False
        super().finish()
        self.site.ended(self)

    def connectionLost(self, reason: Failure) -> None:
        super().connectionLost(reason)
        if self.content is not None:
            self.site.ended(self)

    @property
    def gone(self) -> bool:
        return twisted_private.is_disconnected(self)

    def body(self) -> bytes:
        if self.gone:  # Twisted has closed the content.
            raise CancelledError
        self.content.seek(0)
        return bytes(self.content.read())

    def replace_body(self, body: bytes) -> None:
        self.content.close()
        self.content = BytesIO(body)

    def _refuse_size(self) -> None:
        self._refuse(413, f"The body is larger than hsgate's limit of {self._limit} bytes.")

    def _refuse(self, status: int, detail: str) -> None:
        """Answer at once, then read on for a moment: closing on a client in mid-send would hide the answer."""
        self._refused = True
        self.requestHeaders.removeHeader(b"expect")
        self.transport.write(early_error(status, detail))
        linger = self.site.clock.callLater(_LINGER_SECONDS, self.transport.abortConnection)
        self.notifyFinish().addBoth(lambda _: linger.cancel() if linger.active() else None)
        self.site.ended(self)


class GateSite(server.Site):
    """A listener that passes each request to one function: the `Router`'s, or a `Listener`'s in the model proxy."""

    noisy = False
    protocol: Any = Channel

    def __init__(
        self,
        handle: Callable[[GateRequest], None],
        *,
        largest_body: Callable[[bytes, bytes], int],
        uses_disk: bool = True,
        most_connections: int,
        clock: IReactorTime,
    ) -> None:
        # Left to parse forms itself, Twisted takes many times an upload's size in memory.
        super().__init__(Resource(), GateRequest, timeout=_IDLE_SECONDS, reactor=clock, parsePOSTFormSubmission=False)
        self.handle = handle
        self.largest_body = largest_body
        self.uses_disk = uses_disk
        self.connections = OpenConnections(most_connections, clock)
        self.clock = clock
        self.in_progress: set[GateRequest] = set()
        self.closing = False

    def ended(self, request: GateRequest) -> None:
        self.in_progress.discard(request)

    async def finish_requests(self) -> None:
        """Wait for the requests in progress, and close every connection. A new one first gets time to send one."""
        self.closing = True
        while True:
            await deferLater(self.clock, _TIME_TO_SEND)
            for request in [request for request in self.in_progress if request.endless]:
                request.transport.abortConnection()
            if not self.in_progress:
                self.connections.close_all()
                return

    def acceptableProtocols(self) -> list[bytes]:
        return [b"http/1.1"]

    def startFactory(self) -> None:
        """Start no timer for an access log's date, since there is no such log."""

    def log(self, request: Any) -> None:
        pass
