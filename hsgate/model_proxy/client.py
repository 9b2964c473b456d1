"""The gate's own requests to the model server. Each can be aborted, and can neither loop nor stall."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from twisted.internet.defer import CancelledError, Deferred
from twisted.web.http_headers import Headers
from twisted.web.iweb import IResponse

from hsgate.core import Component
from hsgate.hindsight.http import Reply, Unavailable, collect, response_to
from hsgate.model_proxy.streams import Assembly
from hsgate.queue.model import Json
from hsgate.queue.parse import LARGE_BODY, object_within_limits
from hsgate.web.exchange import json_reply
from hsgate.web.relay import Relay, SmallBody

LARGEST_ANSWER = 64 << 20
"""The most bytes of an answer as it comes, which for a stream is a few hundred bytes a token."""

OnEvent = Callable[[Assembly], None]


@dataclass(frozen=True, slots=True)
class ModelRequest:
    method: bytes
    uri: bytes
    headers: Headers = field(repr=False)
    body: bytes = field(default=b"", repr=False)

    def with_json(self, value: Json, uri: bytes | None = None) -> "ModelRequest":
        return replace(self, uri=uri or self.uri, body=json.dumps(value, separators=(",", ":")).encode())


def error_reply(message: str, status: int, **headers: str) -> Reply:
    return json_reply({"error": {"message": message, "type": "hsgate", "code": status}}, status, **headers)


def reply_to_failure(failure: Unavailable) -> Reply:
    return error_reply(f"hsgate could not reach the model server: {failure.cause}", 504 if failure.timed_out else 502)


@dataclass(kw_only=True, eq=False)
class ModelClient(Component):
    """Sends the gate's own requests to one model server. `ModelServer` and `LlamaCpp` call it."""

    relay: Relay

    async def fields_of(self, body: bytes) -> Json:
        """The JSON object in a request's body. It is empty if there is none, or if it is past a retain's limits."""
        read = partial(object_within_limits, body, self.settings().limits.json_depth)
        return read() if len(body) <= LARGE_BODY else await self.offload(read)

    async def ask(
        self,
        request: ModelRequest,
        silence: float | None = None,
        assembly: Assembly | None = None,
        on_event: OnEvent = lambda _: None,
    ) -> Reply:
        """Send a request, and read its answer until that ends or is silent for too long. A stream is assembled."""
        pieces: list[bytes] = []
        silence = silence or self.settings().proxy_timeout_seconds

        def take(data: bytes) -> None:
            timer.reset(silence)
            if not assembly or not assembly.has_begun:
                pieces.append(data)
                return
            assembly.feed(data)
            on_event(assembly)
            if assembly.has_looped:
                reading.cancel()

        async def read() -> Reply:
            response = await self._send(request)
            media_type = response.headers.getRawHeaders(b"content-type", [b""])[0].lower()
            if not (assembly and response.code == 200 and media_type.startswith(b"text/event-stream")):
                await collect(response, take, LARGEST_ANSWER)
                return Reply(response.code, b"".join(pieces), response.headers)
            assembly.has_begun = True
            with suppress(Unavailable):  # The assembly shows whether it is whole, or has ended in an error.
                await collect(response, take, LARGEST_ANSWER)
            if (result := assembly.result()) is None:
                raise Unavailable("its answer was cut short")
            response.headers.setRawHeaders(b"content-type", [b"application/json"])
            return Reply(result[0], json.dumps(result[1]).encode(), response.headers)

        reading: Deferred[Reply] = Deferred()
        timer = self.clock.callLater(silence, reading.cancel)
        reading.addCallback(lambda _: Deferred.fromCoroutine(read())).callback(Reply(0, b""))
        try:
            return await reading
        except CancelledError:
            if assembly and assembly.has_looped:
                headers = Headers({b"content-type": [b"application/json"]})
                return Reply(200, json.dumps(assembly.cut_at_its_limit()).encode(), headers)
            if not timer.active():
                raise Unavailable(f"it has been silent for {silence:g} s", timed_out=True) from None
            raise
        finally:
            if timer.active():
                timer.cancel()

    async def _send(self, request: ModelRequest) -> IResponse:
        body = SmallBody(request.body) if request.body else None
        return await response_to(self.relay.request(request.method, request.uri, request.headers.copy(), body))
