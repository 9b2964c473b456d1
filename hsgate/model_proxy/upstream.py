"""Sending one background call to the model server, in a way that can be aborted."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from twisted.web.http_headers import Headers
from twisted.web.iweb import IResponse

from hsgate.hindsight.http import Reply, Unavailable, collect, read_whole, response_to
from hsgate.model_proxy import streams
from hsgate.web.exchange import NOT_FORWARDED, end_to_end
from hsgate.web.relay import Relay, SmallBody
from hsgate.web.server import GateRequest

LARGEST_ANSWER = 64 << 20
"""The most bytes of an answer as it comes, which for a stream is a few hundred bytes a token."""
_STREAM_TYPES = (b"text/event-stream", b"application/x-ndjson")


@dataclass
class ModelServer:
    relay: Relay
    _is_llama_cpp: bool | None = None

    async def answer(self, request: GateRequest, on_progress: Callable[[], None]) -> Reply:
        """Make a call. Cancelling this closes the connection. `on_progress` is called as more prompt is kept."""
        headers, body = Headers(dict(end_to_end(request.requestHeaders, NOT_FORWARDED))), request.body()
        headers.removeHeader(b"accept-encoding")
        if self._is_llama_cpp is None:  # Other servers may refuse a field that they do not know.
            await read_whole(await self._send(b"GET", b"/v1/models", headers, None), LARGEST_ANSWER)

        if streamed := streams.as_stream(request.uri, body, with_progress=bool(self._is_llama_cpp)):
            form, streamed_body = streamed
            response = await self._send(b"POST", request.uri, headers, streamed_body)
            media_type = response.headers.getRawHeaders(b"content-type", [b""])[0].lower()
            if response.code == 200 and media_type.startswith(_STREAM_TYPES):
                return await _assemble(response, streams.Assembly(form), on_progress)
            reply = await read_whole(response, LARGEST_ANSWER)
            if reply.ok or b"stream" not in reply.body:  # Otherwise it may be the stream that it has refused.
                return reply
        return await read_whole(await self._send(b"POST", request.uri, headers, body), LARGEST_ANSWER)

    async def _send(self, method: bytes, uri: bytes, headers: Headers, body: bytes | None) -> IResponse:
        response = await response_to(self.relay.request(method, uri, headers.copy(), SmallBody(body) if body else None))
        self._is_llama_cpp = response.headers.getRawHeaders(b"server", [b""])[0] == b"llama.cpp"
        return response


async def _assemble(response: IResponse, assembly: streams.Assembly, on_progress: Callable[[], None]) -> Reply:
    def feed(data: bytes) -> None:
        assembly.feed(data)
        if assembly.is_reading_prompt:
            on_progress()

    await collect(response, feed, LARGEST_ANSWER)
    if (result := assembly.result()) is None:
        raise Unavailable("its answer was cut short")
    status, value = result
    response.headers.setRawHeaders(b"content-type", [b"application/json"])
    return Reply(status, json.dumps(value).encode(), response.headers)
