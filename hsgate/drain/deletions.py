"""A caller's delete of a document or a bank, applied to its queued writes."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from sqlite3 import Connection

from hsgate.drain import pending_consolidations
from hsgate.queue import meta, rows
from hsgate.queue.lifecycle import Change
from hsgate.queue.model import Scope


@dataclass(frozen=True, slots=True)
class Deletion:
    bank: str
    document: str | None
    caller: str
    up_to: int
    """The number of the last write that it deletes."""
    with_receipts: bool


def unfinished(db: Connection) -> list[Deletion]:
    return [Deletion(**saved) for saved in meta.get(db, "deletions", [])]


def begin(db: Connection, deletion: Deletion) -> None:
    meta.put(db, "deletions", [asdict(each) for each in {*unfinished(db), deletion}])


def batches(db: Connection, deletion: Deletion) -> list[list[int]]:
    inside, names = rows.within(Scope(deletion.bank, deletion.document))
    return rows.batches(db, f"{inside} AND caller = ? AND seq <= ?", (*names, deletion.caller, deletion.up_to))


def delete(db: Connection, batch: Sequence[int], now: float) -> None:
    rows.move(db, rows.numbered(db, batch, rows.allowing(Change.DELETE)), Change.DELETE, now)


def end(db: Connection, deletion: Deletion) -> None:
    if deletion.document is None:
        pending_consolidations.clear(db, deletion.bank, deletion.caller)
    meta.put(db, "deletions", [asdict(each) for each in unfinished(db) if each != deletion])
