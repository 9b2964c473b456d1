"""Banks that are to be consolidated. One bank's name may stand for several tenants, so each caller has its own.

A key leaves the disk with the last write that was made with it, so none is saved here. Format 1 did save them.
"""

from dataclasses import dataclass
from sqlite3 import Connection

from hsgate.queue import rows
from hsgate.queue.model import Caller


@dataclass(frozen=True, slots=True)
class Consolidation:
    bank: str
    caller: Caller
    operation: str | None
    failures: int


def add(db: Connection, bank: str, caller: Caller, size: int, now: float) -> None:
    db.execute(
        """INSERT INTO pending_consolidations (bank, caller, headers, size, first_at, last_at)
           VALUES (?, ?, '[]', ?, ?, ?)
           ON CONFLICT (bank, caller) DO UPDATE
           SET size = size + excluded.size, last_at = excluded.last_at, headers = '[]'""",
        (bank, caller.id, size, now, now),
    )


def next_in(db: Connection, bank: str) -> Consolidation | None:
    row = db.execute(
        "SELECT * FROM pending_consolidations WHERE bank = ? ORDER BY operation IS NULL, not_before LIMIT 1", (bank,)
    ).fetchone()
    return Consolidation(bank, rows.caller_of(row), row["operation"], row["failures"]) if row else None


def begin(db: Connection, pending: Consolidation, operation: str) -> None:
    db.execute(
        "UPDATE pending_consolidations SET operation = ? WHERE bank = ? AND caller = ?",
        (operation, pending.bank, pending.caller.id),
    )


def postpone(db: Connection, pending: Consolidation, until: float) -> None:
    db.execute(
        """UPDATE pending_consolidations SET operation = NULL, not_before = ?, failures = failures + 1
           WHERE bank = ? AND caller = ?""",
        (until, pending.bank, pending.caller.id),
    )


def clear(db: Connection, bank: str, caller: str) -> None:
    db.execute("DELETE FROM pending_consolidations WHERE bank = ? AND caller = ?", (bank, caller))
