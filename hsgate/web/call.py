"""A client's request, as the REST and MCP adapters put it to Hindsight."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from pydantic_core import to_json

from hsgate.hindsight.client import Hindsight
from hsgate.hindsight.http import Refused, Reply
from hsgate.queue.model import Caller, Json
from hsgate.web.exchange import headers_to_ask_with, json_reply
from hsgate.web.server import GateRequest


@dataclass
class Call:
    """Calling it forwards it, as `memory` expects."""

    request: GateRequest
    caller: Caller
    hindsight: Hindsight
    timeout: float
    body: bytes | None = None
    reply: Reply | None = None
    """Hindsight's, which stands where the queue has nothing to add."""

    @property
    def bank(self) -> str:
        return self.request.target.bank

    @property
    def name(self) -> str:
        return self.request.target.name

    async def __call__(self) -> Json | None:
        reply = await self.forward()
        if not reply.allowed:
            raise Refused(reply)
        return reply.json() if reply.ok else None

    def answer(self, value: Json | None, status: int = 200) -> Reply | None:
        """`value` in the place of Hindsight's answer, under its headers. Without one, Hindsight's stands."""
        if value is None:
            return self.reply
        return replace(self.reply, status=status, body=to_json(value)) if self.reply else json_reply(value, status)

    def answer_recall(self, merged: tuple[Json, int] | None) -> Reply | None:
        value, passages = merged or (None, 0)
        if (reply := self.answer(value)) and passages:
            reply.headers.setRawHeaders("x-hindsight-gate-queued", [str(passages)])
        return reply

    async def forward(self) -> Reply:
        self.reply = await self.send(headers_to_ask_with(self.request), self.body)
        self.request.hindsight_status = self.reply.status
        return self.reply

    async def send(self, headers: Iterable[tuple[str, str]], body: bytes | None) -> Reply:
        method, path = self.request.method.decode(), self.request.uri.decode("latin-1")
        return await self.hindsight.call(method, path, headers, body, self.timeout, self.on_head)

    def on_head(self, head: Reply) -> None:
        """Hindsight has begun to answer."""
