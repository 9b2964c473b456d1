"""Hindsight's REST routes that the queue has a part in. These only parse and format; `memory` does the work."""

import json
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, partial

from twisted.web.http_headers import Headers

from hsgate.bank.memory import Memory
from hsgate.bank.retain import Body
from hsgate.hindsight.http import Forward, Reply
from hsgate.hindsight.monitor import Monitor
from hsgate.hindsight.routes import Action
from hsgate.locks import Offload
from hsgate.queue.model import Caller, Json
from hsgate.recall import passages
from hsgate.recall.answers import Recall, refusal_to_change
from hsgate.status.counts import Cause
from hsgate.web.call import Call
from hsgate.web.exchange import header, headers_to_ask_with, json_reply, query_of, read_form, traceparent_of

_OnOperation = Callable[[Caller, str, str, Forward], Awaitable[Json | None]]
_NOT_FOUND = {"detail": "Document not found"}
_LARGEST_QUESTION = 256 << 10
_NO_USAGE = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}


@dataclass(frozen=True, kw_only=True)
class Rest:
    """A handler that returns None leaves the request to the proxy."""

    memory: Memory
    recall: Recall
    monitor: Monitor
    offload: Offload

    @cached_property
    def _handlers(self) -> dict[Action, Callable[[Call], Awaitable[Reply | None]]]:
        operations = self.memory.operations
        return {
            Action.RETAIN: self._retain,
            Action.UPLOAD: self._upload,
            Action.GET_DOCUMENT: self._get_document,
            Action.LIST_DOCUMENTS: self._list_documents,
            Action.PATCH_DOCUMENT: self._patch_document,
            Action.DELETE_DOCUMENT: self._delete_document,
            Action.CLEAR_BANK: self._clear_bank,
            Action.DELETE_BANK: self._delete_bank,
            Action.GET_OPERATION: partial(self._by_id, operations.poll),
            Action.CANCEL_OPERATION: partial(self._by_id, operations.cancel),
            Action.RETRY_OPERATION: partial(self._by_id, operations.retry),
            Action.DELETE_OPERATION: partial(self._by_id, operations.delete),
            Action.USE_DOCUMENT: self._use_document,
            Action.GET_FACT: self._get_fact,
            Action.FACT_HISTORY: self._fact_history,
            Action.USE_FACT: self._use_fact,
            Action.TRANSFER: self._transfer,
            Action.RECALL: self._recall,
            Action.REFLECT: self._reflect,
            Action.STATS: self._stats,
            Action.VERSION: self._version,
        }

    def has_a_part_in(self, action: Action) -> bool:
        return action in self._handlers or self.memory.documents.any_revoked

    async def answer(self, call: Call) -> Reply | None:
        return await self._handlers.get(call.request.target.action, self._other)(call)

    async def _other(self, call: Call) -> Reply | None:
        if call.bank and not call.request.target.over_mcp:
            repeatable = call.request.method == b"GET" or call.request.target.action is Action.RECALL
            call.body = (call.request.body() or None) if repeatable else None
            await self.memory.documents.hide_deleted(call.caller, call.bank, call if repeatable else None)
        return call.reply

    async def _retain(self, call: Call) -> Reply | None:
        body = Body(call.request.size, call.request.body, header(call.request, b"content-type"))
        done = await self.memory.retains.accept(call.caller, call.bank, body, traceparent_of(call.request))
        if done.outcome == "forward":
            call.request.unpaced = Cause.MAY_BE_BLOCKED
            return None
        reply = {
            "success": True,
            "bank_id": done.bank,
            "items_count": done.items_count,
            "async": done.asynchronous,
            "operation_id": done.receipts[0] if done.receipts else None,
            "operation_ids": done.receipts if len(done.receipts) > 1 else None,
            "usage": None if done.asynchronous else _NO_USAGE,
        }
        return json_reply(reply, x_hindsight_gate=done.outcome)

    async def _upload(self, call: Call) -> Reply | None:
        with ExitStack() as temporary:
            options, files = await self.offload(lambda: read_form(call.request, temporary))
            ids = await self.memory.uploads.accept(call.caller, call.bank, options, files, traceparent_of(call.request))
        if ids is None:
            call.request.unpaced = Cause.UNUSUAL
            return None
        return json_reply({"operation_ids": ids}, x_hindsight_gate="queued")

    async def _get_document(self, call: Call) -> Reply | None:
        if not (bank := await self.memory.order.overlaid(call.caller, call.bank, call.name)):
            return await self._other(call)
        document = await self.memory.documents.get(call.caller, bank, call.name, call)
        return call.answer(document) if document else call.answer(_NOT_FOUND, 404)

    async def _list_documents(self, call: Call) -> Reply | None:
        if not (bank := await self.memory.order.overlaid(call.caller, call.bank)):
            return await self._other(call)
        return call.answer(await self.memory.listing.page(call.caller, bank, query_of(call.request), call))

    async def _patch_document(self, call: Call) -> Reply | None:
        if not (bank := await self.memory.order.overlaid(call.caller, call.bank, call.name)):
            return await self._other(call)
        call.body = body = call.request.body()
        exists = await self.memory.documents.patch(call.caller, bank, call.name, body, call)
        return call.answer({"success": True}) if exists else call.answer(_NOT_FOUND, 404)

    async def _delete_document(self, call: Call) -> Reply | None:
        if not (bank := await self.memory.order.overlaid(call.caller, call.bank, call.name)):
            return await self._other(call)
        if not await self.memory.documents.delete(call.caller, bank, call.name, call):
            return call.answer(_NOT_FOUND, 404)
        message = f"Document '{call.name}' and 0 associated memory units deleted successfully"
        queued_only = {"success": True, "message": message, "document_id": call.name, "memory_units_deleted": 0}
        return call.answer(queued_only) if call.reply and call.reply.absent else call.reply

    async def _clear_bank(self, call: Call) -> Reply | None:
        await self.memory.documents.clear(call.caller, call.bank, dict(query_of(call.request)).get("type"), call)
        return call.reply

    async def _delete_bank(self, call: Call) -> Reply | None:
        await self.memory.documents.delete_bank(call.caller, call.bank, call)
        return call.reply

    async def _by_id(self, act: _OnOperation, call: Call) -> Reply | None:
        return call.answer(await act(call.caller, call.bank, call.name, call))

    async def _use_document(self, call: Call) -> Reply | None:
        await self.memory.order.deliver(call.caller, call.bank, [call.name])
        return await self._other(call)

    async def _get_fact(self, call: Call) -> Reply | None:
        if passages.document_of(call.name):
            return call.answer(await self.recall.passage(call.caller, call.bank, call.name, "type"))
        return await self._other(call)

    async def _fact_history(self, call: Call) -> Reply | None:
        if passages.document_of(call.name):
            raise refusal_to_change(call.name)
        return await self._other(call)

    async def _use_fact(self, call: Call) -> Reply | None:
        if passages.document_of(call.name):
            raise refusal_to_change(call.name)
        await self.memory.order.deliver_for_fact(call.caller, call.bank, call.name)
        return await self._other(call)

    async def _transfer(self, call: Call) -> Reply | None:
        query = query_of(call.request)
        documents = [value for key, value in query if key == "document_id"]
        await self.memory.order.deliver(call.caller, call.bank, documents or None)
        if target := dict(query).get("target_bank_id"):
            await self.memory.order.deliver(call.caller, target)
        await self.memory.documents.hide_deleted(call.caller, call.bank, None)
        return None

    async def _recall(self, call: Call) -> Reply | None:
        if not (question := self._question(call)):
            return await self._other(call)
        call.body = call.request.body()
        return call.answer_recall(await self.recall.answer(call.caller, call.bank, question, call, "type"))

    async def _reflect(self, call: Call) -> Reply | None:
        await self._other(call)
        request = self._question(call)
        if request and (context := await self.recall.context(call.caller, call.bank, request)):
            call.request.replace_body(json.dumps(request | {"context": context}).encode())
        return None

    def _question(self, call: Call) -> Json | None:
        """The body of a recall or reflect, if the queue may have something to add."""
        if not self.recall.may_find(call.caller) or call.request.size > _LARGEST_QUESTION:
            return None
        with suppress(ValueError, RecursionError):
            return request if isinstance(request := json.loads(call.request.body()), dict) else None
        return None

    async def _stats(self, call: Call) -> Reply | None:
        return call.answer(await self.memory.operations.stats(call.caller, call.bank, call))

    async def _version(self, call: Call) -> Reply:
        if reply := await self.monitor.ask_version(call.request.target.template, headers_to_ask_with(call.request)):
            return reply
        headers = Headers({"content-type": ["application/json"], "x-hindsight-gate": ["remembered"]})
        return Reply(200, self.monitor.last_version or b"", headers)
