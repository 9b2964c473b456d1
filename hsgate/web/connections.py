"""Incoming connections: a limit on their number, and on the size of a request's head."""

import json
from typing import Any

from twisted.internet.interfaces import IReactorTime
from twisted.internet.protocol import connectionDone
from twisted.python.failure import Failure
from twisted.web import http

_LARGEST_HEAD = 128 << 10
_STALLED_SECONDS = 10


def refusal(status: int, detail: str) -> bytes:
    """A whole response, for a request that is refused before it has been read."""
    body = json.dumps({"detail": detail}).encode()
    later = b"Retry-After: 60\r\n" if status == 503 else b""
    head = b"HTTP/1.1 %d %b\r\nContent-Type: application/json\r\n" % (status, http.RESPONSES.get(status, b"Refused"))
    return head + b"Content-Length: %d\r\nConnection: close\r\n%b\r\n%b" % (len(body), later, body)


class Connections:
    def __init__(self, limit: int, clock: IReactorTime) -> None:
        self.limit = limit
        self._clock = clock
        self._last_heard: dict[Channel, float] = {}  # The longest silent first.

    def admit(self, channel: "Channel") -> bool:
        """At the limit, the longest idle connection makes room, or else one that has stalled in mid-request."""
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
    MAX_LENGTH = totalHeadersSize = _LARGEST_HEAD
    site: Any
    transport: Any

    @property
    def idle(self) -> bool:
        return not self.requests

    @property
    def being_answered(self) -> bool:
        return bool(self._handlingRequest)

    def connectionMade(self) -> None:
        super().connectionMade()
        if not self.site.connections.admit(self):
            self._refuse(503, f"hsgate is answering on all of its {self.site.connections.limit} connections.")

    def dataReceived(self, data: bytes) -> None:
        self.site.connections.heard_from(self)
        super().dataReceived(data)

    def lineReceived(self, line: bytes) -> None:
        if self._receivedHeaderSize + len(line) > _LARGEST_HEAD:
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
        self.transport.write(refusal(status, detail))
        self.loseConnection()
