"""HTTP calls whose replies the gate reads."""

import json
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any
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


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    body: bytes = field(repr=False)
    headers: Headers = field(default_factory=Headers, repr=False)

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    def json(self) -> dict[str, Any]:
        """The body if it is a JSON object. A proxy's error page gives an empty one."""
        try:
            value = json.loads(self.body)
        except ValueError:
            return {}
        return value if isinstance(value, dict) else {}

    @property
    def absent(self) -> bool:
        """Hindsight's own 404, as opposed to that for an unknown route, or from a proxy with nothing behind it."""
        return self.status == 404 and self.json().get("detail", "Not Found") != "Not Found"

    @property
    def allowed(self) -> bool:
        """Hindsight let the caller ask, whether or not it had the thing."""
        return self.ok or self.absent

    @property
    def unavailable(self) -> bool:
        """The server has failed or is busy, which says nothing about the request."""
        return self.status >= 500 or self.status == 429

    def retry_after(self, now: float) -> float | None:
        (value, *_) = self.headers.getRawHeaders(b"retry-after", [b""])
        try:
            return float(int(value) if value.isdigit() else stringToDatetime(value) - now)
        except (ValueError, IndexError, OverflowError):
            return None


class Refused(Exception):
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
    ) -> Reply:
        """One deadline covers the request and the whole reply; treq's own ends with the headers.

        `on_head` is given the reply without its body, as soon as that much has come.
        """
        sent = Headers()
        for name, value in headers:
            sent.addRawHeader(name, value.encode("latin-1"))

        async def exchange() -> Reply:
            origin = "{}://{}".format(*urlsplit(url))
            agent, target = _AtOrigin(self._agent, origin), _ANY_ORIGIN + url[len(origin) :]
            # treq.request makes a client for each call, so no cookie passes from one caller to the next.
            response = await treq.request(method, target, headers=sent, data=body, agent=agent, allow_redirects=False)
            if on_head:
                on_head(Reply(response.code, b"", response.headers))
            return Reply(response.code, await response.content(), response.headers)

        # Twisted reports a cancelled request as a network error. A caller that cancels must get CancelledError.
        exchanging = Deferred.fromCoroutine(exchange())
        reply: Deferred[Reply] = Deferred()
        exchanging.addBoth(reply.callback)
        try:
            return await reply.addTimeout(timeout, self._clock)
        except Exception as error:
            exchanging.cancel()
            if isinstance(error, CancelledError):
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
