"""Reading and patching documents, so that the drain never undoes a change or hides a write."""

import json
from dataclasses import dataclass

from hsgate.bank import caller_view
from hsgate.bank.order import Order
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
    banks: Banks
    order: Order

    async def get(self, caller: Caller, bank: str, document: str, forward: Forward) -> Json | None:
        protections = (await self.banks.find(caller, bank)).settings.protections
        applied = await self.database.read(caller_view.protection, bank, document, caller.id, protections)
        if applied.screens_secrets or await self.database.read(caller_view.has_upload, bank, document, caller.id):
            await self.order.deliver(caller, bank, [document])  # Only Hindsight knows what it would show.
            return await forward()
        shown = await self.overlay(caller, bank, document, forward)
        if protections.by_strategy:
            later = await self.database.read(caller_view.protection, bank, document, caller.id, protections)
            if applied.shows_text and not later.shows_text:  # A write under another strategy has come meanwhile.
                return await self.get(caller, bank, document, forward)
        return shown | {"original_text": None} if shown and not applied.stores_text else shown

    async def overlay(self, caller: Caller, bank: str, document: str, read: Forward) -> Json | None:
        """It takes no lock, but reads again if the drain has moved the document on meanwhile."""
        progress = await self.database.read(caller_view.progress, bank, document, caller.id)
        while True:
            stored, before = await read(), progress
            progress, shown = await self.database.scan(caller_view.document, bank, document, caller.id, stored)
            if progress == before:
                return shown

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
