"""A client's delete, made to hold against the drain.

A delete is forwarded first, so that Hindsight judges access, and then removes the caller's queued writes. It cannot
stop an operation that is under way. That operation's writes are only marked as revoked, and whatever they then store
is deleted again: by the drain when the operation ends, or sooner by any request that could see it.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from sqlite3 import Connection

from twisted.internet.task import deferLater

from hsgate.core import Component
from hsgate.drain import consolidation, operations
from hsgate.drain.judge import can_store_nothing_more, shows_lost_acceptance
from hsgate.drain.transports import Transports
from hsgate.errors import StoreUnavailable
from hsgate.hindsight.aliases import Aliases
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.client import Hindsight, KeyRefused
from hsgate.hindsight.http import Forward
from hsgate.hindsight.reports import Status
from hsgate.queue import fates, meta, receipts, rows, tenants
from hsgate.queue.fingerprints import is_stored_by
from hsgate.queue.lifecycle import Change
from hsgate.queue.model import Caller, Json, Operation, Run, Scope
from hsgate.telemetry import logs


@dataclass(frozen=True, slots=True)
class Deletion:
    bank: str
    document: str | None
    caller: str
    up_to: int
    """The number of the last write that it deletes. One that is acknowledged later outlives it."""
    with_receipts: bool


@dataclass(kw_only=True, eq=False)
class Deletes(Component):
    """Carries out a client's delete so that no queued or running write brings the document back.

    `Pipeline` calls it for the delete itself, and `Settlement` when a deleted document's operation ends.
    """

    hindsight: Hindsight
    aliases: Aliases
    banks: Banks
    transports: Transports
    _deleted_again: int = 0
    """A count that rises when a document is deleted again, so that a reader can tell whether it may have seen one."""

    async def load(self) -> None:
        for deletion in await self.database.read(_unfinished):
            await self._remove_writes(deletion, None)

    # A client's deletes. `owners` are the callers whose queued writes go too.

    async def delete_document(
        self, caller: Caller, name: str, document: str, owners: Sequence[str], forward: Forward
    ) -> bool:
        """Delete the stored document and its queued writes. Returns whether it existed."""
        bank, up_to = await self.aliases.id_of(caller, name), await self.database.read(rows.newest_seq)
        async with self.banks.lock(bank):
            stored = await forward()
            queued = await self.database.read(rows.makes_document_exist, bank, document, owners, up_to)
            for owner in owners:
                await self._remove_writes(Deletion(bank, document, owner, up_to, with_receipts=False), caller)
        return stored is not None if queued is None else queued

    async def clear_bank(self, caller: Caller, name: str, owners: Sequence[str], forward: Forward) -> None:
        bank, up_to = await self.aliases.id_of(caller, name), await self.database.read(rows.newest_seq)
        async with self.banks.lock(bank):
            await forward()
            for owner in owners:
                await self._remove_writes(Deletion(bank, None, owner, up_to, with_receipts=False), caller)

    async def delete_bank(self, caller: Caller, name: str, owners: Sequence[str], forward: Forward) -> None:
        """Delete a bank and its queued writes. Hindsight forgets its operations, so their state is read first."""
        bank, up_to = await self.aliases.id_of(caller, name), await self.database.read(rows.newest_seq)
        async with self.banks.lock(bank):
            await self._wait_for_tries_in_transit(bank)
            over = await self._operations_that_are_over(caller, bank)
            await forward()
            self.banks.forget(bank)
            for owner in reversed(owners):  # The caller's own last, since it takes over what the others have sent.
                await self._remove_writes(Deletion(bank, None, owner, up_to, with_receipts=True), caller)
            await self.database.write(tenants.forget, bank, caller.id)
            for operation_id in over:
                if operation := await self.database.read(operations.load, operation_id):
                    await self._drop([run for run in operation.runs if run.revoked])

    async def note_in_fates(self, bank: str, document: str | None, caller: str, up_to: int) -> None:
        """Record that writes which were delivered have now been deleted."""
        with suppress(StoreUnavailable):
            while await self.database.write(fates.note_deleted, bank, document, caller, up_to, self.clock.wall()):
                pass

    async def delete_operation(self, bank: str, forward: Forward) -> Json | None:
        """Forward the delete of an operation. It may be one of the drain's own, and deleting that frees its id."""
        async with self.banks.lock(bank):
            await self._wait_for_tries_in_transit(bank)
            return await forward()

    async def _wait_for_tries_in_transit(self, bank: str) -> None:
        """Wait until no earlier try can arrive. A late one is harmless only while Hindsight remembers its id."""
        seconds = await self.database.read(operations.in_transit_until, bank) - self.clock.seconds()
        if seconds > 0:
            logs.info("delete_waiting", bank=bank, seconds=round(seconds))
            await deferLater(self.clock, seconds)

    async def _operations_that_are_over(self, caller: Caller, bank: str) -> list[str]:
        over = []
        for operation in await self.database.read(operations.in_bank, bank):
            if operation.caller == caller:
                with suppress(KeyRefused):
                    report = await self.transports.poll_and_cancel_retries(operation)
                    if shows_lost_acceptance(operation, report):  # After the delete, nothing would show it.
                        await self.database.write(operations.acknowledge, operation, report)
                    if can_store_nothing_more(operation, report):
                        over.append(operation.id)
        return over

    async def _remove_writes(self, deletion: Deletion, deleter: Caller | None) -> None:
        """Remove a deletion's writes in short transactions. If the gate stops halfway, its next start goes on."""
        await self.database.write(_begin, deletion)
        for group in await self.database.scan(_groups, deletion):
            await self.database.write(_delete, group, deleter, self.clock.wall())
        below = deletion.up_to if deletion.with_receipts else None
        while below:
            below = await self.database.write(receipts.delete_of_bank, deletion.bank, deletion.caller, below)
        await self.database.write(_end, deletion)

    # What lands afterwards.

    @property
    def any_may_land(self) -> bool:
        return bool(self.database.banks_with_revoked)

    async def delete_again(self, operation: Operation, run: Run) -> bool:
        """Delete what a revoked run has stored, and return whether there was anything. The bank must be locked."""
        if not is_stored_by(await self.hindsight.document(operation.caller, run.bank, run.document), run.fingerprint):
            return False
        self._deleted_again += 1  # Before too, in case the reply is lost.
        await self.hindsight.delete_document(operation.caller, run.bank, run.document)
        self._deleted_again += 1
        return True

    async def may_land_in(self, caller: Caller, name: str) -> str | None:
        """The bank's id, if one of its operations has revoked writes. `name` may be an alias."""
        if not (self.any_may_land and name):
            return None
        bank = await self.aliases.id_of(caller, name)
        return bank if bank in self.database.banks_with_revoked else None

    async def delete_what_has_landed(self, caller: Caller, name: str) -> None:
        """Do now what the drain would do at the end of each operation."""
        if bank := await self.may_land_in(caller, name):
            async with self.banks.lock(bank):
                for operation in await self.database.read(operations.in_bank, bank):
                    with suppress(KeyRefused):  # It is the drain's to deal with, and no fault of this request's.
                        await self._delete_what_it_stored(operation)

    async def read_without_deleted(self, caller: Caller, name: str, read: Forward) -> Json | None:
        """Make a read, and make it again until nothing has landed in a deleted document meanwhile."""
        if not await self.may_land_in(caller, name):
            return await read()
        await self.delete_what_has_landed(caller, name)
        while True:
            before = self._deleted_again
            answer = await read()
            await self.delete_what_has_landed(caller, name)
            if self._deleted_again == before:
                return answer

    async def _delete_what_it_stored(self, operation: Operation) -> None:
        if not (revoked := [run for run in operation.runs if run.revoked]):
            return
        report = await self.transports.poll(operation)
        landed = [run for run in revoked if await self.delete_again(operation, run)]
        # Where Hindsight will show no end, the text that has just been deleted was the only sign of the landing.
        if landed and (report.status in (Status.MISSING, Status.STOPPING) or operation.is_noted_as_failed):
            await self._drop(landed)

    async def _drop(self, revoked: Sequence[Run]) -> None:
        await self.database.write(operations.requeue, revoked, self.clock.wall())


def _unfinished(db: Connection) -> list[Deletion]:
    return [Deletion(**saved) for saved in meta.get(db, "deletions", [])]


def _begin(db: Connection, deletion: Deletion) -> None:
    meta.put(db, "deletions", [asdict(each) for each in {*_unfinished(db), deletion}])


def _groups(db: Connection, deletion: Deletion) -> list[list[int]]:
    inside, names = rows.within(Scope(deletion.bank, deletion.document))
    return rows.in_groups(db, f"{inside} AND caller = ? AND seq <= ?", (*names, deletion.caller, deletion.up_to))


def _delete(db: Connection, group: Sequence[int], deleter: Caller | None, now: float) -> None:
    if deleter:  # All that is left to do for a revoked write is to delete again, and its own key may no longer work.
        rows.give_to(db, deleter, rows.numbered(db, group, "operation IS NOT NULL"))
    rows.move(db, rows.numbered(db, group, rows.allowing(Change.DELETE)), Change.DELETE, now)


def _end(db: Connection, deletion: Deletion) -> None:
    if deletion.document is None:
        consolidation.clear(db, deletion.bank, deletion.caller)
    meta.put(db, "deletions", [asdict(each) for each in _unfinished(db) if each != deletion])
