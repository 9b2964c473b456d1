"""MCP as Hindsight speaks it: JSON-RPC in a POST, answered with JSON or with server-sent events."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from hsgate.hindsight.http import Reply
from hsgate.queue.model import Json

LARGEST_MESSAGE = 4 << 20
"""Hindsight's MCP library refuses anything larger."""
PING, PING_SECONDS = b": ping\r\n\r\n", 15
_INTERNAL_ERROR = -32603


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str | int
    name: str
    params: Json = field(repr=False)

    @staticmethod
    def parse(body: bytes) -> "ToolCall | None":
        """None for a message that Hindsight would not run as a tool. Unlike its REST API, it takes only plain UTF-8."""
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
        """Hindsight parses a list or an object that is sent as JSON text."""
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
    """None for anything but a JSON-RPC result."""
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


def answer(call: ToolCall, like: Reply, value: Json, *, failed: bool = False) -> Reply:
    """A tool's result, framed as `like`, Hindsight's reply to another request on the same session, is."""
    model = result_of(like) or {}
    wrapped = _is_wrapped(model)
    text = json.dumps(
        value, ensure_ascii=False, indent=2 if wrapped else None, separators=None if wrapped else (",", ":")
    )
    result = {key: model[key] for key in ("resultType", "_meta") if key in model} | {
        "content": [{"type": "text", "text": text}],
        "isError": failed,
        **({} if failed else {"structuredContent": {"result": text} if wrapped else value}),
    }
    message = json.dumps({"jsonrpc": "2.0", "id": call.id, "result": result}).encode()
    return replace(like, body=_event(message) if is_stream(like) else message)


def as_events(call: ToolCall, reply: Reply) -> bytes:
    """Any reply to the call, for a stream that has already begun, and so can no longer carry its status."""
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
