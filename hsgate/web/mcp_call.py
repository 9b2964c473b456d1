"""Hindsight's MCP tools that the queue has a part in. These only parse and format; `memory` does the work."""

import json
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from twisted.internet.defer import CancelledError, Deferred

from hsgate.bank.memory import Memory
from hsgate.bank.retain import Body
from hsgate.errors import Refusal
from hsgate.hindsight import mcp
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.http import Refused, Reply, Unavailable
from hsgate.hindsight.mcp import ToolCall
from hsgate.hindsight.routes import TOOLS, Action, Entry
from hsgate.queue.model import Json
from hsgate.recall import passages
from hsgate.recall.answers import Recall, refusal_to_change
from hsgate.status.counts import Cause
from hsgate.web.call import Call
from hsgate.web.event_stream import EventStream
from hsgate.web.exchange import header, headers_to_ask_with, reply_to_error, traceparent_of
from hsgate.web.server import GateRequest

_ABSENT = re.compile(r"(Document|Bank|Operation) .* not found", re.DOTALL)
_TO_A_DOCUMENT = (Action.RETAIN, Action.GET_DOCUMENT, Action.DELETE_DOCUMENT)
_TO_A_BANK = (Action.LIST_DOCUMENTS, Action.CLEAR_BANK, Action.DELETE_BANK, Action.USE_FACT)
_MAY_DELIVER = (*_TO_A_DOCUMENT, *_TO_A_BANK)
_EVEN_WITH_NOTHING_QUEUED = (Action.RETAIN, Action.DELETE_BANK, Action.GET_OPERATION, Action.CANCEL_OPERATION)
_OPERATION_FIELDS = ("progress", "child_operations", "task_payload", "details", "mental_model_id")


@dataclass
class McpCall(Call):
    tool: ToolCall = field(kw_only=True)
    value: Json = field(default_factory=dict)
    """What the tool returned, when it was last forwarded."""
    listing: Reply | None = None
    stream: EventStream = field(kw_only=True)

    def on_head(self, head: Reply) -> None:
        self.stream.follow(head)

    async def __call__(self) -> Json | None:
        reply = await self.forward()
        result = mcp.result_of(reply)
        value = result and mcp.value_of(result)
        if value is None or ("error" in value and not _ABSENT.search(str(value["error"]))):
            raise Refused(reply)
        self.value = value
        return None if "error" in value or value.get("document_deleted") == 0 else value

    def answer(self, value: Json | None, status: int = 200) -> Reply | None:
        """A tool's result has no status of its own."""
        return self.reply if value is None or self.reply is None else mcp.answer(self.tool, self.reply, value)

    async def ask_for_a_head(self, new_id: Callable[[], str]) -> None:
        with suppress(Refusal, Unavailable):  # The call itself will meet the same.
            await self.is_allowed(new_id)

    async def is_allowed(self, new_id: Callable[[], str]) -> bool:
        """Whether Hindsight would run the tool. Its list of tools shows that, with no side effect."""
        headers = [
            (name, "tools/list" if name.lower() == "mcp-method" else value)
            for name, value in headers_to_ask_with(self.request)
            if name.lower() != "mcp-name"
        ]
        self.listing = await self.send(headers, self.tool.as_listing(new_id()))
        tools = (mcp.result_of(self.listing) or {}).get("tools")
        if tools is None and self.listing.status not in range(400, 500):
            raise Refusal(502, "Hindsight did not list its tools, so hsgate cannot tell whether this call is allowed.")
        return any(tool["name"] == self.tool.name for tool in tools or ())


def read_call(request: GateRequest) -> ToolCall | None:
    """If the message calls a tool, this also points the request's target at that tool and its bank."""
    tool = ToolCall.parse(request.body()) if request.size <= mcp.LARGEST_MESSAGE else None
    if tool is None or tool.name not in TOOLS:
        return None
    if header(request, b"mcp-method") not in ("", "tools/call") or header(request, b"mcp-name") not in ("", tool.name):
        return None  # Hindsight refuses headers that disagree with the message.
    # The path's bank wins. With none anywhere, Hindsight uses one that only its own settings name.
    bank = (
        request.target.bank
        or tool.text("bank_id")
        or header(request, b"x-bank-id").encode("latin-1").decode(errors="replace")
    )
    name = tool.text("document_id") or tool.text("operation_id") or tool.text("memory_id")
    request.target = replace(request.target, entry=TOOLS[tool.name], bank=bank, name=name or "")
    return tool


