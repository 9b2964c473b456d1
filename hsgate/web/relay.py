"""The passthrough: bytes out and bytes back, unread, as fast as the slower side takes them."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from io import SEEK_END, BytesIO
from typing import Any
from urllib.parse import urlsplit

from twisted.internet.defer import Deferred, succeed
from twisted.internet.interfaces import IConsumer, IReactorTime
from twisted.internet.protocol import Protocol, connectionDone
from twisted.python.failure import Failure
from twisted.web.client import FileBodyProducer, ResponseDone
from twisted.web.http import NO_BODY_CODES, PotentialDataLoss
from twisted.web.http_headers import Headers
from twisted.web.iweb import UNKNOWN_LENGTH, IAgent, IBodyProducer, IResponse
from zope.interface import implementer

from hsgate.core import Component
from hsgate.hindsight.http import VIA, Reply, Unavailable, reply_to, within
from hsgate.web.exchange import NOT_FORWARDED, end_to_end, send
from hsgate.web.server import GateRequest

OnFailure = Callable[[Unavailable], Reply]
"""What the client is told when the upstream server does not answer."""


class Silence(Enum):
    """Where an answer may be silent for longer than `proxy_timeout_seconds`."""

    NOWHERE = auto()
    IN_EVENT_STREAMS = auto()
    ANYWHERE = auto()


@dataclass(kw_only=True, eq=False)
class Relay(Component):
    """Streams a request to one server, and streams the response back.

    `Router` has a relay for Hindsight, and each `Listener` has one for its model server.
    """

    agent: IAgent
    """An agent that sends the target as given. treq would inflate bodies, follow redirects and re-encode queries."""
    base_url: str
    on_failure: OnFailure

    def __post_init__(self) -> None:
        super().__post_init__()
        self._base_url = self.base_url.encode()
        self._host, self._prefix = urlsplit(self._base_url)[1:3]

    def without_base_path(self, uri: bytes) -> bytes:
        """A target without the base URL's path, in which a client's URL may end too."""
        return uri.removeprefix(self._prefix) if uri.startswith(self._prefix + b"/") else uri

    def forward(
        self,
        request: GateRequest,
        silence: Silence = Silence.IN_EVENT_STREAMS,
        on_data: Callable[[bytes], None] | None = None,
    ) -> None:
        headers = Headers()
        for name, values in end_to_end(request.requestHeaders, NOT_FORWARDED):
            headers.setRawHeaders(name, values)
        pending = self.request(request.method, request.uri, headers, _body_of(request))
        timeout = self.settings().proxy_timeout_seconds
        _RelayedReply(request, pending, self._base_url, self.on_failure, timeout, silence, self.clock, on_data)

    def head_of_tunnel(self, request: GateRequest, uri: bytes, *, upgrade: bool) -> bytes:
        """The line and headers of a request whose body and answer will be passed on as raw bytes."""
        own = {b"host": self._host, b"connection": b"Upgrade" if upgrade else b"close"}
        given = request.requestHeaders.getAllRawHeaders()
        kept = [(name, value) for name, values in given if name.lower() not in own for value in values]
        lines = [b"%b: %b" % pair for pair in (*own.items(), *kept, (b"via", VIA.encode()))]
        return b"\r\n".join([b"%b %b HTTP/1.1" % (request.method, self._prefix + uri), *lines, b"", b""])

    async def fetch(
        self, method: bytes, uri: bytes, headers: Headers, body: bytes | None, on_head: Callable[[Reply], None]
    ) -> Reply:
        """Make a client's request, and return the whole answer for the gate to read."""
        asking = self.request(method, uri, headers, SmallBody(body) if body else None)
        return await within(self.settings().proxy_timeout_seconds, self.clock, reply_to(asking, on_head=on_head))

    def request(self, method: bytes, uri: bytes, headers: Headers, body: IBodyProducer | None) -> Deferred[IResponse]:
        headers.setRawHeaders(b"host", [self._host])
        headers.addRawHeader(b"via", VIA)
        return self.agent.request(method, self._prefix + uri, headers, body)


