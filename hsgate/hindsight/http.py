"""HTTP calls whose replies the gate reads."""

from collections.abc import Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf
from typing import Any
from urllib.parse import urlsplit

import treq
from twisted.internet.defer import CancelledError, Deferred, TimeoutError
from twisted.internet.error import ConnectError, DNSLookupError
from twisted.internet.interfaces import IReactorTime
from twisted.internet.protocol import Protocol, connectionDone
from twisted.python.failure import Failure
from twisted.web.client import ResponseDone
from twisted.web.http import PotentialDataLoss, stringToDatetime
from twisted.web.http_headers import Headers
from twisted.web.iweb import IAgent, IBodyProducer, IResponse
from zope.interface import implementer

from hsgate.errors import Outage
from hsgate.queue.model import Json, object_in

VIA = "1.1 hsgate"
"""The `Via` header on every request of the gate's. A gate that receives it answers `LOOP_DETECTED`."""
LOOP_DETECTED = 508
_ANY_ORIGIN = "http://origin"

Forward = Callable[[], Awaitable[Json | None]]


class ReplyKind(Enum):
    OK = auto()
    ABSENT = auto()
    """Hindsight let the caller ask, and has no such thing."""
    BAD_KEY = auto()
    FORBIDDEN = auto()
    """Hindsight knows the key, but it may not do this."""
    REJECTED = auto()
    """The request itself is at fault, and nothing was done."""
    CONFLICT = auto()
    BUSY = auto()
    """The server says to try later, and nothing about the request."""
    NO_BACKEND = auto()
    """A proxy has lost Hindsight, perhaps after passing the request on."""
    FAILED = auto()
    """Hindsight has failed, perhaps because of this request."""
    LOOP = auto()
    FOREIGN = auto()
    """Hindsight would not say this: an unknown route's 404, a redirect, a proxy's own refusal."""


_KINDS = {
    **dict.fromkeys((400, 413, 415, 422), ReplyKind.REJECTED),
    **dict.fromkeys((429, 503), ReplyKind.BUSY),
    **dict.fromkeys((502, 504), ReplyKind.NO_BACKEND),
    401: ReplyKind.BAD_KEY,
    403: ReplyKind.FORBIDDEN,
    409: ReplyKind.CONFLICT,
    LOOP_DETECTED: ReplyKind.LOOP,
}


def classify(status: int, body: bytes = b"") -> ReplyKind:
    """The one place that says what a status from Hindsight's address means."""
    if 200 <= status < 300:
        return ReplyKind.OK
    if status == 404 and object_in(body).get("detail", "Not Found") != "Not Found":
        return ReplyKind.ABSENT
    return _KINDS.get(status, ReplyKind.FAILED if status >= 500 else ReplyKind.FOREIGN)


@dataclass(frozen=True, slots=True)
class Reply:
    """An HTTP response whose whole body is in memory."""

    status: int
    body: bytes = field(repr=False)
    headers: Headers = field(default_factory=Headers, repr=False)

    @property
    def kind(self) -> ReplyKind:
        return classify(self.status, self.body)

    @property
    def ok(self) -> bool:
        return self.kind is ReplyKind.OK

    @property
    def absent(self) -> bool:
        return self.kind is ReplyKind.ABSENT

    @property
    def allowed(self) -> bool:
        """Whether Hindsight let the caller ask, whether or not it had the thing."""
        return self.kind in (ReplyKind.OK, ReplyKind.ABSENT)

    @property
    def refuses_key(self) -> bool:
        return self.kind in (ReplyKind.BAD_KEY, ReplyKind.FORBIDDEN)

    @property
    def unavailable(self) -> bool:
        """Whether the server did not get as far as judging the request."""
        return self.kind in (ReplyKind.BUSY, ReplyKind.NO_BACKEND, ReplyKind.FAILED, ReplyKind.LOOP)

    def json(self) -> Json:
        """The body if it is a JSON object. A proxy's error page gives an empty one."""
        return object_in(self.body)

    @property
    def date(self) -> float | None:
        """The time by the server's clock. It is in whole seconds, and a server may repeat one for a second more."""
        (value, *_) = self.headers.getRawHeaders(b"date", [b""])
        try:
            return float(stringToDatetime(value))
        except (ValueError, IndexError, OverflowError):
            return None

    def retry_after(self, now: float) -> float | None:
        (value, *_) = self.headers.getRawHeaders(b"retry-after", [b""])
        try:
            return float(int(value) if value.isdigit() else stringToDatetime(value) - now)
        except (ValueError, IndexError, OverflowError):
            return None


