"""Reading, patching and deleting documents, so that the drain never undoes a change or hides a write."""

import json
from dataclasses import dataclass

from twisted.internet.interfaces import IReactorTime

from hsgate.core.callers import Caller
from hsgate.core.overlay import document_after
from hsgate.core.text import clean
from hsgate.core.writes import Json, Scope
from hsgate.hindsight.banks import Banks
from hsgate.memory import Forward
from hsgate.store import caller_view
from hsgate.store.database import Database


@dataclass(frozen=True, kw_only=True)
class Documents:
    database: Database
    banks: Banks
    clock: IReactorTime

    async def bank_holding(self, caller: Caller, name: str, document: str) -> str | None:
        """The id of the bank called `name`, if the caller has writes to the document queued in it."""
        if not (bank := await self.banks.with_writes(caller, name)):
            return None
        return bank if await self.database.read(caller_view.holds, bank, document, caller.id) else None

    async def get(self, caller: Caller, bank: str, document: str, forward: Forward) -> Json | None:
        async with self.banks.lock(bank):
            stored = await forward()
            return document_after(stored, *await self.database.read(caller_view.document, bank, document, caller.id))

    async def patch(self, caller: Caller, bank: str, document: str, body: bytes, forward: Forward) -> bool:
        """Returns whether the document is queued."""
        up_to = await self.database.read(caller_view.newest_seq)
        async with self.banks.lock(bank):
            await forward()
            sent = json.loads(body)  # Hindsight has checked it.
            changes = {key: sent[key] for key in ("tags", "observation_scopes") if sent.get(key) is not None}
            changes = json.loads(clean(json.dumps(changes, ensure_ascii=False)))
            return await self.database.write(caller_view.patch, bank, document, caller.id, changes, up_to)

    async def delete(self, caller: Caller, scope: Scope, forward: Forward) -> bool:
        """A document, or all of a bank's. Returns whether anything was queued."""
        up_to = await self.database.read(caller_view.newest_seq)  # A write acknowledged after this outlives the delete.
        async with self.banks.lock(scope.bank):
            await forward()
            return bool(await self.database.write(caller_view.delete, scope, caller, up_to, self.clock.seconds()))
