"""What a client is told about the operation id that the gate gave it."""

from dataclasses import dataclass
from sqlite3 import Connection

from hsgate.core.lifecycle import Change
from hsgate.core.windows import DAY
from hsgate.store import rows

_KEPT_FOR = 7 * DAY
_WORST_FIRST = ("pending", "failed", "completed", "cancelled")


@dataclass(frozen=True, slots=True)
class Receipt:
    id: str
    bank: str
    status: str
    items_count: int
    created_at: float
    ended_at: float | None
    extraction_errors: int
    document: str | None
    """One that it is still waiting for, if that write has not been superseded."""


def find(db: Connection, receipt: str, bank: str, caller: str) -> Receipt | None:
    found = db.execute(
        f"""SELECT r.*, w.document FROM receipts r LEFT JOIN writes w ON w.seq = r.seq AND {rows.LIVE}
           WHERE r.id = ? AND r.bank = ? AND r.caller = ? ORDER BY r.seq""",
        (receipt, bank, caller),
    ).fetchall()
    if not found:
        return None
    status = min((row["status"] for row in found), key=_WORST_FIRST.index)
    return Receipt(
        *(receipt, bank, status),
        found[0]["items_count"],
        found[0]["created_at"],
        None if status == "pending" else max(row["ended_at"] or row["created_at"] for row in found),
        sum(row["extraction_errors"] for row in found),
        next((row["document"] for row in found if row["document"]), None),
    )


def cancel(db: Connection, receipt: str, bank: str, caller: str, now: float) -> bool:
    """Remove a request's writes, if that leaves things exactly as if it had never been sent."""
    writes = db.execute(
        f"""SELECT w.* FROM receipts r LEFT JOIN writes w ON w.seq = r.seq AND {rows.allowing(Change.CANCEL)}
           WHERE r.id = ? AND r.bank = ? AND r.caller = ?""",
        (receipt, bank, caller),
    ).fetchall()
    if any(row["seq"] is None or row["supersede_group"] for row in writes):
        return False
    rows.move(db, writes, Change.CANCEL, now)
    return True


def expire(db: Connection, now: float) -> int:
    return db.execute(
        "DELETE FROM receipts WHERE seq IN (SELECT seq FROM receipts WHERE ended_at < ? LIMIT 10000)",
        (now - _KEPT_FOR,),
    ).rowcount
