"""The Klein app behind `/healthz`, `/readyz`, `/metrics` and `/admin/`."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from klein import Klein
from twisted.internet.defer import Deferred
from twisted.python.failure import Failure
from twisted.web.resource import IResource
from werkzeug.exceptions import HTTPException

from hsgate.hindsight.http import Reply
from hsgate.web.exchange import json_reply
from hsgate.web.router import reply_to_error
from hsgate.web.site import GateRequest

Endpoint = Callable[[GateRequest], Awaitable[Reply]]


def resource(endpoints: Mapping[str, Endpoint]) -> IResource:
    """`endpoints` are keyed by method and path, as in `GET /healthz`."""
    app = Klein()
    for key, endpoint in endpoints.items():
        method, path = key.split()
        app.route(path, methods=[method], endpoint=key)(_view(endpoint))

    @app.handle_errors(HTTPException)
    def unrouted(request: Any, failure: Failure) -> bytes:
        error = failure.value
        assert isinstance(error, HTTPException)
        return _render(request, json_reply({"detail": error.name}, error.code or 404))

    return app.resource()


def _view(endpoint: Endpoint) -> Callable[[Any], Deferred[bytes]]:
    async def answer(request: GateRequest) -> bytes:
        try:
            return _render(request, await endpoint(request))
        except Exception as error:
            return _render(request, reply_to_error(error))

    def view(request: Any) -> Deferred[bytes]:
        # Klein cancels what it is given when the client leaves. A command, once begun, should finish.
        result: Deferred[bytes] = Deferred()
        Deferred.fromCoroutine(answer(request)).addBoth(result.callback)
        return result

    return view


def _render(request: GateRequest, reply: Reply) -> bytes:
    request.setResponseCode(reply.status)
    for name, values in reply.headers.getAllRawHeaders():
        request.responseHeaders.setRawHeaders(name, values)
    request.setHeader(b"content-length", b"%d" % len(reply.body))
    request.setHeader(b"cache-control", b"no-store")
    request.setHeader(b"x-content-type-options", b"nosniff")
    return reply.body
