"""An agent for one server, which sends a request's target byte for byte and keeps its connections.

Every relayed request passes through here. Twisted's own client took a third of each one's time, so httptools parses
the answers instead. Its callbacks only record what they are given; the response hears of it after each read.
"""

from collections import deque
from contextlib import suppress
from typing import Any

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IProtocol, IReactorTime, IStreamClientEndpoint
from twisted.internet.protocol import Factory, Protocol, connectionDone
from twisted.python.failure import Failure
from twisted.web.client import ResponseDone, ResponseFailed, ResponseNeverReceived
from twisted.web.http import PotentialDataLoss
from twisted.web.http_headers import Headers
from twisted.web.iweb import UNKNOWN_LENGTH, IAgent, IBodyProducer
from zope.interface import implementer

IDLE_SECONDS = 2
"""How long a connection may be idle and used again. uvicorn closes one at 5 s, and a request sent just then is lost."""
MOST_IDLE = 128
_LARGEST_HEAD = 1 << 20
_DONE = Failure(ResponseDone())


@implementer(IAgent)
class VerbatimAgent:
    """An agent whose `request` takes a target, which the server has already checked, for a URL. It adds no `Host`."""

    def __init__(self, endpoint: IStreamClientEndpoint, clock: IReactorTime, *, persistent: bool) -> None:
        self._endpoint = endpoint
        self._clock = clock
        self._most_idle = MOST_IDLE if persistent else 0
        self._idle: deque[tuple[float, _Connection]] = deque()  # The longest idle first.
        self._factory = Factory.forProtocol(lambda: _Connection(self))
        self._factory.noisy = False

    def request(
        self, method: bytes, uri: bytes, headers: Headers | None = None, bodyProducer: IBodyProducer | None = None
    ) -> Deferred[Any]:
        head = _head(method, uri, headers or Headers(), bodyProducer)

        def on_a_new_connection() -> Deferred[Any]:
            connecting: Deferred[Any] = self._endpoint.connect(self._factory)
            return connecting.addCallback(_Connection.send, method, head, bodyProducer)

        def again(failure: Failure) -> Deferred[Any] | Failure:
            """Send again, since the server may have closed the connection just as it was used."""
            return on_a_new_connection() if failure.check(ResponseNeverReceived) else failure

        if not (connection := self._take_idle()):
            return on_a_new_connection()
        answer = connection.send(method, head, bodyProducer)
        return answer.addErrback(again) if method in (b"GET", b"HEAD") and not bodyProducer else answer

    def keep(self, connection: "_Connection") -> None:
        self._idle.append((self._clock.seconds(), connection))
        if len(self._idle) > self._most_idle:
            self._idle.popleft()[1].transport.loseConnection()

    def _take_idle(self) -> "_Connection | None":
        oldest_usable = self._clock.seconds() - IDLE_SECONDS
        while self._idle:
            since, connection = self._idle.pop()
            if connection.connected and since > oldest_usable:
                return connection
            connection.transport.loseConnection()
        return None


def _head(method: bytes, target: bytes, headers: Headers, body: IBodyProducer | None) -> bytes:
    lines = [b"%b %b HTTP/1.1" % (method, target)]
    lines += [b"%b: %b" % (name, value) for name, values in headers.getAllRawHeaders() for value in values]
    if body or method in (b"POST", b"PUT"):
        lines.append(b"Content-Length: %d" % (body.length if body else 0))
    return b"\r\n".join(lines) + b"\r\n\r\n"


