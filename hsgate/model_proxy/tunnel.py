"""Relaying a connection byte for byte, for WebSockets, and for uploads that are too large to hold."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from twisted.internet.interfaces import IStreamClientEndpoint
from twisted.internet.protocol import Factory, Protocol, connectionDone
from twisted.python.failure import Failure

from hsgate import twisted_private
from hsgate.web.server import Channel, GateRequest, origin_form


@dataclass(frozen=True, slots=True)
class Tunnel:
    endpoint: IStreamClientEndpoint
    head: bytes
    """The request's line and headers, as the server is to get them."""
    silence: float
    on_data: Callable[[bytes], None]


class TunnelChannel(Channel):
    """A channel whose site may ask for a tunnel once it has seen a request's head. The connection ends with that."""

    _tunnel: Tunnel | None = None
    _upstream: Any = None
    _unsent = b""

    def __init__(self, tunnel_for: Callable[[GateRequest, int | None], Tunnel | None]) -> None:
        super().__init__()
        self._tunnel_for = tunnel_for

    @property
    def being_answered(self) -> bool:
        return self._tunnel is not None or super().being_answered

    def allHeadersReceived(self) -> None:
        request: Any = self.requests[-1]
        request.method, target = twisted_private.method_and_uri(self)
        request.uri = origin_form(target)
        self._tunnel = self._tunnel_for(request, self.length)
        if self._tunnel is None:
            super().allHeadersReceived()
            return
        request.gotLength(0)
        self.length = None  # So that Twisted passes on whatever follows as it comes.
        self.setTimeout(self._tunnel.silence)
        self.transport.unregisterProducer()
        self.transport.pauseProducing()
        factory = Factory.forProtocol(lambda: _Upstream(self))
        factory.noisy = False
        self._tunnel.endpoint.connect(factory).addCallbacks(self._connected, self._failed)

    def rawDataReceived(self, data: bytes) -> None:
        if self._tunnel is None:
            super().rawDataReceived(data)
        elif self._upstream is None:
            self._unsent += data
        else:
            self.pass_on(data, self._upstream)

    def pass_on(self, data: bytes, transport: Any) -> None:
        self.resetTimeout()
        if self._tunnel:
            self._tunnel.on_data(data)
        transport.write(data)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self.connected = 0
        if self._upstream is not None:
            self._upstream.abortConnection()
        super().connectionLost(reason)

    def _connected(self, upstream: Any) -> None:
        if not (self.connected and self._tunnel):
            upstream.transport.abortConnection()
            return
        self._upstream = upstream.transport
        self._upstream.registerProducer(self.transport, True)
        self.transport.registerProducer(self._upstream, True)
        self.transport.resumeProducing()
        self._upstream.write(self._tunnel.head + self._unsent)

    def _failed(self, failure: Failure) -> None:
        self._refuse(502, f"hsgate could not reach the model server: {type(failure.value).__name__}")


class _Upstream(Protocol):
    transport: Any

    def __init__(self, channel: TunnelChannel) -> None:
        self._channel = channel

    def dataReceived(self, data: bytes) -> None:
        self._channel.pass_on(data, self._channel.transport)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        if self._channel.connected:
            self._channel.loseConnection()
