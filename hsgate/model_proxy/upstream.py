"""Sending one background call to the model server, in a way that can be aborted."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from twisted.internet.defer import Deferred
from twisted.internet.protocol import Protocol, connectionDone
from twisted.python.failure import Failure
from twisted.web.client import ResponseDone
from twisted.web.http import PotentialDataLoss
from twisted.web.http_headers import Headers
from twisted.web.iweb import IResponse

from hsgate.hindsight.http import Reply, Unavailable
from hsgate.model_proxy import streams
from hsgate.web.exchange import NOT_FORWARDED, end_to_end
from hsgate.web.relay import Relay, SmallBody
from hsgate.web.server import GateRequest

LARGEST_ANSWER = 64 << 20
"""As it comes, which for a stream is a few hundred bytes a token."""
_STREAM_TYPES = (b"text/event-stream", b"application/x-ndjson")


@dataclass
class ModelServer:
    relay: Relay
    _is_llama_cpp: bool | None = None

    async def answer(self, request: GateRequest, on_progress: Callable[[], None]) -> Reply:
        """Cancelling it closes the connection. `on_progress` is called whenever the server has kept more prompt."""
        headers, body = Headers(dict(end_to_end(request.requestHeaders, NOT_FORWARDED))), request.body()
        headers.removeHeader(b"accept-encoding")
        if self._is_llama_cpp is None:  # Other servers may refuse a field that they do not know.
            await _read(await self._send(b"GET", b"/v1/models", headers, None))

        if streamed := streams.as_stream(request.uri, body, with_progress=bool(self._is_llama_cpp)):
            form, streamed_body = streamed
            response = await self._send(b"POST", request.uri, headers, streamed_body)
            media_type = response.headers.getRawHeaders(b"content-type", [b""])[0].lower()
            if response.code == 200 and media_type.startswith(_STREAM_TYPES):
                return await _assemble(response, streams.Assembly(form), on_progress)
            reply = await _read(response)
            if reply.ok or b"stream" not in reply.body:  # Otherwise it may be the stream that it has refused.
                return reply
        return await _read(await self._send(b"POST", request.uri, headers, body))

    async def _send(self, method: bytes, uri: bytes, headers: Headers, body: bytes | None) -> IResponse:
        sending = self.relay.request(method, uri, headers.copy(), SmallBody(body) if body else None)
        # Twisted reports a cancelled request as a network error. A caller that cancels must get CancelledError.
        sent: Deferred[IResponse] = Deferred()
        sending.addErrback(lambda why: Failure(Unavailable(type(why.value).__name__))).addBoth(sent.callback)
        try:
            response = await sent
        finally:
            sending.cancel()
        self._is_llama_cpp = response.headers.getRawHeaders(b"server", [b""])[0] == b"llama.cpp"
        return response


async def _read(response: IResponse) -> Reply:
    parts: list[bytes] = []
    await _collect(response, parts.append)
    return Reply(response.code, b"".join(parts), response.headers)


async def _assemble(response: IResponse, assembly: streams.Assembly, on_progress: Callable[[], None]) -> Reply:
    def feed(data: bytes) -> None:
        assembly.feed(data)
        if assembly.is_reading_prompt:
            on_progress()

    await _collect(response, feed)
    if (result := assembly.result()) is None:
        raise Unavailable("its answer was cut short")
    status, value = result
    response.headers.setRawHeaders(b"content-type", [b"application/json"])
    return Reply(status, json.dumps(value).encode(), response.headers)


def _collect(response: IResponse, take: Callable[[bytes], None]) -> Deferred[None]:
    """treq's own cannot be cancelled."""
    reader = _Reader(take)
    response.deliverBody(reader)
    return reader.done


class _Reader(Protocol):
    transport: Any

    def __init__(self, take: Callable[[bytes], None]) -> None:
        self._take = take
        self._size = 0
        self.done: Deferred[None] = Deferred(self._cancel)
        self._is_over = False

    def dataReceived(self, data: bytes) -> None:
        self._size += len(data)
        if self._size > LARGEST_ANSWER:
            self._end(Unavailable(f"its answer is over {LARGEST_ANSWER >> 20} MiB"))
            self.transport.stopProducing()
        elif not self._is_over:
            self._take(data)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._end(None if reason.check(ResponseDone, PotentialDataLoss) else Unavailable("its answer was cut short"))

    def _cancel(self, _: object) -> None:
        self._is_over = True
        self.transport.stopProducing()

    def _end(self, error: Unavailable | None) -> None:
        if not self._is_over:
            self._is_over = True
            self.done.callback(None) if error is None else self.done.errback(error)