def _body_of(request: GateRequest) -> IBodyProducer | None:
    content = request.content
    if not content.seek(0, SEEK_END):
        return None
    content.seek(0)
    return SmallBody(content.getvalue()) if isinstance(content, BytesIO) else FileBodyProducer(content)


@implementer(IBodyProducer)
class SmallBody:
    """A body that goes out with the headers, where FileBodyProducer would wait for a turn of the reactor."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.length = len(data)

    def startProducing(self, consumer: IConsumer) -> Deferred[None]:
        consumer.write(self._data)
        return succeed(None)

    def pauseProducing(self) -> None:
        pass

    resumeProducing = stopProducing = pauseProducing


class _RelayedReply(Protocol):
    """One request's reply. The timeout is on silence: before the headers, then between two pieces of the body."""

    transport: Any

    def __init__(
        self,
        request: GateRequest,
        pending: Deferred[IResponse],
        base_url: bytes,
        on_failure: OnFailure,
        timeout: float,
        silence: Silence,
        clock: IReactorTime,
        on_data: Callable[[bytes], None] | None,
    ) -> None:
        self._on_data = on_data
        self._request = request
        self._pending = pending
        self._on_failure = on_failure
        self._base_url = base_url
        self._timeout = timeout
        self._over = False
        self._timed_out = False
        self._silence = silence
        self._timer = clock.callLater(timeout, self._time_out)
        if silence is Silence.ANYWHERE:
            request.endless = True
            self._timer.cancel()
        request.notifyFinish().addErrback(lambda _: self._abort())
        pending.addCallbacks(self._answered, self._failed)

    def _answered(self, response: IResponse) -> None:
        request = self._request
        request.setResponseCode(response.code, response.phrase)
        request.upstream_status = response.code
        for name, values in end_to_end(response.headers):
            request.responseHeaders.setRawHeaders(name, values)
        if response.length is not UNKNOWN_LENGTH and request.method != b"HEAD" and response.code not in NO_BODY_CODES:
            request.setHeader(b"content-length", b"%d" % response.length)
        location = response.headers.getRawHeaders(b"location", (b"",))[0]
        if location.startswith(self._base_url + b"/"):  # Followed as it stands, it would lead around the gate.
            request.setHeader(b"location", b"/" + location.removeprefix(self._base_url).lstrip(b"/"))
        media_type = response.headers.getRawHeaders(b"content-type", (b"",))[0].lower()
        if self._silence is Silence.IN_EVENT_STREAMS and media_type.startswith(b"text/event-stream"):
            request.endless = request.method == b"GET"
            self._timer.cancel()
        request.write(b"")  # The headers must not wait for a stream's first event.
        response.deliverBody(self)

    def _failed(self, failure: Failure) -> None:
        self._end()
        cause = f"no answer in {self._timeout:g} s" if self._timed_out else type(failure.value).__name__
        send(self._request, self._on_failure(Unavailable(cause, timed_out=self._timed_out)))

    def connectionMade(self) -> None:
        self._request.registerProducer(self.transport, True)

    def dataReceived(self, data: bytes) -> None:
        if self._timer.active():
            self._timer.reset(self._timeout)
        self._request.write(data)
        if self._on_data:
            self._on_data(data)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._end()
        if self._request.gone:
            return
        self._request.unregisterProducer()
        if isinstance(reason.value, ResponseDone | PotentialDataLoss) and not self._timed_out:
            self._request.finish()
        else:  # Closing without the last chunk, or short of the length, shows the client that the reply was cut.
            self._request.transport.abortConnection()

    def _time_out(self) -> None:
        self._timed_out = True
        self._abort()

    def _abort(self) -> None:
        if self._over:
            return
        if self.transport is None:
            self._pending.cancel()
        else:
            self.transport.stopProducing()

    def _end(self) -> None:
        self._over = True
        if self._timer.active():
            self._timer.cancel()
