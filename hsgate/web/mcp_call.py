"""A call of an MCP tool: how it is parsed, and how its answer is formatted."""

import json
import re
from base64 import b64encode
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from twisted.internet.defer import CancelledError, Deferred

from hsgate.bank.retain import Acknowledgement, Body
from hsgate.errors import GateError
from hsgate.hindsight import mcp
from hsgate.hindsight.http import Reply, Unavailable, UpstreamError
from hsgate.hindsight.mcp import Framing, ToolCall
from hsgate.hindsight.routes import TOOLS, Target
from hsgate.queue.model import Json
from hsgate.web.api_call import Answer, ApiCall
from hsgate.web.event_stream import EventStream
from hsgate.web.exchange import header, headers_to_ask_with, reply_to_error
from hsgate.web.mcp_tools import Offer, OfferedTools, session_key
from hsgate.web.server import GateRequest

_ABSENT = re.compile(r"(Document|Bank|Operation|Memory) .* not found", re.DOTALL)
_OPERATION_FIELDS = ("progress", "child_operations", "task_payload", "details", "mental_model_id")


def read_tool_call(request: GateRequest) -> ToolCall | None:
    """The tool call in a request, or None unless it calls a tool that the route table names."""
    tool = ToolCall.parse(request.body()) if request.size <= mcp.LARGEST_MESSAGE else None
    return tool if tool and tool.name in TOOLS else None


def target_of(tool: ToolCall, request: GateRequest, by_path: Target) -> Target:
    """A tool call's target. The path's bank wins. With none anywhere, Hindsight uses one from its own settings."""
    in_header = header(request, b"x-bank-id").encode("latin-1").decode(errors="replace")
    name = tool.text("document_id") or tool.text("operation_id") or tool.text("memory_id") or ""
    return replace(by_path, route=TOOLS[tool.name], bank=by_path.bank or tool.text("bank_id") or in_header, name=name)