class _Connection(Protocol):
    """One connection of a `VerbatimAgent`. It carries one request at a time."""

    transport: Any

    def __init__(self, agent: VerbatimAgent) -> None:
        self._agent = agent
        self._response: _Response | None = None
        self._sending: IBodyProducer | None = None

    def connectionMade(self) -> None:
        with suppress(AttributeError):  # Not over TLS.
            self.transport.setTcpKeepAlive(True)

    def send(self, method: bytes, head: bytes, body: IBodyProducer | None) -> Deferred[Any]:
        self._response = response = _Response(self, has_body=method != b"HEAD")
        self.transport.write(head)
        if body:
            self._sending = body
            self.transport.registerProducer(body, True)
            body.startProducing(self.transport).addCallbacks(self._sent, lambda _: self.abort())
        return response.began

    def _sent(self, _: object) -> None:
        self._sending = None
        self.transport.unregisterProducer()

    def dataReceived(self, data: bytes) -> None:
        if not (response := self._response):  # Nothing was asked.
            self.abort()
        elif not response.read(data):
            self.abort()
            response.tell()
        else:
            if response.is_complete:
                self._finish(reusable=response.keeps_alive and not self._sending)
            response.tell()

    def _finish(self, *, reusable: bool) -> None:
        self._response = None
        if reusable:
            self.transport.resumeProducing()
            self._agent.keep(self)
        else:
            self.close()

    def close(self) -> None:
        self.connected = 0
        if self._sending:  # Twisted would wait for the rest of the request.
            self.transport.abortConnection()
        else:
            self.transport.loseConnection()

    def abort(self) -> None:
        self.connected = 0
        self.transport.abortConnection()

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        was_given_up, self.connected = not self.connected, 0
        if response := self._response:
            self._response = None
            response.lose(reason, was_given_up=was_given_up)


class _Response:
    """What the gate uses of an IResponse. It is also the transport of its reader, who must begin at once."""

    def __init__(self, connection: _Connection, *, has_body: bool) -> None:
        self.code, self.phrase, self.headers = 0, b"", Headers()
        self.length: object = UNKNOWN_LENGTH
        self.began: Deferred[Any] = Deferred(lambda _: connection.abort())
        self.is_complete = self.keeps_alive = False
        self._connection = connection
        self._has_body = has_body
        self._parser: Any = HttpResponseParser(self)
        self._head_size = 0
        self._pieces: list[bytes] = []
        self._reader: IProtocol | None = None
        self._end: Failure | None = None

    def read(self, data: bytes) -> bool:
        """Parse more of the response. False if it is not the HTTP that was expected."""
        with suppress(HttpParserError, HttpParserUpgrade):
            self._parser.feed_data(data)
            self._head_size += 0 if self.code else len(data)
            return self._head_size <= _LARGEST_HEAD
        return False

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise ValueError("a second answer")

    def on_status(self, phrase: bytes) -> None:
        self.phrase += phrase

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.code:  # A trailer.
            return
        if self._has_body and name.lower() == b"content-length":
            self.length = int(value)
        else:
            self.headers.addRawHeader(name, value)

    def on_headers_complete(self) -> None:
        if (code := self._parser.get_status_code()) < 200:  # The answer is yet to come.
            self.phrase, self.headers = b"", Headers()
            return
        self.code, self.keeps_alive = code, self._parser.should_keep_alive()
        if not self._has_body:
            self.on_message_complete()

    def on_body(self, data: bytes) -> None:
        if self.is_complete:
            raise ValueError("a body after the end")
        self._pieces.append(data)

    def on_message_complete(self) -> None:
        if self.code:
            self.is_complete, self._end = True, _DONE

    def lose(self, reason: Failure, *, was_given_up: bool) -> None:
        if self.code:
            is_framed = self.length is not UNKNOWN_LENGTH or self.headers.hasHeader(b"transfer-encoding")
            cut_short = is_framed or was_given_up
            self._end = self._end or Failure(ResponseFailed([reason]) if cut_short else PotentialDataLoss())
            self.tell()
        elif not self.began.called:
            self.began.errback((ResponseFailed if self._head_size or was_given_up else ResponseNeverReceived)([reason]))

    def tell(self) -> None:
        if self.code and not self.began.called:
            self.began.callback(self)
        if self._reader and self._pieces:
            data, self._pieces = b"".join(self._pieces), []
            self._reader.dataReceived(data)
        if self._end:
            self._parser = None  # It refers back to this object.
            if reader := self._reader:
                self._reader = None
                reader.connectionLost(self._end)

    def deliverBody(self, reader: IProtocol) -> None:
        self._reader = reader
        reader.makeConnection(self)  # type: ignore[arg-type]
        self.tell()

    def pauseProducing(self) -> None:
        if not self._end:  # Otherwise the connection may be another request's by now.
            self._connection.transport.pauseProducing()

    def resumeProducing(self) -> None:
        if not self._end:
            self._connection.transport.resumeProducing()

    def stopProducing(self) -> None:
        if not self._end:
            self._connection.close()
