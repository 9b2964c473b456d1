"""What a client is told about the operation id that the gate gave it."""

from dataclasses import dataclass
from sqlite3 import Connection

from hsgate.core.windows import DAY
from hsgate.store import rows

_KEPT_FOR = 7 * DAY
_WORST_FIRST = ("pending", "failed", "completed", "cancelled")


@dataclass(frozen=True, slots=True)
class Receipt:
    status: str
    items_count: int
    created_at: float
    ended_at: float | None
    extraction_errors: int
    document: str | None
    """One that it is still waiting for, if that write has not been superseded."""


def find(db: Connection, receipt: str, bank: str, caller: str) -> Receipt | None:
    found = db.execute(
        """SELECT r.*, w.document FROM receipts r LEFT JOIN writes w ON w.seq = r.seq AND NOT w.dead
           WHERE r.id = ? AND r.bank = ? AND r.caller = ? ORDER BY r.seq""",
        (receipt, bank, caller),
    ).fetchall()
    if not found:
        return None
    status = min((row["status"] for row in found), key=_WORST_FIRST.index)
    return Receipt(
        status,
        found[0]["items_count"],
        found[0]["created_at"],
        None if status == "pending" else max(row["ended_at"] or row["created_at"] for row in found),
        sum(row["extraction_errors"] for row in found),
        next((row["document"] for row in found if row["document"]), None),
    )


def cancel(db: Connection, receipt: str, bank: str, caller: str, now: float) -> bool:
    """Remove a request's writes, if that leaves things exactly as if it had never been sent."""
    writes = db.execute(
        """SELECT w.* FROM receipts r LEFT JOIN writes w ON w.seq = r.seq
           WHERE r.id = ? AND r.bank = ? AND r.caller = ?""",
        (receipt, bank, caller),
    ).fetchall()
    if any(row["seq"] is None or row["dead"] or row["operation"] or row["landed"] or row["ticket"] for row in writes):
        return False
    rows.end(db, writes, "cancelled", now)
    return True


def expire(db: Connection, now: float) -> int:
    return db.execute(
        "DELETE FROM receipts WHERE seq IN (SELECT seq FROM receipts WHERE ended_at < ? LIMIT 10000)",
        (now - _KEPT_FOR,),
    ).rowcount
