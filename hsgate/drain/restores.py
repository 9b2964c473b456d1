"""Keeping a restored backup from undoing deletes: they are logged as they happen, and applied again at a start."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from sqlite3 import Connection, Row

from hsgate.core import Component
from hsgate.drain import ledger, operations
from hsgate.errors import StoreUnavailable
from hsgate.hindsight.client import Hindsight
from hsgate.queue import dead_letters, delete_log, meta, rows, versions
from hsgate.queue.dead_letters import Done
from hsgate.queue.delete_log import Deleted, DeleteLog
from hsgate.queue.lifecycle import Change, WriteState
from hsgate.queue.merge import CHANGED_SINCE_BACKUP
from hsgate.queue.model import Caller, Scope
from hsgate.schedule.controls import Controls
from hsgate.telemetry import logs

_PERHAPS_DELETED = (
    "Another key has deleted a document or a bank of this name since the backup was made, and it may be this one. "
    "To store this write all the same, retry it."
)


@dataclass(kw_only=True, eq=False)
class Restores(Component):
    """Keeps the log of deletes. `Pipeline` adds each delete, and a start applies the log to a restored backup."""

    log: DeleteLog
    controls: Controls
    hindsight: Hindsight

    async def load(self) -> None:
        name = self.log.id()
        is_own_log = name is not None and name == await self.database.read(meta.get, "delete_log")
        if restored := await self.database.read(delete_log.count_restored):
            if name:
                await self._apply(self.log.entries())
            if not is_own_log:
                await self.controls.pause(None, after_restore=True)
                logs.warn("restored_without_deletes", writes=restored)
        if not is_own_log:
            await self._begin_log()

    async def moment(self) -> tuple[float, int]:
        """The time and the newest write's number, which date an entry in the log.

        A delete takes its moment before it is forwarded.
        """
        return self.clock.seconds(), await self.database.read(rows.newest_seq)

    async def note_delete(self, bank: str, document: str | None, caller: str | None, moment: tuple[float, int]) -> None:
        await self._add([Deleted(delete_log.subject_of(bank, document), caller, *moment)])

    async def note_removed_writes(self, subjects: Iterable[str]) -> None:
        """Log writes that the operator has dropped, or that their caller has cancelled."""
        await self._add([Deleted(subject, None, 0, 0) for subject in subjects])

    async def retry(self, group: Sequence[int], key: str | None, *, unprotected: bool) -> Done:
        """Retry set-aside writes.

        A restored write is deleted instead, if its new key shows that a logged delete was of its document. If that
        is unknown, it is set aside again, unless the operator has already been told so.
        """
        retried = await self.database.read(dead_letters.retried_with, group) if key else {}
        restored = [seq for seq, row in retried.items() if row["restored"]]
        entries = await self.offload(lambda: self.log.entries() if self.log.id() else []) if restored else []

        def retry(db: Connection) -> Done:
            now = self.clock.wall()
            done = dead_letters.retry(db, group, key, now, unprotected=unprotected)
            deleted, perhaps = delete_log.covered_by(db, entries, restored)
            writes = rows.numbered(db, deleted, f"{rows.allowing(Change.DELETE)} AND NOT {rows.SET_ASIDE}")
            versions.move(db, writes, Change.DELETE, now)
            superseded = sum(write["state"] == WriteState.SUPERSEDED for write in writes)
            untold = [seq for seq in perhaps if retried[seq]["error"] != _PERHAPS_DELETED]
            again = sum(operations.set_aside_unsent(db, seq, _PERHAPS_DELETED, now) for seq in untold)
            changed = done.changed - (len(writes) - superseded) - again
            return replace(done, changed=changed, left=done.left + again, superseded=done.superseded - superseded)

        return await self.database.write(retry)

    async def set_aside_outdated(self, caller: Caller, bank: str, documents: Sequence[str]) -> bool:
        """Set aside restored writes whose document has changed since the backup, and return whether there were any.

        The drain would do that when their turn came. A recall does it first, so as to show no superseded text.
        """
        any_outdated = False
        for name in documents:
            stored = await self.hindsight.document(caller, bank, name)
            outdated = partial(_outdated, Scope(bank, name), caller, stored.updated_at if stored else 0)
            if await self.database.read(outdated):
                change = partial(_set_aside_all, outdated, self.clock.wall())
                await ledger.set_aside(self.database, bank, name, "newer_content", change)
                any_outdated = True
        return any_outdated

    async def _add(self, entries: Sequence[Deleted]) -> None:
        if entries and not await self.offload(lambda: self.log.add(entries)):
            await self._begin_log()

    async def _begin_log(self) -> None:
        with suppress(StoreUnavailable):  # The ids then differ, which only makes a restore more careful.
            await self.database.write(meta.put, "delete_log", name := self.new_id())
            await self.offload(lambda: self.log.begin(name))

    async def _apply(self, entries: Sequence[Deleted]) -> None:
        deleted, perhaps = await self.database.read(delete_log.covered_by, entries)

        def apply(db: Connection) -> None:
            now = self.clock.wall()
            versions.move(db, rows.numbered(db, deleted, rows.allowing(Change.DELETE)), Change.DELETE, now)
            for seq in perhaps:
                operations.set_aside_unsent(db, seq, _PERHAPS_DELETED, now)

        if deleted or perhaps:
            await self.database.write(apply)
            logs.info("restored_deletes", deleted=len(deleted), set_aside=len(perhaps))


def _outdated(document: Scope, caller: Caller, changed_at: float, db: Connection) -> list[Row]:
    condition = "caller = ? AND restored AND state = ? AND absent_since < ?"
    return rows.select(db, document, condition, caller.id, WriteState.WAITING, changed_at)


def _set_aside_all(outdated: Callable[[Connection], list[Row]], now: float, db: Connection) -> int:
    count = 0
    while writes := outdated(db):  # Setting a replace aside brings back the version before it.
        count += sum(operations.set_aside_overtaken(db, write["seq"], CHANGED_SINCE_BACKUP, now) for write in writes)
    return count
