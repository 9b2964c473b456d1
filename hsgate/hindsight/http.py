"""HTTP calls whose replies the gate reads."""

import json
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf
from urllib.parse import urlsplit

import treq
from twisted.internet.defer import CancelledError, Deferred, TimeoutError
from twisted.internet.error import ConnectError, DNSLookupError
from twisted.internet.interfaces import IReactorTime
from twisted.web.http import stringToDatetime
from twisted.web.http_headers import Headers
from twisted.web.iweb import IAgent, IBodyProducer, IResponse
from zope.interface import implementer

from hsgate.queue.model import Json

VIA = "1.1 hsgate"
"""On every request to Hindsight. A gate that receives it answers `LOOP_DETECTED`."""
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
    """Try later. It says nothing about the request."""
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
    if status == 404 and _object_in(body).get("detail", "Not Found") != "Not Found":
        return ReplyKind.ABSENT
    return _KINDS.get(status, ReplyKind.FAILED if status >= 500 else ReplyKind.FOREIGN)


def _object_in(body: bytes) -> Json:
    try:
        value = json.loads(body)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


@dataclass(frozen=True, slots=True)
class Reply:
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
        """Hindsight let the caller ask, whether or not it had the thing."""
        return self.kind in (ReplyKind.OK, ReplyKind.ABSENT)

    @property
    def refuses_key(self) -> bool:
        return self.kind in (ReplyKind.BAD_KEY, ReplyKind.FORBIDDEN)

    @property
    def unavailable(self) -> bool:
        """The server did not get as far as judging the request."""
        return self.kind in (ReplyKind.BUSY, ReplyKind.NO_BACKEND, ReplyKind.FAILED, ReplyKind.LOOP)

    def json(self) -> Json:
        """The body if it is a JSON object. A proxy's error page gives an empty one."""
        return _object_in(self.body)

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


class Unavailable(Exception):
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
        on_head: Callable[[Reply], None] | None = None,
        most_bytes: float = inf,
    ) -> Reply:
        """One deadline covers the request and the whole reply; treq's own ends with the headers.

        `on_head` is given the reply without its body, as soon as that much has come.
        """
        sent = Headers()
        for name, value in headers:
            sent.addRawHeader(name, value.encode("latin-1"))

        received = bytearray()

        def take(data: bytes) -> None:
            received.extend(data)
            if len(received) > most_bytes:
                raise Unavailable(f"its answer is over {most_bytes / (1 << 20):g} MiB")

        async def exchange() -> Reply:
            origin = "{}://{}".format(*urlsplit(url))
            agent, target = _AtOrigin(self._agent, origin), _ANY_ORIGIN + url[len(origin) :]
            # treq.request makes a client for each call, so no cookie passes from one caller to the next.
            response = await treq.request(
                method, target, headers=sent, data=body, agent=agent, allow_redirects=False, unbuffered=True
            )
            if on_head:
                on_head(Reply(response.code, b"", response.headers))
            await treq.collect(response, take)
            return Reply(response.code, bytes(received), response.headers)

        # Twisted reports a cancelled request as a network error. A caller that cancels must get CancelledError.
        exchanging = Deferred.fromCoroutine(exchange())
        reply: Deferred[Reply] = Deferred()
        exchanging.addBoth(reply.callback)
        try:
            return await reply.addTimeout(timeout, self._clock)
        except Exception as error:
            exchanging.cancel()
            if isinstance(error, CancelledError | Unavailable):
                raise
            if isinstance(error, TimeoutError):
                raise Unavailable(f"no answer in {timeout:g} s", timed_out=True) from None
            never_sent = isinstance(error, ConnectError | DNSLookupError)
            raise Unavailable(type(error).__name__, never_sent=never_sent) from None


@implementer(IAgent)
@dataclass(frozen=True)
class _AtOrigin:
    """treq refuses host names that Docker allows, so it is given `_ANY_ORIGIN`, and this puts the real one back."""

    agent: IAgent
    origin: str

    def request(
        self, method: bytes, uri: bytes, headers: Headers | None = None, bodyProducer: IBodyProducer | None = None
    ) -> Deferred[IResponse]:
        return self.agent.request(method, self.origin.encode() + uri[len(_ANY_ORIGIN) :], headers, bodyProducer)