class UpstreamError(Exception):
    """Hindsight's refusal, for the client to get as it is."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply.status)
        self.reply = reply


class Unavailable(Outage):
    """No usable answer. The request may have been carried out all the same, unless `never_sent`."""

    def __init__(
        self,
        cause: str,
        *,
        reply: Reply | None = None,
        retry_after: float | None = None,
        never_sent: bool = False,
        timed_out: bool = False,
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.reply = reply
        self.retry_after = retry_after
        self.never_sent = never_sent
        self.timed_out = timed_out


class ModelUnavailable(Unavailable):
    """Hindsight answers, but its models do not."""


class HttpClient:
    def __init__(self, agent: IAgent, clock: IReactorTime) -> None:
        self._agent = agent
        self._clock = clock

    async def request(
        self,
        method: str,
        url: str,
        timeout: float,
        headers: Iterable[tuple[str, str]] = (),
        body: bytes | IBodyProducer | None = None,
        most_bytes: float = inf,
    ) -> Reply:
        origin, sent = "{}://{}".format(*urlsplit(url)), headers_of(headers)
        agent, target = _AtOrigin(self._agent, origin), _ANY_ORIGIN + url[len(origin) :]

        async def ask() -> IResponse:
            # treq.request makes a client for each call, so no cookie passes from one caller to the next.
            return await treq.request(
                method, target, headers=sent, data=body, agent=agent, allow_redirects=False, unbuffered=True
            )

        asking = Deferred.fromCoroutine(ask())
        return await within(timeout, self._clock, reply_to(asking, most_bytes))


def headers_of(pairs: Iterable[tuple[str, str]]) -> Headers:
    headers = Headers()
    for name, value in pairs:
        headers.addRawHeader(name, value.encode("latin-1"))
    return headers


async def within(timeout: float, clock: IReactorTime, reading: Coroutine[Any, Any, Reply]) -> Reply:
    """Read a reply under one deadline for the request and the whole body. treq's own ends with the headers."""
    try:
        return await Deferred.fromCoroutine(reading).addTimeout(timeout, clock)
    except TimeoutError:
        raise Unavailable(f"no answer in {timeout:g} s", timed_out=True) from None


async def reply_to(
    asking: Deferred[IResponse], most_bytes: float = inf, on_head: Callable[[Reply], None] | None = None
) -> Reply:
    """The whole reply to a request. `on_head` is given the reply without its body, as soon as that much has come."""
    response = await response_to(asking)
    if on_head:
        on_head(Reply(response.code, b"", response.headers))
    return await read_whole(response, most_bytes)


async def response_to(asking: Deferred[IResponse]) -> IResponse:
    # Twisted reports a cancelled request as a network error. A caller that cancels must get CancelledError.
    answered: Deferred[IResponse] = Deferred()
    asking.addErrback(_as_unavailable).addBoth(answered.callback)
    try:
        return await answered
    except CancelledError:
        asking.cancel()
        raise


def _as_unavailable(why: Failure) -> Failure:
    return Failure(Unavailable(type(why.value).__name__, never_sent=bool(why.check(ConnectError, DNSLookupError))))


async def read_whole(response: IResponse, most_bytes: float) -> Reply:
    parts: list[bytes] = []
    await collect(response, parts.append, most_bytes)
    return Reply(response.code, b"".join(parts), response.headers)


def collect(response: IResponse, take: Callable[[bytes], None], most_bytes: float) -> Deferred[None]:
    """Pass a response's body to `take`. Cancelling this closes the connection, which treq's own does not."""
    reader = _Reader(take, most_bytes)
    response.deliverBody(reader)
    return reader.done


class _Reader(Protocol):
    transport: Any

    def __init__(self, take: Callable[[bytes], None], most_bytes: float) -> None:
        self._take = take
        self._most_bytes = most_bytes
        self._size = 0
        self.done: Deferred[None] = Deferred(self._cancel)
        self._is_over = False

    def dataReceived(self, data: bytes) -> None:
        self._size += len(data)
        if self._size > self._most_bytes:
            self._end(Unavailable(f"its answer is over {self._most_bytes / (1 << 20):g} MiB"))
            self.transport.stopProducing()
        elif not self._is_over:
            self._take(data)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        is_whole = isinstance(reason.value, ResponseDone | PotentialDataLoss)
        self._end(None if is_whole else Unavailable("its answer was cut short"))

    def _cancel(self, _: object) -> None:
        self._is_over = True
        self.transport.stopProducing()

    def _end(self, error: Unavailable | None) -> None:
        if not self._is_over:
            self._is_over = True
            self.done.callback(None) if error is None else self.done.errback(error)


@implementer(IAgent)
@dataclass(frozen=True)
class _AtOrigin:
    """An agent that puts the real origin back. treq refuses host names that Docker allows, so it gets `_ANY_ORIGIN`."""

    agent: IAgent
    origin: str

    def request(
        self, method: bytes, uri: bytes, headers: Headers | None = None, bodyProducer: IBodyProducer | None = None
    ) -> Deferred[IResponse]:
        return self.agent.request(method, self.origin.encode() + uri[len(_ANY_ORIGIN) :], headers, bodyProducer)


async def forward_beside(forward: Forward, meanwhile: Deferred[Any]) -> Json | None:
    """Hindsight's answer. If that fails, the work that goes on `meanwhile` is given up."""
    try:
        return await forward()
    except Exception:
        meanwhile.addErrback(lambda _: None).cancel()
        raise
