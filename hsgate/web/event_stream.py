"""Keeping an MCP client waiting as Hindsight would: with the head of a stream, and then a ping now and then."""

from collections.abc import Callable

from twisted.internet.interfaces import IDelayedCall, IReactorTime

from hsgate.hindsight import mcp
from hsgate.hindsight.http import Reply
from hsgate.web.exchange import write_head
from hsgate.web.server import GateRequest

_GRACE_SECONDS = 0.25
"""The time within which an answer is sent whole, and so can have a status and headers of its own."""
_ASK_AFTER_SECONDS = 1


class EventStream:
    """The stream of an MCP call that takes long. `McpCall` has it send pings, so that the client keeps waiting."""

    def __init__(self, request: GateRequest, clock: IReactorTime) -> None:
        self._request = request
        self._clock = clock
        self._began = clock.seconds()
        self._timer: IDelayedCall | None = None
        self._ended = False
        self.is_open = False

    def begin(self, ask_for_a_head: Callable[[], object]) -> None:
        """Start timing a call. If it waits long in the gate, `ask_for_a_head` finds whether Hindsight accepts it."""
        self._timer = self._clock.callLater(_ASK_AFTER_SECONDS, ask_for_a_head)

    def follow(self, head: Reply) -> None:
        """Open the stream soon, now that Hindsight has begun to answer. With JSON, only a long wait is streamed."""
        if head.ok and not (self.is_open or self._ended):
            self._cancel_timer()
            patience = _GRACE_SECONDS if mcp.is_stream(head) else mcp.PING_SECONDS
            wait = max(self._began + patience - self._clock.seconds(), 0.01)
            self._timer = self._clock.callLater(wait, self._open, head)

    def end(self) -> None:
        self._ended = True
        self._cancel_timer()

    def _cancel_timer(self) -> None:
        if self._timer and self._timer.active():
            self._timer.cancel()

    def _open(self, head: Reply) -> None:
        if self._request.gone:
            return
        self.is_open = True
        write_head(self._request, head)
        self._request.responseHeaders.removeHeader(b"content-length")
        self._request.setHeader(b"content-type", b"text/event-stream")
        self._request.write(b"")
        self._timer = self._clock.callLater(max(self._began + mcp.PING_SECONDS - self._clock.seconds(), 0), self._ping)

    def _ping(self) -> None:
        if not self._request.gone:
            self._request.write(mcp.PING)
            self._timer = self._clock.callLater(mcp.PING_SECONDS, self._ping)
