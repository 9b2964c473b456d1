"""Deletes and patches, carried through to the queue so that the drain does not undo them."""

import json
from dataclasses import dataclass

from twisted.internet.interfaces import IReactorTime

from hsgate.core.callers import Caller
from hsgate.core.text import clean
from hsgate.core.writes import Scope
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.http import Reply
from hsgate.store import caller_view
from hsgate.store.database import Database
from hsgate.web.exchange import json_reply, query_of
from hsgate.web.inquiry import Inquiry
from hsgate.web.site import GateRequest


@dataclass(frozen=True)
class Changes:
    database: Database
    banks: Banks
    inquiry: Inquiry
    clock: IReactorTime

    async def delete_document(self, request: GateRequest, caller: Caller) -> Reply | None:
        name = request.target.name
        bank = await self.inquiry.occupied_bank(request, caller)
        if bank is None or not await self.database.read(caller_view.holds, Scope(bank, name), caller.id):
            return None
        reply, removed = await self._delete(request, caller, Scope(bank, name), "documents", name)
        if reply.absent and removed:
            message = f"Document '{name}' and 0 associated memory units deleted successfully"
            return json_reply({"success": True, "message": message, "document_id": name, "memory_units_deleted": 0})
        return reply

    async def clear_bank(self, request: GateRequest, caller: Caller) -> Reply | None:
        query = query_of(request)
        if dict(query).get("type"):  # Clearing one type of fact leaves the documents.
            return None
        bank = await self.inquiry.occupied_bank(request, caller)
        return None if bank is None else (await self._delete(request, caller, Scope(bank), "memories"))[0]

    async def delete_bank(self, request: GateRequest, caller: Caller) -> Reply | None:
        bank = await self.inquiry.occupied_bank(request, caller)
        return None if bank is None else (await self._delete(request, caller, Scope(bank)))[0]

    async def patch_document(self, request: GateRequest, caller: Caller) -> Reply | None:
        name = request.target.name
        bank = await self.inquiry.occupied_bank(request, caller)
        if bank is None or request.gone:
            return None
        body = request.content.read()
        up_to = await self.database.read(caller_view.newest_seq)
        async with self.banks.lock(bank):
            reply = await self.inquiry.ask(request, "documents", name, body=body)
            if not reply.allowed:
                return reply
            sent = json.loads(body)  # Hindsight has checked it.
            changes = {key: sent[key] for key in ("tags", "observation_scopes") if sent.get(key) is not None}
            changes = json.loads(clean(json.dumps(changes, ensure_ascii=False)))
            queued = await self.database.write(caller_view.patch, bank, name, caller.id, changes, up_to)
        return json_reply({"success": True}) if queued else reply

    async def _delete(self, request: GateRequest, caller: Caller, scope: Scope, *rest: str) -> tuple[Reply, int]:
        up_to = await self.database.read(
            caller_view.newest_seq
        )  # A write acknowledged after the delete came in outlives it.
        async with self.banks.lock(scope.bank):
            reply = await self.inquiry.ask(request, *rest)
            if not reply.allowed:
                return reply, 0
            return reply, await self.database.write(caller_view.delete, scope, caller, up_to, self.clock.seconds())
