"""What a client is told about the operation id that the gate gave it."""

from dataclasses import asdict, dataclass
from sqlite3 import Connection, Row

from hsgate.queue import rows, versions
from hsgate.queue.lifecycle import Change
from hsgate.queue.tenants import same_bank
from hsgate.times import DAY

_KEPT_AT_LEAST = 7 * DAY
_ROWS_AT_ONCE = 5000
_WORST_FIRST = ("pending", "failed", "completed", "cancelled")
_OWN = f"r.id = :id AND r.bank = :bank AND {same_bank('r.bank', 'r.caller', ':caller')}"
"""A condition on a caller's own receipt. An id belongs to its bank, and outlives the key that it came with."""


@dataclass(frozen=True, slots=True)
class Receipt:
    id: str
    bank: str
    caller: str
    status: str
    items_count: int
    created_at: float
    ended_at: float | None
    extraction_errors: int
    document: str | None
    """A document that it is still waiting for, if that write has not been superseded."""
    remote_id: str | None
    """The operation under which Hindsight knows it, once all of it has been delivered."""
    uploaded: str | None
    """The document, if it is an upload."""


def find(db: Connection, receipt: str, bank: str, caller: str) -> Receipt | None:
    found = db.execute(
        f"""SELECT r.*, w.document FROM receipts r LEFT JOIN writes w ON w.seq = r.seq AND {rows.LIVE}
            WHERE {_OWN} ORDER BY r.seq""",
        {"id": receipt, "bank": bank, "caller": caller},
    ).fetchall()
    if not found:
        return None
    status = min((row["status"] for row in found), key=_WORST_FIRST.index)
    return Receipt(
        receipt,
        bank,
        caller,
        status,
        found[0]["items_count"],
        found[0]["created_at"],
        ended_at=None if status == "pending" else max(row["ended_at"] or row["created_at"] for row in found),
        extraction_errors=sum(row["extraction_errors"] for row in found),
        document=next((row["document"] for row in found if row["document"]), None),
        remote_id=found[-1]["remote_id"] if status == "completed" else None,
        uploaded=found[0]["uploaded"],
    )


def cancel(db: Connection, receipt: Receipt, now: float) -> list[Row]:
    """Remove and return a request's writes, if that leaves things exactly as if it had never been sent."""
    writes = db.execute(
        f"""SELECT w.* FROM receipts r LEFT JOIN writes w ON w.seq = r.seq AND {rows.allowing(Change.CANCEL)}
            WHERE {_OWN}""",
        asdict(receipt),
    ).fetchall()
    # One that has been tried may have been stored in part.
    if not writes or any(row["seq"] is None or row["supersede_group"] or row["error"] for row in writes):
        return []
    versions.move(db, writes, Change.CANCEL, now)
    return writes


def set_aside_writes(db: Connection, receipt: Receipt, *, own_only: bool) -> list[int]:
    """The set-aside writes for which a receipt shows `failed`: its own, and any replace that has superseded them."""
    found = db.execute(
        f"""SELECT DISTINCT w.seq FROM receipts r JOIN writes w
            ON (w.seq = r.seq OR (NOT :own_only AND w.supersede_group = r.supersede_group)) AND {rows.SET_ASIDE}
            WHERE {_OWN}""",
        asdict(receipt) | {"own_only": own_only},
    )
    return [row[0] for row in found]


def delete(db: Connection, receipt: Receipt) -> None:
    db.execute(f"DELETE FROM receipts AS r WHERE {_OWN}", asdict(receipt))


def delete_of_bank(db: Connection, bank: str, caller: str, up_to: int) -> int | None:
    """Delete one group of a caller's receipts for a bank, from number `up_to` downwards.

    Returns the `up_to` for the next call, or None if no receipts are left to examine.
    """
    below = db.execute(
        "SELECT seq FROM receipts WHERE seq <= ? ORDER BY seq DESC LIMIT 1 OFFSET ?", (up_to, _ROWS_AT_ONCE)
    ).fetchone()
    db.execute(
        "DELETE FROM receipts WHERE seq > ? AND seq <= ? AND bank = ? AND caller = ?",
        (below[0] if below else 0, up_to, bank, caller),
    )
    return below[0] if below else None


def expire(db: Connection, now: float, kept: int) -> int:
    """Delete one group of old receipts, and return how many. The newest `kept` receipts stay, as do the last week's."""
    return db.execute(
        f"""DELETE FROM receipts WHERE seq IN (
                SELECT seq FROM receipts WHERE seq <= (SELECT max(seq) FROM receipts) - ? AND +ended_at < ?
                LIMIT {_ROWS_AT_ONCE})""",
        (kept, now - _KEPT_AT_LEAST),
    ).rowcount
