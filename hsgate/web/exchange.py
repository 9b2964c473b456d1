"""Reading a request, and writing an answer."""

import re
from collections.abc import Iterator, Sequence
from ipaddress import ip_address
from urllib.parse import parse_qsl, urlsplit

from pydantic_core import to_json
from twisted.web.http import datetimeToString
from twisted.web.http_headers import Headers

from hsgate.errors import GateError
from hsgate.hindsight.http import Reply, Unavailable, UpstreamError
from hsgate.telemetry import logs
from hsgate.web.server import GateRequest

_HOP_BY_HOP = frozenset(
    {b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"}
    | {b"te", b"trailer", b"transfer-encoding", b"upgrade"}
)
NOT_FORWARDED = frozenset({b"host", b"content-length", b"expect"})
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


def end_to_end(headers: Headers, without: frozenset[bytes] = frozenset()) -> Iterator[tuple[bytes, Sequence[bytes]]]:
    named = {name.strip().lower() for value in headers.getRawHeaders(b"connection", ()) for name in value.split(b",")}
    for name, values in headers.getAllRawHeaders():
        lower = name.lower()
        if lower not in _HOP_BY_HOP and lower not in without and lower not in named:
            yield name, values


def headers_to_ask_with(request: GateRequest) -> list[tuple[str, str]]:
    """The client's headers, for a request whose answer the gate will read before passing it on."""
    kept = end_to_end(request.requestHeaders, NOT_FORWARDED | {b"accept-encoding"})
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, values in kept for value in values]


def header(request: GateRequest, name: bytes) -> str:
    """A request's first header of that name, which is the one that Hindsight reads."""
    return request.requestHeaders.getRawHeaders(name, (b"",))[0].decode("latin-1")


def host_of(origin: str) -> str:
    try:
        return urlsplit(origin).hostname or ""
    except ValueError:
        return ""


def is_address(host: str) -> bool:
    """Whether a host is one that no web page can point elsewhere."""
    try:
        ip_address(host)
    except ValueError:
        return host == "localhost"
    return True


def credentials_of(request: GateRequest, identity_headers: Sequence[str]) -> list[tuple[str, str]]:
    pairs = [("authorization", key)] if (key := header(request, b"authorization")) else []
    for name in identity_headers:
        pairs += [(name, value.decode("latin-1")) for value in request.requestHeaders.getRawHeaders(name.encode(), ())]
    return pairs


def traceparent_of(request: GateRequest) -> str | None:
    value = request.getHeader(b"traceparent")
    return value.decode() if value and _TRACEPARENT.fullmatch(value) else None


def query_of(request: GateRequest) -> list[tuple[str, str]]:
    return parse_qsl(request.uri.partition(b"?")[2].decode("latin-1"), keep_blank_values=True)


def json_reply(value: object, status: int = 200, **headers: str) -> Reply:
    named = {name.replace("_", "-"): [value] for name, value in headers.items()}
    return Reply(status, to_json(value), Headers({"content-type": ["application/json"], **named}))


def reply_to_error(error: Exception) -> Reply:
    if isinstance(error, UpstreamError):
        return error.reply
    if isinstance(error, GateError):
        extra = {} if error.retry_after is None else {"retry_after": str(error.retry_after)}
        return json_reply({"detail": error.detail}, error.status, **extra)
    if isinstance(error, Unavailable):
        return json_reply(
            {"detail": f"hsgate could not reach Hindsight: {error.cause}"}, 504 if error.timed_out else 502
        )
    logs.crash("request_error", error)
    return json_reply({"detail": "hsgate failed on this request. Its log says where."}, 500)


def write_head(request: GateRequest, reply: Reply) -> None:
    request.setResponseCode(reply.status)
    for name, values in end_to_end(reply.headers):
        request.responseHeaders.setRawHeaders(name, values)
    request.setHeader(b"content-length", b"%d" % len(reply.body))
    if not reply.headers.hasHeader(b"date"):
        request.setHeader(b"date", datetimeToString())


def send(request: GateRequest, reply: Reply) -> None:
    if not request.gone:
        if not request.startedWriting:
            write_head(request, reply)
        request.write(reply.body)
        request.finish()
