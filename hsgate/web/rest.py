"""Hindsight's REST routes that the queue has a part in. These only parse and format; `memory` does the work."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from twisted.web.http_headers import Headers

from hsgate.config.settings import Settings
from hsgate.core.callers import Caller
from hsgate.core.writes import Json
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.client import Hindsight
from hsgate.hindsight.http import Refused, Reply, Unavailable
from hsgate.hindsight.routes import Route
from hsgate.hindsight.server_info import ServerInfo
from hsgate.memory.documents import Documents
from hsgate.memory.listing import Listing
from hsgate.memory.operations import Operations
from hsgate.memory.retains import Body, Retains
from hsgate.web.exchange import header, headers_to_ask_with, json_reply, query_of, traceparent_of
from hsgate.web.site import GateRequest

_NOT_FOUND = json_reply({"detail": "Document not found"}, 404)
_NO_USAGE = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}


@dataclass
class Call:
    """A client's request. Calling it forwards it, as `memory` expects."""

    request: GateRequest
    caller: Caller
    hindsight: Hindsight
    timeout: float
    body: bytes | None = None
    reply: Reply | None = None

    @property
    def bank(self) -> str:
        return self.request.target.bank

    @property
    def name(self) -> str:
        return self.request.target.name

    async def __call__(self) -> Json | None:
        request, method = self.request, self.request.method.decode()
        path = request.uri.decode("latin-1")
        self.reply = await self.hindsight.call(method, path, headers_to_ask_with(request), self.body, self.timeout)
        if not self.reply.allowed:
            raise Refused(self.reply)
        return self.reply.json() if self.reply.ok else None

    def answer(self, value: Json | None) -> Reply | None:
        """Hindsight's own reply stands where the queue has nothing to add."""
        return self.reply if value is None else json_reply(value)


Handler = Callable[[Call], Coroutine[Any, Any, Reply | None]]


@dataclass(frozen=True, kw_only=True)
class Rest:
    """A handler that returns None leaves the request to the proxy."""

    retains: Retains
    documents: Documents
    listing: Listing
    operations: Operations
    banks: Banks
    server: ServerInfo
    hindsight: Hindsight
    settings: Callable[[], Settings]

    @cached_property
    def handlers(self) -> dict[Route, Handler]:
        return {
            Route.RETAIN: self._retain,
            Route.GET_DOCUMENT: self._get_document,
            Route.LIST_DOCUMENTS: self._list_documents,
            Route.PATCH_DOCUMENT: self._patch_document,
            Route.DELETE_DOCUMENT: self._delete_document,
            Route.CLEAR_BANK: self._clear_bank,
            Route.DELETE_BANK: self._delete_bank,
            Route.GET_OPERATION: self._get_operation,
            Route.CANCEL_OPERATION: self._cancel_operation,
            Route.RETRY_OPERATION: self._retry_operation,
            Route.DELETE_OPERATION: self._delete_operation,
            Route.STATS: self._stats,
            Route.VERSION: self._version,
        }

    async def answer(self, request: GateRequest, caller: Caller) -> Reply | None:
        call = Call(request, caller, self.hindsight, self.settings().proxy_timeout_seconds)
        return await self.handlers.get(request.target.route, self._other)(call)

    def has_a_part_in(self, request: GateRequest) -> bool:
        return request.target.route in self.handlers or bool(request.target.bank and self.documents.any_revoked)

    async def _other(self, call: Call) -> Reply | None:
        bank = await self.banks.id_of(call.caller, call.bank)
        if call.request.method != b"GET" and call.request.target.route is not Route.RECALL:
            await self.documents.revocations.enforce(bank)
        elif bank in self.documents.database.banks_with_revoked:
            call.body = call.request.body() or None
            await self.documents.without_deleted(bank, call)
        return call.reply

    async def _retain(self, call: Call) -> Reply | None:
        body = Body(call.request.size, call.request.body, header(call.request, b"content-type"))
        done = await self.retains.accept(call.caller, call.bank, body, traceparent_of(call.request))
        if done.outcome == "forward":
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

    async def _get_document(self, call: Call) -> Reply | None:
        if not (bank := await self.documents.bank_holding(call.caller, call.bank, call.name)):
            return None
        document = await self.documents.get(call.caller, bank, call.name, call)
        return json_reply(document) if document else _NOT_FOUND

    async def _list_documents(self, call: Call) -> Reply | None:
        bank = await self.banks.with_writes(call.caller, call.bank)
        return call.answer(await self.listing.page(call.caller, bank, query_of(call.request), call)) if bank else None

    async def _patch_document(self, call: Call) -> Reply | None:
        if not (bank := await self.banks.with_writes(call.caller, call.bank)):
            return None
        call.body = body = call.request.body()
        exists = await self.documents.patch(call.caller, bank, call.name, body, call)
        return json_reply({"success": True}) if exists else _NOT_FOUND

    async def _delete_document(self, call: Call) -> Reply | None:
        if not (bank := await self.documents.bank_holding(call.caller, call.bank, call.name)):
            return None
        if not await self.documents.delete(call.caller, bank, call.name, call):
            return _NOT_FOUND
        message = f"Document '{call.name}' and 0 associated memory units deleted successfully"
        queued_only = {"success": True, "message": message, "document_id": call.name, "memory_units_deleted": 0}
        return call.answer(queued_only if call.reply and call.reply.absent else None)

    async def _clear_bank(self, call: Call) -> Reply | None:
        leaves_documents = dict(query_of(call.request)).get("type")
        if not leaves_documents and (bank := await self.banks.with_writes(call.caller, call.bank)):
            await self.documents.clear(call.caller, bank, call)
        return call.reply

    async def _delete_bank(self, call: Call) -> Reply | None:
        await self.documents.delete_bank(call.caller, await self.banks.id_of(call.caller, call.bank), call)
        return call.reply

    async def _get_operation(self, call: Call) -> Reply | None:
        return call.answer(await self.operations.poll(call.caller, call.bank, call.name, call))

    async def _cancel_operation(self, call: Call) -> Reply | None:
        return call.answer(await self.operations.cancel(call.caller, call.bank, call.name, call))

    async def _retry_operation(self, call: Call) -> Reply | None:
        return call.answer(await self.operations.retry(call.caller, call.bank, call.name, call))

    async def _delete_operation(self, call: Call) -> Reply | None:
        return call.answer(await self.operations.delete(call.caller, call.bank, call.name, call))

    async def _stats(self, call: Call) -> Reply | None:
        bank = await self.banks.with_writes(call.caller, call.bank)
        return call.answer(await self.operations.stats(call.caller, bank, call)) if bank else None

    async def _version(self, call: Call) -> Reply:
        try:
            reply = await self.server.ask(headers_to_ask_with(call.request))
        except Unavailable:
            if self.server.last_good is None:
                raise
        else:
            if reply.status < 500 or self.server.last_good is None:
                return reply
        headers = Headers({"content-type": ["application/json"], "x-hindsight-gate": ["remembered"]})
        return Reply(200, self.server.last_good, headers)
