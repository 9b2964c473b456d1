"""Reading, patching and deleting documents, so that the drain never undoes a change or hides a write."""

import json
from dataclasses import dataclass

from hsgate.bank import caller_view
from hsgate.bank.order import Order
from hsgate.clock import Clock
from hsgate.drain.deletes import Deletes
from hsgate.hindsight.aliases import Aliases
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.client import despite_deadlock
from hsgate.hindsight.http import Forward
from hsgate.queue import rows
from hsgate.queue.database import Database
from hsgate.queue.model import Caller, Json
from hsgate.queue.text import clean


@dataclass(frozen=True, kw_only=True)
class Documents:
    database: Database
    aliases: Aliases
    banks: Banks
    deletes: Deletes
    order: Order
    clock: Clock

    @property
    def any_revoked(self) -> bool:
        return bool(self.database.banks_with_revoked)

    async def get(self, caller: Caller, bank: str, document: str, forward: Forward) -> Json | None:
        screened = (await self.banks.find(caller, bank)).settings.screens_secrets
        if screened or await self.database.read(caller_view.has_upload, bank, document, caller.id):
            await self.order.deliver(caller, bank, [document])  # Only Hindsight knows what it would show.
            return await self._without_deleted(bank, forward)
        return await self.overlay(caller, bank, document, forward)

    async def overlay(self, caller: Caller, bank: str, document: str, read: Forward) -> Json | None:
        """It takes no lock, but reads again if the drain has moved the document on meanwhile."""
        progress = await self.database.read(caller_view.progress, bank, document, caller.id)
        while True:
            stored, before = await read(), progress
            progress, shown = await self.database.scan(caller_view.document, bank, document, caller.id, stored)
            if progress == before:
                return shown

    async def hide_deleted(self, caller: Caller, name: str, read: Forward | None) -> None:
        """Before any request, remove what operations have stored in documents that were deleted meanwhile.

        If there may be more to come and the request is a `read`, this makes it too, until it has seen none.
        """
        if self.any_revoked and (bank := await self.aliases.id_of(caller, name)) in self.database.banks_with_revoked:
            await (self._without_deleted(bank, read) if read else self.deletes.delete_what_has_landed(bank))

    async def read(self, caller: Caller, name: str, read: Forward) -> Json | None:
        """As `hide_deleted`, for a read that must be made in any case."""
        return await (
            self._without_deleted(await self.aliases.id_of(caller, name), read) if self.any_revoked else read()
        )

    async def _without_deleted(self, bank: str, read: Forward) -> Json | None:
        await self.deletes.delete_what_has_landed(bank)
        return await self.deletes.read_without_deleted(bank, read)

    async def patch(self, caller: Caller, bank: str, document: str, body: bytes, forward: Forward) -> bool:
        """Returns whether the document exists."""
        scoped = b"observation_scopes" in body  # An upload cannot carry them.
        if scoped and await self.database.read(caller_view.has_upload, bank, document, caller.id):
            await self.order.deliver(caller, bank, [document])
        up_to = await self.database.read(rows.newest_seq)
        async with self.banks.lock(bank):
            stored = await despite_deadlock(forward)
            sent = json.loads(body)  # Hindsight has checked it.
            changes = {key: sent[key] for key in ("tags", "observation_scopes") if sent.get(key) is not None}
            changes = json.loads(clean(json.dumps(changes, ensure_ascii=False)))
            queued = await self.database.write(caller_view.patch, bank, document, caller.id, changes, up_to)
        return stored is not None if queued is None else queued

    async def delete(self, caller: Caller, bank: str, document: str, forward: Forward) -> bool:
        return await self.deletes.delete_document(caller, bank, document, forward)

    async def clear(self, caller: Caller, name: str, fact_type: str | None, forward: Forward) -> None:
        """It calls `forward` only if the queue has a part in it. Clearing one type of fact leaves the documents."""
        if fact_type:
            await self.order.deliver(caller, name, [] if fact_type == "observation" else None)
        elif bank := await self.order.overlaid(caller, name):
            await self.deletes.clear_bank(caller, bank, forward)

    async def delete_bank(self, caller: Caller, name: str, forward: Forward) -> None:
        bank = await self.order.overlaid(caller, name) or await self.aliases.id_of(caller, name)
        await self.deletes.delete_bank(caller, bank, forward)
