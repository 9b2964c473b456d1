"""What became of each write that has left the queue. The record has names and numbers, and none of the write's text."""

from collections.abc import Mapping
from enum import StrEnum, auto
from sqlite3 import Connection, Row

from hsgate.queue.lifecycle import DELETED, Change, WriteState
from hsgate.times import DAY

KEPT_DAYS = 8
_ROWS_AT_ONCE = 5000


class Fate(StrEnum):
    DELIVERED = auto()
    SUPERSEDED = auto()
    DELETED = auto()
    """A client has deleted the write's document or bank, before or after the delivery."""
    CANCELLED = auto()
    DROPPED = auto()


_BY_CHANGE = {
    Change.DELIVER: Fate.DELIVERED,
    Change.ABSORB: Fate.SUPERSEDED,
    Change.DELETE: Fate.DELETED,
    Change.CANCEL: Fate.CANCELLED,
    Change.DROP: Fate.DROPPED,
}


def record(db: Connection, write: Row, change: Change, now: float) -> None:
    """Record the change that takes a write out of the queue."""
    fate = Fate.DELETED if write["state"] in DELETED else _BY_CHANGE[change]
    if write["state"] == WriteState.SUPERSEDED and fate in (Fate.DELIVERED, Fate.SUPERSEDED):
        fate, now = Fate.SUPERSEDED, write["changed_at"] or now
    kept = [write[name] for name in ("seq", "bank", "document", "caller", "mode", "size", "accepted_at", "operation")]
    db.execute("INSERT OR REPLACE INTO fates VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, NULL, NULL)", (*kept, fate, now))


def note_new_facts(db: Connection, bank: str, document: str, operation: str, count: int) -> None:
    query = "UPDATE fates SET new_facts = ? WHERE bank = ? AND document = ? AND operation = ?"
    db.execute(query, (count, bank, document, operation))


def note_document_facts(db: Connection, bank: str, operation: str, counts: Mapping[str, int]) -> None:
    query = "UPDATE fates SET document_facts = ? WHERE bank = ? AND document = ? AND operation = ?"
    db.executemany(query, [(count, bank, document, operation) for document, count in counts.items()])


def note_deleted(db: Connection, bank: str, document: str | None, caller: str, up_to: int, now: float) -> int:
    """Change the fate of a caller's delivered writes to "deleted". Returns how many; call it until that is 0."""
    inside, names = ("bank = ?", [bank]) if document is None else ("bank = ? AND document = ?", [bank, document])
    return db.execute(
        f"""UPDATE fates SET fate = ?, changed_at = ? WHERE seq IN (
                SELECT seq FROM fates WHERE {inside} AND caller = ? AND fate = ? AND seq <= ?
                LIMIT {_ROWS_AT_ONCE})""",
        (Fate.DELETED, now, *names, caller, Fate.DELIVERED, up_to),
    ).rowcount


def expire(db: Connection, now: float) -> int:
    """Delete some old fates, and return how many."""
    query = f"DELETE FROM fates WHERE seq IN (SELECT seq FROM fates WHERE changed_at < ? LIMIT {_ROWS_AT_ONCE})"
    return db.execute(query, (now - KEPT_DAYS * DAY,)).rowcount