@dataclass(kw_only=True)
class McpCall(ApiCall):
    """An `ApiCall` that came as an MCP tool call."""

    tool: ToolCall
    stream: EventStream
    offered_tools: OfferedTools
    new_id: Callable[[], str]
    _value: Json = field(default_factory=dict)
    """What the tool returned, when it was last forwarded."""
    _framing: Framing | None = None
    """The framing of the tool's own result."""
    _framing_of_tools: Framing | None = None
    """The framing of Hindsight's list of tools, which serves for an answer that Hindsight did not give."""
    _tool_failed: bool = False

    type_field = "fact_type"

    async def forward_once(self) -> Json | None:
        reply, result = await self._fetch_result()
        value = mcp.value_of(result) if result else None
        if value is None or ("error" in value and not _ABSENT.search(str(value["error"]))):
            raise UpstreamError(reply)
        self._value = value
        return None if "error" in value or value.get("document_deleted") == 0 else value

    async def _fetch_result(self) -> tuple[Reply, Json | None]:
        reply = await self.fetch_reply()
        result = mcp.result_of(reply)
        self._framing = Framing.of(reply, result)
        return reply, result

    def on_head(self, head: Reply) -> None:
        self.stream.follow(head)

    async def is_allowed(self) -> bool:
        """Whether Hindsight lists the tool, which shows with no side effect that it would run it."""
        offers, key = self.offered_tools.offers, session_key(self.request.uri, self._headers_for_listing(), self.tool)
        offer = offers.get(key)
        if offer is None or self.tool.name not in offer.tools:
            offer = await self._list_tools()
            if offer.tools:
                offers[key] = offer
        self._framing_of_tools = offer.framing
        return self.tool.name in offer.tools

    async def _list_tools(self) -> Offer:
        reply = await self.send(self._headers_for_listing(), self.tool.as_listing(self.new_id()))
        result = mcp.result_of(reply)
        tools = (result or {}).get("tools")
        if tools is None and reply.status not in range(400, 500):
            raise GateError(
                502, "Hindsight did not list its tools, so hsgate cannot tell whether this call is allowed."
            )
        return Offer(frozenset(tool["name"] for tool in tools or ()), Framing.of(reply, result))

    def _headers_for_listing(self) -> list[tuple[str, str]]:
        """The call's headers, for a `tools/list`. Any that disagree with the message must still disagree."""
        method = "tools/list" if self._headers_agree() else "tools/call"
        return [
            (name, method if name.lower() == "mcp-method" else value)
            for name, value in headers_to_ask_with(self.request)
            if name.lower() != "mcp-name"
        ]

    def _headers_agree(self) -> bool:
        methods, names = (self.request.requestHeaders.getRawHeaders(name, ()) for name in (b"mcp-method", b"mcp-name"))
        name = self.tool.name.encode()
        return list(methods) == [b"tools/call"] and list(names) in ([name], [b"=?base64?%b?=" % b64encode(name)])

    @property
    def only_reads(self) -> bool:
        return self.tool.name.startswith(("get_", "list_", "search_", "recall"))

    @property
    def query(self) -> list[tuple[str, str]]:
        return [(name, value) for name in ("q", "type") if (value := self.tool.text(name))]

    def retain_body(self) -> Body:
        item = _item_of(self.tool)
        if item is None:
            raise GateError(422, None)
        content = json.dumps({"items": [item], "async": self.tool.name == "retain"}).encode()
        return Body(len(content), lambda: content)

    def question(self) -> Json:
        structured = ("tags", "tag_groups", "types", "min_scores")
        return self.tool.arguments | {name: self.tool.structured(name) for name in structured}

    def setting_updates(self) -> object:
        return self.tool.structured("config_updates")

    def set_context(self, context: str) -> None:
        self.body = self.tool.with_arguments(context=context)
        self.request.replace_body(self.body)

    def set_fact(self, fact: str) -> None:
        self.body = self.tool.with_arguments(memory_id=fact)
        self.request.replace_body(self.body)

    async def respond(self, answer: Answer) -> Reply | None:
        """Run `answer`, and frame its reply. That goes in the call's stream, if a wait has opened one."""
        self.body = self.request.body()
        self.stream.begin(lambda: Deferred.fromCoroutine(self._ask_for_a_head()))
        try:
            reply = await self._with_errors_as_results(answer)
            if reply is None and self.stream.is_open:
                reply = await self.fetch_reply()
        except Exception as error:
            self._tool_failed = True
            if isinstance(error, CancelledError) or not self.stream.is_open:
                raise
            reply = reply_to_error(error)
        finally:
            self.stream.end()
        return replace(reply, body=mcp.as_events(self.tool, reply)) if reply and self.stream.is_open else reply

    async def _ask_for_a_head(self) -> None:
        with suppress(GateError, Unavailable):  # The call itself will meet the same.
            self._framing_of_tools = (await self._list_tools()).framing

    async def _with_errors_as_results(self, answer: Answer) -> Reply | None:
        try:
            return await answer(self)
        except GateError as error:
            framing = self._framing_of_tools or self._framing
            if framing is None:
                raise
            self._tool_failed = True
            return framing.answer(self.tool, {"error": error.detail}, failed=True)

    def show(self, value: Json | None) -> Reply | None:
        return self.reply if value is None or self._framing is None else self._framing.answer(self.tool, value)

    def _show_unforwarded(self, value: Json) -> Reply:
        assert self._framing_of_tools
        return self._framing_of_tools.answer(self.tool, value)

    def show_acknowledgement(self, done: Acknowledgement) -> Reply:
        if done.asynchronous:
            value: Json = {
                "status": "accepted",
                "message": "Memory storage initiated",
                "operation_id": done.receipts[0],
            }
        else:
            value = {"status": "completed", "message": "Memory stored successfully", "memory_ids": []}
        return self._show_unforwarded(value)

    def show_refused_retain(self, error: GateError) -> Reply | None:
        return self._show_unforwarded({"status": "error", "message": error.detail}) if error.status == 503 else None

    def show_document(self, document: Json | None) -> Reply | None:
        if not document:
            return self.show({"error": f"Document '{self.name}' not found"})
        return self.show({key: value for key, value in document.items() if key != "attachments"})

    def show_deleted(self, *, existed: bool) -> Reply | None:
        deleted = {"status": "deleted", "document_id": self.name, "document_deleted": int(existed)}
        return self.show(deleted | {"memory_units_deleted": self._value.get("memory_units_deleted", 0)})

    def show_operation(self, operation: Json | None) -> Reply | None:
        return self.show(dict.fromkeys(_OPERATION_FIELDS) | operation) if operation else self.reply

    async def show_cancelled(self, cancelling: Awaitable[Json | None]) -> Reply | None:
        try:
            done = await cancelling
        except GateError as error:
            return self.show({"error": f"Operation validation failed: {error.detail}"})
        return self.show(done | {"bank_id": self.bank}) if done else self.reply

    async def show_passage(self, passage: Json) -> Reply | None:
        await self._fetch_result()  # Hindsight's error for this id shows how the tool frames its result.
        return self.show(passage)

    @property
    def has_failed(self) -> bool:
        return self._tool_failed or bool(self.request.code >= 400)


def _item_of(tool: ToolCall) -> Json | None:
    """The REST item that the tool would store. None where REST takes a value that the tool refuses."""
    names = ["content", "timestamp", "document_id", "strategy", *(["update_mode"] if tool.name == "retain" else [])]
    item: Json = {name: tool.arguments.get(name) for name in names} | {
        name: tool.structured(name) for name in ("tags", "metadata")
    }
    item["context"] = tool.arguments.get("context", "general")
    valid = isinstance(item["content"], str) and isinstance(item["context"], str) and not isinstance(item["tags"], str)
    if not valid or str(item["timestamp"]).lower() == "unset":
        return None
    # The tool takes two things that REST refuses: blank content, and any word for the mode, where only one appends.
    if not item["content"].strip():
        item["content"] = "\x01" + item["content"]  # It passes the check, and is then dropped.
    if isinstance(item.get("update_mode"), str) and item["update_mode"] != "append":
        item["update_mode"] = None
    return {name: value for name, value in item.items() if value is not None}
