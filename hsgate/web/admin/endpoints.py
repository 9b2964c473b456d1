"""What the gate's own Klein routes share."""

from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any

from klein import Klein
from twisted.internet.defer import Deferred
from twisted.python.failure import Failure
from werkzeug.exceptions import HTTPException

from hsgate.hindsight.http import Reply
from hsgate.web.exchange import json_reply, reply_to_error, write_head


def json_app() -> Klein:
    app = Klein()

    @app.handle_errors(HTTPException)
    def unrouted(self: Any, request: Any, failure: Failure) -> bytes:
        error = failure.value
        assert isinstance(error, HTTPException)
        return _render(request, json_reply({"detail": error.name}, error.code or 404))

    return app


def endpoint(method: Callable[..., Awaitable[Reply]]) -> Callable[..., Deferred[bytes]]:
    """Make a Klein route that finishes even if its client leaves, as a command that has begun should."""

    async def answer(self: object, request: Any, **parts: str) -> bytes:
        try:
            return _render(request, await method(self, request, **parts))
        except Exception as error:
            return _render(request, reply_to_error(error))

    @wraps(method)
    def shielded(self: object, request: Any, **parts: str) -> Deferred[bytes]:
        result: Deferred[bytes] = Deferred()
        Deferred.fromCoroutine(answer(self, request, **parts)).addBoth(result.callback)
        return result

    return shielded


def _render(request: Any, reply: Reply) -> bytes:
    write_head(request, reply)
    request.setHeader(b"cache-control", b"no-store")
    request.setHeader(b"x-content-type-options", b"nosniff")
    return reply.body
