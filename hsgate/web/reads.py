"""Reads that show a caller its own queued writes. A handler that returns None leaves the request to the relay."""

from dataclasses import dataclass

from twisted.web.http_headers import Headers

from hsgate.core.callers import Caller
from hsgate.core.overlay import document_after
from hsgate.core.writes import Scope
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.http import Reply, Unavailable
from hsgate.hindsight.server_info import ServerInfo
from hsgate.store import caller_view
from hsgate.store.database import Database
from hsgate.web.exchange import headers_to_ask_with, json_reply, query_of
from hsgate.web.inquiry import Inquiry
from hsgate.web.site import GateRequest


@dataclass(frozen=True)
class Reads:
    database: Database
    banks: Banks
    inquiry: Inquiry
    version: ServerInfo

    async def document(self, request: GateRequest, caller: Caller) -> Reply | None:
        name = request.target.name
        bank = await self.inquiry.occupied_bank(request, caller)
        if bank is None or not await self.database.read(caller_view.holds, Scope(bank, name), caller.id):
            return None
        async with self.banks.lock(bank):
            reply = await self.inquiry.ask(request, "documents", name)
            if not reply.allowed:
                return reply
            writes, operation = await self.database.read(caller_view.document, bank, name, caller.id)
        document = document_after(reply.json() if reply.ok else None, writes, operation)
        return json_reply(document) if document else json_reply({"detail": "Document not found"}, 404)

    async def stats(self, request: GateRequest, caller: Caller) -> Reply | None:
        bank = await self.inquiry.occupied_bank(request, caller)
        if bank is None:
            return None
        reply = await self.inquiry.ask(request, "stats", query=query_of(request))
        if not reply.ok:
            return reply
        stats, queued = reply.json(), await self.database.read(caller_view.count, bank, caller.id)
        stats["pending_operations"] = stats.get("pending_operations", 0) + queued
        if queued and isinstance(by_status := stats.get("operations_by_status"), dict):
            by_status["pending"] = by_status.get("pending", 0) + queued
        return json_reply(stats)

    async def hindsight_version(self, request: GateRequest, caller: Caller) -> Reply:
        try:
            reply = await self.version.ask(headers_to_ask_with(request))
        except Unavailable:
            if self.version.last_good is None:
                raise
        else:
            if reply.status < 500 or self.version.last_good is None:
                return reply
        headers = Headers({"content-type": ["application/json"], "x-hindsight-gate": ["remembered"]})
        return Reply(200, self.version.last_good, headers)
