"""Reading, patching and deleting documents, so that the drain never undoes a change or hides a write."""

import json
from dataclasses import asdict, dataclass

from hsgate.bank import caller_view
from hsgate.bank.order import Order
from hsgate.clock import Clock
from hsgate.drain import deletions
from hsgate.drain.deletes import Revocations
from hsgate.drain.deletions import Deletion
from hsgate.drain.failures import is_deadlock
from hsgate.drain.resends import Resends
from hsgate.hindsight.aliases import Aliases
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.http import Forward, Refused
from hsgate.queue import receipts, rows
from hsgate.queue.database import Database
from hsgate.queue.model import Caller, Json, Scope
from hsgate.queue.text import clean

_REPEATS_AFTER_DEADLOCK = 3


@dataclass(frozen=True, kw_only=True)
class Documents:
    database: Database
    aliases: Aliases
    banks: Banks
    revocations: Revocations
    resends: Resends
    order: Order
    clock: Clock

    @property
    def any_revoked(self) -> bool:
        return bool(self.database.banks_with_revoked)

    async def load(self) -> None:
        for deletion in await self.database.read(deletions.unfinished):
            await self._carry_out(deletion)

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
            await (self._without_deleted(bank, read) if read else self.revocations.enforce(bank))

    async def read(self, caller: Caller, name: str, read: Forward) -> Json | None:
        """As `hide_deleted`, for a read that must be made in any case."""
        return await (
            self._without_deleted(await self.aliases.id_of(caller, name), read) if self.any_revoked else read()
        )

    async def _without_deleted(self, bank: str, read: Forward) -> Json | None:
        await self.revocations.enforce(bank)
        while True:
            before = self.revocations.enforced
            answer = await read()
            await self.revocations.enforce(bank)
            if self.revocations.enforced == before:
                return answer

    async def patch(self, caller: Caller, bank: str, document: str, body: bytes, forward: Forward) -> bool:
        """Returns whether the document exists."""
        scoped = b"observation_scopes" in body  # An upload cannot carry them.
        if scoped and await self.database.read(caller_view.has_upload, bank, document, caller.id):
            await self.order.deliver(caller, bank, [document])
        up_to = await self.database.read(rows.newest_seq)
        async with self.banks.lock(bank):
            stored = await _despite_deadlock(forward)
            sent = json.loads(body)  # Hindsight has checked it.
            changes = {key: sent[key] for key in ("tags", "observation_scopes") if sent.get(key) is not None}
            changes = json.loads(clean(json.dumps(changes, ensure_ascii=False)))
            queued = await self.database.write(caller_view.patch, bank, document, caller.id, changes, up_to)
        return stored is not None if queued is None else queued

    async def delete(self, caller: Caller, bank: str, document: str, forward: Forward) -> bool:
        """Returns whether the document existed."""
        deletion = await self._deletion(caller, Scope(bank, document))
        async with self.banks.lock(bank):
            stored = await _despite_deadlock(forward)
            queued = await self.database.read(caller_view.exists, bank, document, caller.id, deletion.up_to)
            await self._carry_out(deletion)
        return stored is not None if queued is None else queued

    async def clear(self, caller: Caller, name: str, fact_type: str | None, forward: Forward) -> None:
        """It calls `forward` only if the queue has a part in it. Clearing one type of fact leaves the documents."""
        if fact_type:
            await self.order.deliver(caller, name, [] if fact_type == "observation" else None)
        elif bank := await self.order.overlaid(caller, name):
            deletion = await self._deletion(caller, Scope(bank))
            async with self.banks.lock(bank):
                await _despite_deadlock(forward)
                await self._carry_out(deletion)

    async def delete_bank(self, caller: Caller, name: str, forward: Forward) -> None:
        bank = await self.order.overlaid(caller, name) or await self.aliases.id_of(caller, name)
        deletion = await self._deletion(caller, Scope(bank), with_receipts=True)
        async with self.banks.lock(bank):
            # Hindsight forgets the bank's operations, which frees their ids and leaves no sign that one is over.
            await self.resends.wait_until_none_in_transit()
            ended = await self.revocations.ended_operations(caller, bank)
            await _despite_deadlock(forward)
            self.banks.forget(bank)
            await self._carry_out(deletion)
            await self.revocations.discard(ended)

    async def _deletion(self, caller: Caller, scope: Scope, *, with_receipts: bool = False) -> Deletion:
        """A write that is acknowledged from now on outlives the delete."""
        up_to = await self.database.read(rows.newest_seq)
        return Deletion(**asdict(scope), caller=caller.id, up_to=up_to, with_receipts=with_receipts)

    async def _carry_out(self, deletion: Deletion) -> None:
        """In short transactions, between which retains go on. If the gate stops halfway, its next start goes on."""
        await self.database.write(deletions.begin, deletion)
        for batch in await self.database.scan(deletions.batches, deletion):
            await self.database.write(deletions.delete, batch, self.clock.wall())
        below = deletion.up_to if deletion.with_receipts else None
        while below:
            below = await self.database.write(receipts.delete_of_bank, deletion.bank, deletion.caller, below)
        await self.database.write(deletions.end, deletion)


async def _despite_deadlock(change: Forward) -> Json | None:
    """Hindsight's database may roll a change back in favour of the drain's own operation."""
    for _ in range(_REPEATS_AFTER_DEADLOCK):
        try:
            return await change()
        except Refused as refusal:
            if not is_deadlock(refusal.reply.body.decode(errors="replace")):
                raise
    return await change()
