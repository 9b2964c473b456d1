"""A client's request, apart from its protocol. `rest_call` and `mcp_call` parse and format it for `pipeline`."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from hsgate.bank.retain import Acknowledgement, Body
from hsgate.config.settings import Settings
from hsgate.errors import GateError
from hsgate.hindsight.client import despite_deadlock
from hsgate.hindsight.http import Reply, headers_of
from hsgate.hindsight.keys import Keys
from hsgate.hindsight.routes import Target
from hsgate.queue.model import Caller, Json
from hsgate.status.counts import Cause
from hsgate.web.exchange import credentials_of, headers_to_ask_with
from hsgate.web.relay import Relay
from hsgate.web.server import GateRequest

Answer = Callable[["ApiCall"], Awaitable[Reply | None]]
"""Answers a call. Here and below, a reply of None leaves the request to the relay."""


@dataclass
class ApiCall(ABC):
    """A client's request for Hindsight. `Router` makes one of its subclasses, and `Pipeline` answers it."""

    request: GateRequest
    target: Target
    relay: Relay
    keys: Keys
    settings: Settings
    reply: Reply | None = None
    """Hindsight's reply, once the call has been forwarded. It stands where the queue has nothing to add."""
    unpaced: Cause | None = None
    """Why a write is forwarded and not queued."""

    type_field: ClassVar[str]
    """What this protocol calls a fact's type."""

    @property
    def bank(self) -> str:
        return self.target.bank

    @property
    def name(self) -> str:
        return self.target.name

    @cached_property
    def caller(self) -> Caller:
        names = self.settings.identity_headers
        return self.keys.caller_with(credentials_of(self.request, names), has_identity_headers=bool(names))

    @cached_property
    def body(self) -> bytes | None:
        """The request's body. It must first be read while the client is still connected."""
        return self.request.body() if self.request.size else None

    # Asking Hindsight.

    async def forward(self) -> Json | None:
        """Make the client's own call. This is the `forward` that `hsgate.bank` describes."""
        if self.target.rules.repeated_after_deadlock:
            return await despite_deadlock(self.forward_once)
        return await self.forward_once()

    @abstractmethod
    async def forward_once(self) -> Json | None: ...

    async def fetch_reply(self) -> Reply:
        self.reply = await self.send(headers_to_ask_with(self.request), self.body)
        self.request.upstream_status = self.reply.status
        return self.reply

    async def send(self, headers: Iterable[tuple[str, str]], body: bytes | None) -> Reply:
        # An overlay needs the body, and Twisted leaves it out of the answer to a HEAD.
        method = b"GET" if self.request.method == b"HEAD" else self.request.method
        return await self.relay.fetch(method, self.request.uri, headers_of(headers), body, self.on_head)

    def on_head(self, head: Reply) -> None:  # noqa: B027
        """Note that Hindsight has begun to answer."""

    @abstractmethod
    async def is_allowed(self) -> bool:
        """Whether Hindsight would allow the call, in the respects that its REST API does not show."""

    # Parsing.

    @property
    @abstractmethod
    def only_reads(self) -> bool:
        """Whether the call changes nothing, and so can be made twice."""

    @property
    @abstractmethod
    def query(self) -> list[tuple[str, str]]:
        """The call's parameters, under REST's names."""

    @abstractmethod
    def retain_body(self) -> Body: ...

    @abstractmethod
    def question(self) -> Json | None:
        """What a recall or reflect asks, as REST's body. None if it is malformed."""

    @abstractmethod
    def setting_updates(self) -> object:
        """What a change to a bank's settings asks for, unchecked. A setting that it resets is None."""

    @abstractmethod
    def set_context(self, context: str) -> None:
        """Change what the relay will send for a reflect."""

    @abstractmethod
    def set_fact(self, fact: str) -> None:
        """Change which fact the call is about."""

    # Formatting.

    @abstractmethod
    async def respond(self, answer: Answer) -> Reply | None:
        """Run `answer`, and frame its reply or its error."""

    @abstractmethod
    def show(self, value: Json | None) -> Reply | None:
        """A reply with `value` in place of Hindsight's answer, under its headers. With none, Hindsight's stands."""

    @abstractmethod
    def show_acknowledgement(self, done: Acknowledgement) -> Reply: ...

    @abstractmethod
    def show_refused_retain(self, error: GateError) -> Reply | None:
        """The reply to a refused retain. None if Hindsight may take it, or has its own words for refusing it."""

    @abstractmethod
    def show_document(self, document: Json | None) -> Reply | None: ...

    @abstractmethod
    def show_deleted(self, *, existed: bool) -> Reply | None: ...

    @abstractmethod
    def show_operation(self, operation: Json | None) -> Reply | None: ...

    @abstractmethod
    async def show_cancelled(self, cancelling: Awaitable[Json | None]) -> Reply | None: ...

    @abstractmethod
    async def show_passage(self, passage: Json) -> Reply | None: ...

    @property
    def has_failed(self) -> bool:
        """Whether the call was answered with an error, other than that the thing is absent."""
        return bool(self.request.code >= 400 and self.request.code != 404)
