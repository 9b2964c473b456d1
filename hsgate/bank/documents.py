"""Reading and patching documents, so that the drain never undoes a change or hides a write."""

import json
from dataclasses import dataclass

from hsgate.bank import caller_view
from hsgate.bank.caller_view import QueuedDocument
from hsgate.bank.order import Order
from hsgate.core import Component
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.http import Forward
from hsgate.hindsight.monitor import Monitor
from hsgate.queue import rows
from hsgate.queue.model import Caller, Json
from hsgate.queue.text import clean

_LARGE = 64 << 10


@dataclass(frozen=True, slots=True)
class Read:
    document: Json | None


@dataclass(kw_only=True, eq=False)
class Documents(Component):
    """Reads and patches a document that has queued writes. `Pipeline` calls it for a client's GET or PATCH."""

    banks: Banks
    monitor: Monitor
    order: Order

    async def get(self, caller: Caller, bank: str, document: str, forward: Forward) -> Read | None:
        """The document with the caller's queued writes applied, or None if the caller has none to it."""
        protections = (await self.banks.find(caller, bank)).settings.protections
        has_forwarded = False
        while True:
            changes, queued = self.database.changes, await self._queued(caller, bank, document)
            if not queued.writes:  # Any answer that Hindsight has given so far is from before they were delivered.
                return Read(await forward()) if has_forwarded else None
            protection = queued.protection(protections)
            if protection.screens_secrets or queued.has_upload:
                await self.order.deliver(caller, bank, [document])  # Only Hindsight knows what it would show.
                return Read(await forward())
            if read := await self._apply(caller, bank, document, queued, changes, forward):
                if read.document and not protection.stores_text:
                    return Read(read.document | {"original_text": None})
                return read
            has_forwarded = True

    async def overlay(self, caller: Caller, bank: str, document: str, read: Forward) -> Json | None:
        """The document with its queued writes applied, even where its bank would hide their text."""
        while True:
            changes, queued = self.database.changes, await self._queued(caller, bank, document)
            if done := await self._apply(caller, bank, document, queued, changes, read):
                return done.document

    async def _queued(self, caller: Caller, bank: str, document: str) -> QueuedDocument:
        return await self.database.scan(caller_view.document, bank, document, caller.id)

    async def _apply(
        self, caller: Caller, bank: str, document: str, queued: QueuedDocument, changes: int, read: Forward
    ) -> Read | None:
        """Read the stored document and apply `queued`, with no lock. None if the drain has moved it on meanwhile."""
        stored = await read()
        if changes != self.database.changes:  # An operation is committed before it is sent.
            progress = await self.database.read(caller_view.progress, bank, document, caller.id)
            if progress != queued.progress:
                return None
        release = self.monitor.capabilities
        if queued.size + len((stored or {}).get("original_text") or "") <= _LARGE:
            return Read(queued.applied_to(stored, release))
        return Read(await self.offload(lambda: queued.applied_to(stored, release)))

    async def patch(self, caller: Caller, bank: str, document: str, body: bytes, forward: Forward) -> bool:
        """Patch the stored document and its queued writes. Returns whether the document exists."""
        scoped = b"observation_scopes" in body  # An upload cannot carry them.
        if scoped and await self.database.read(caller_view.has_upload, bank, document, caller.id):
            await self.order.deliver(caller, bank, [document])
        up_to = await self.database.read(rows.newest_seq)
        async with self.banks.lock(bank):
            stored = await forward()
            sent = json.loads(body)  # Hindsight has checked it.
            changes = {key: sent[key] for key in ("tags", "observation_scopes") if sent.get(key) is not None}
            changes = json.loads(clean(json.dumps(changes, ensure_ascii=False)))
            queued = await self.database.write(
                caller_view.patch, bank, document, caller.id, changes, up_to, self.clock.wall()
            )
        return stored is not None if queued is None else queued
