"""MCP as Hindsight speaks it: JSON-RPC in a POST, answered with JSON or with server-sent events."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from hsgate.hindsight.http import Reply
from hsgate.queue.model import Json

LARGEST_MESSAGE = 4 << 20
"""The largest message that Hindsight's MCP library takes."""
PING, PING_SECONDS = b": ping\r\n\r\n", 15
_INTERNAL_ERROR = -32603


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A parsed `tools/call` message of MCP. `McpCall` reads its arguments."""

    id: str | int
    name: str
    params: Json = field(repr=False)

    @staticmethod
    def parse(body: bytes) -> "ToolCall | None":
        """The call in a message, or None if Hindsight would not run it as a tool. MCP takes only plain UTF-8."""
        try:
            message = _loads(body.decode())
        except UnicodeDecodeError:
            return None
        match message:
            case {"id": bool()}:
                return None
            case {
                "jsonrpc": "2.0",
                "id": str() | int() as id,
                "method": "tools/call",
                "params": {"name": str(name)} as params,
            }:
                return ToolCall(id, name, params) if isinstance(params.get("arguments") or {}, dict) else None
        return None

    @property
    def arguments(self) -> Json:
        return self.params.get("arguments") or {}

    def text(self, argument: str) -> str | None:
        return value if isinstance(value := self.arguments.get(argument), str) and value else None

    def structured(self, argument: str) -> Any:
        """An argument that is a list or an object. Hindsight parses one that is sent as JSON text."""
        value = self.arguments.get(argument)
        return parsed if isinstance(value, str) and isinstance(parsed := _loads(value), list | dict) else value

    def with_arguments(self, **changed: object) -> bytes:
        params = self.params | {"arguments": self.arguments | changed}
        return json.dumps({"jsonrpc": "2.0", "id": self.id, "method": "tools/call", "params": params}).encode()

    def as_listing(self, id: str) -> bytes:
        """A `tools/list` in the same protocol version."""
        params = {"_meta": self.params["_meta"]} if "_meta" in self.params else {}
        return json.dumps({"jsonrpc": "2.0", "id": id, "method": "tools/list", "params": params}).encode()


def result_of(reply: Reply) -> Json | None:
    """The JSON-RPC result in a reply, or None if it has none."""
    events = (line[5:] for line in reply.body.splitlines() if line.startswith(b"data:"))
    for message in map(_loads, events if is_stream(reply) else [reply.body]):
        if reply.ok and isinstance(message, dict) and isinstance(result := message.get("result"), dict):
            return result
    return None


def value_of(result: Json) -> Json | None:
    """What a tool returned. Most tools of the multi-bank endpoint wrap it as JSON text."""
    content = None if result.get("isError") else result.get("structuredContent")
    value = _loads(content["result"]) if content and _is_wrapped(result) else content
    return value if isinstance(value, dict) else None


@dataclass(frozen=True, slots=True)
class Framing:
    """How Hindsight frames a result on one session."""

    head: Reply
    fields: Json
    is_wrapped: bool

    @staticmethod
    def of(reply: Reply, result: Json | None) -> "Framing":
        fields = {key: value for key, value in (result or {}).items() if key in ("resultType", "_meta")}
        headers = reply.headers.copy()
        headers.removeHeader(b"date")
        return Framing(Reply(reply.status, b"", headers), fields, _is_wrapped(result or {}))

    def answer(self, call: ToolCall, value: Json, *, failed: bool = False) -> Reply:
        text = to_json(value, indent=2 if self.is_wrapped else None).decode()
        result = self.fields | {"content": [{"type": "text", "text": text}], "isError": failed}
        if not failed:
            result["structuredContent"] = {"result": text} if self.is_wrapped else value
        # The client's id may be any text, even one that UTF-8 cannot hold.
        message = b'{"jsonrpc":"2.0","id":%b,"result":%b}' % (json.dumps(call.id).encode(), to_json(result))
        body = _event(message) if is_stream(self.head) else message
        return Reply(self.head.status, body, self.head.headers.copy())


def as_events(call: ToolCall, reply: Reply) -> bytes:
    """A reply to the call as events, for a stream that has already begun, and so can no longer carry its status."""
    if is_stream(reply):
        return reply.body
    message = reply.json()
    if "jsonrpc" not in message:
        why = message.get("detail") or message.get("error") or f"HTTP {reply.status}"
        message = {"jsonrpc": "2.0", "error": {"code": _INTERNAL_ERROR, "message": str(why)}}
    return _event(json.dumps(message | {"id": call.id}).encode())


def _event(message: bytes) -> bytes:
    return b"event: message\r\ndata: %b\r\n\r\n" % message


def _is_wrapped(result: Json) -> bool:
    content = result.get("structuredContent")
    return isinstance(content, dict) and list(content) == ["result"] and isinstance(content["result"], str)


def is_stream(reply: Reply) -> bool:
    return reply.headers.getRawHeaders(b"content-type", [b""])[0].startswith(b"text/event-stream")


def _loads(text: str | bytes) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