@dataclass(frozen=True, kw_only=True)
class Mcp:
    """A handler that returns None leaves the request to the proxy."""

    memory: Memory
    recall: Recall
    banks: Banks
    new_id: Callable[[], str]

    @cached_property
    def _handlers(self) -> dict[Action, Callable[[McpCall], Awaitable[Reply | None]]]:
        return {
            Action.RETAIN: self._retain,
            Action.GET_DOCUMENT: self._get_document,
            Action.LIST_DOCUMENTS: self._list_documents,
            Action.DELETE_DOCUMENT: self._delete_document,
            Action.CLEAR_BANK: self._clear_bank,
            Action.DELETE_BANK: self._delete_bank,
            Action.GET_OPERATION: self._get_operation,
            Action.CANCEL_OPERATION: self._cancel_operation,
            Action.GET_FACT: self._get_fact,
            Action.USE_FACT: self._use_fact,
            Action.RECALL: self._recall,
            Action.REFLECT: self._reflect,
            Action.STATS: self._stats,
        }

    def has_a_part_in(self, action: Action) -> bool:
        return action in self._handlers or self.memory.documents.any_revoked

    async def answer(self, call: McpCall) -> Reply | None:
        """If the call has had to wait, its stream has begun, and the answer goes there."""
        call.stream.begin(lambda: Deferred.fromCoroutine(call.ask_for_a_head(self.new_id)))
        try:
            reply = await self._answer(call)
            if reply is None and call.stream.is_open:
                reply = await call.forward()
        except Exception as error:
            if isinstance(error, CancelledError) or not call.stream.is_open:
                raise
            reply = reply_to_error(error)
        finally:
            call.stream.end()
        return replace(reply, body=mcp.as_events(call.tool, reply)) if reply and call.stream.is_open else reply

    async def _answer(self, call: McpCall) -> Reply | None:
        action, call.body = call.request.target.action, call.request.body()
        queued = self.memory.order.anything_queued
        names_a_passage = action in (Action.GET_FACT, Action.USE_FACT) and bool(passages.document_of(call.name))
        if not (queued or names_a_passage or action in _EVEN_WITH_NOTHING_QUEUED):
            return None
        # Before anything is queued, made due or shown, Hindsight must have shown that it would run the tool.
        acts = action is Action.RETAIN or names_a_passage or (queued and action in _MAY_DELIVER)
        if acts and not await call.is_allowed(self.new_id):
            call.request.target = replace(call.request.target, entry=Entry(Action.OTHER))
            return None
        try:
            if names_a_passage and action is Action.USE_FACT:
                raise refusal_to_change(call.name)
            cause = Cause.MCP_BANK if not call.bank else None if await self._works_on_rest(call) else Cause.MCP_KEY
            return await (self._deliver_first(call, cause) if cause else self._handlers.get(action, self._other)(call))
        except Refusal as refusal:
            if (like := call.listing or call.reply) is None:
                raise
            return mcp.answer(call.tool, like, {"error": refusal.detail}, failed=True)

    async def _works_on_rest(self, call: McpCall) -> bool:
        """The drain and the overlays use REST, with the caller's own key."""
        try:
            return "/" not in call.bank and bool(await self.banks.find(call.caller, call.bank))
        except Refused:
            return False

    async def _deliver_first(self, call: McpCall, cause: Cause) -> None:
        action = call.request.target.action
        if action is Action.RETAIN:
            call.request.unpaced = cause
        if action in _TO_A_DOCUMENT:
            if call.name:
                await self.memory.order.deliver_all(call.bank or None, call.name)
        elif action in _TO_A_BANK:
            await self.memory.order.deliver_all(call.bank or None, None)

    async def _other(self, call: McpCall) -> Reply | None:
        reads = call.tool.name.startswith(("get_", "list_", "search_", "recall"))
        await self.memory.documents.hide_deleted(call.caller, call.bank, call if reads else None)
        return call.reply

    async def _retain(self, call: McpCall) -> Reply | None:
        assert call.listing
        synchronous = call.tool.name == "sync_retain"
        try:
            if (item := _item_of(call.tool)) is None:
                raise Refusal(422, None)
            content = json.dumps({"items": [item], "async": not synchronous}).encode()
            body = Body(len(content), lambda: content)
            done = await self.memory.retains.accept(call.caller, call.bank, body, traceparent_of(call.request))
        except Refusal as refusal:
            if refusal.status == 503:
                return mcp.answer(call.tool, call.listing, {"status": "error", "message": refusal.detail})
            # The tool takes some things that REST refuses, and has words of its own for the rest.
            await self.memory.order.deliver(call.caller, call.bank, [call.name] if call.name else [])
            call.request.unpaced = Cause.UNUSUAL
            return None
        if done.outcome == "forward":
            call.request.unpaced = Cause.MAY_BE_BLOCKED
            return None
        stored = {"status": "completed", "message": "Memory stored successfully", "memory_ids": []}
        accepted = {"status": "accepted", "message": "Memory storage initiated", "operation_id": done.receipts[0]}
        return mcp.answer(call.tool, call.listing, stored if synchronous else accepted)

    async def _get_document(self, call: McpCall) -> Reply | None:
        if not (bank := await self.memory.order.overlaid(call.caller, call.bank, call.name)):
            return await self._other(call)
        document = await self.memory.documents.get(call.caller, bank, call.name, call)
        shown = document and {key: value for key, value in document.items() if key != "attachments"}
        return call.answer(shown or {"error": f"Document '{call.name}' not found"})

    async def _list_documents(self, call: McpCall) -> Reply | None:
        if not (bank := await self.memory.order.overlaid(call.caller, call.bank)):
            return await self._other(call)
        query = [("q", search)] if (search := call.tool.text("q")) else []
        return call.answer(await self.memory.listing.page(call.caller, bank, query, call))

    async def _delete_document(self, call: McpCall) -> Reply | None:
        if not (bank := await self.memory.order.overlaid(call.caller, call.bank, call.name)):
            return await self._other(call)
        existed = await self.memory.documents.delete(call.caller, bank, call.name, call)
        deleted = {"status": "deleted", "document_id": call.name, "document_deleted": int(existed)}
        return call.answer(deleted | {"memory_units_deleted": call.value.get("memory_units_deleted", 0)})

    async def _clear_bank(self, call: McpCall) -> Reply | None:
        await self.memory.documents.clear(call.caller, call.bank, call.tool.text("type"), call)
        return call.reply

    async def _delete_bank(self, call: McpCall) -> Reply | None:
        await self.memory.documents.delete_bank(call.caller, call.bank, call)
        return call.reply

    async def _get_operation(self, call: McpCall) -> Reply | None:
        shown = await self.memory.operations.poll(call.caller, call.bank, call.name, call)
        return call.answer(shown and dict.fromkeys(_OPERATION_FIELDS) | shown)

    async def _cancel_operation(self, call: McpCall) -> Reply | None:
        try:
            done = await self.memory.operations.cancel(call.caller, call.bank, call.name, call)
        except Refusal as refusal:
            return call.answer({"error": f"Operation validation failed: {refusal.detail}"})
        return call.answer(done and done | {"bank_id": call.bank})

    async def _get_fact(self, call: McpCall) -> Reply | None:
        if not (call.listing and passages.document_of(call.name)):
            return await self._other(call)
        passage = await self.recall.passage(call.caller, call.bank, call.name, "type")
        like = await call.forward()  # Hindsight's error for this id shows how the tool frames its result.
        return mcp.answer(call.tool, like, passage)

    async def _use_fact(self, call: McpCall) -> Reply | None:
        await self.memory.order.deliver_for_fact(call.caller, call.bank, call.name)
        return await self._other(call)

    async def _recall(self, call: McpCall) -> Reply | None:
        question = _question(call.tool)
        return call.answer_recall(await self.recall.answer(call.caller, call.bank, question, call, "fact_type"))

    async def _reflect(self, call: McpCall) -> Reply | None:
        await self._other(call)
        if context := await self.recall.context(call.caller, call.bank, _question(call.tool)):
            call.request.replace_body(call.tool.with_arguments(context=context))
        return None

    async def _stats(self, call: McpCall) -> Reply | None:
        return call.answer(await self.memory.operations.stats(call.caller, call.bank, call))


def _question(tool: ToolCall) -> Json:
    return tool.arguments | {name: tool.structured(name) for name in ("tags", "tag_groups", "types", "min_scores")}


def _item_of(tool: ToolCall) -> Json | None:
    """The REST item that the tool would store. None where REST takes a value that the tool refuses."""
    names = ["content", "timestamp", "document_id", "strategy", *(["update_mode"] if tool.name == "retain" else [])]
    item = {name: tool.arguments.get(name) for name in names} | {
        name: tool.structured(name) for name in ("tags", "metadata")
    }
    item["context"] = tool.arguments.get("context", "general")
    valid = isinstance(item["content"], str) and isinstance(item["context"], str) and not isinstance(item["tags"], str)
    dated = str(item["timestamp"]).lower() != "unset"
    return {name: value for name, value in item.items() if value is not None} if valid and dated else None
