"""A caller's own writes: reading them back, and following its deletes and patches."""

import json
from dataclasses import dataclass
from sqlite3 import Connection

from hsgate.core.callers import Caller
from hsgate.core.writes import Json, Operation, Scope, Write
from hsgate.store import pending_consolidations, rows

_REVOKED = "coalesce(operation IN (SELECT id FROM operations WHERE revoked), 0)"


@dataclass(frozen=True, slots=True)
class Listed:
    document: str
    tags: list[str] | None
    """None if it has been deleted, while an operation may still be writing it."""


def holds(db: Connection, scope: Scope, caller: str) -> bool:
    condition, parameters = rows.within(scope)
    found = db.execute(f"SELECT 1 FROM writes WHERE {condition} AND caller = ? LIMIT 1", (*parameters, caller))
    return found.fetchone() is not None


def document(db: Connection, bank: str, name: str, caller: str) -> tuple[list[Write], Operation | None]:
    found = db.execute(
        "SELECT * FROM writes WHERE bank = ? AND document = ? AND dead = 0 AND caller = ? ORDER BY seq",
        (bank, name, caller),
    ).fetchall()
    operation = rows.open_operation(db, bank, name)
    return [
        rows.load_write(db, row) for row in found
    ], operation if operation and operation.caller.id == caller else None


def listing(db: Connection, bank: str, caller: str) -> list[Listed]:
    """The caller's queued documents, the one written last first."""
    found = db.execute(
        f"""SELECT document, tags, {_REVOKED} AS revoked, max(seq) AS newest FROM writes
            WHERE bank = ? AND dead = 0 AND caller = ? GROUP BY document ORDER BY newest DESC""",
        (bank, caller),
    )
    return [Listed(row["document"], None if row["revoked"] else json.loads(row["tags"])) for row in found]


def count(db: Connection, bank: str, caller: str) -> int:
    row = db.execute("SELECT live FROM tallies WHERE bank = ? AND caller = ?", (bank, caller)).fetchone()
    return int(row[0]) if row else 0


def newest_seq(db: Connection) -> int:
    return int(db.execute("SELECT coalesce(max(seq), 0) FROM writes").fetchone()[0])


def delete(db: Connection, scope: Scope, caller: Caller, up_to: int, now: float) -> int:
    """Remove what was accepted before the delete. What Hindsight may have is marked, to be deleted when it lands."""
    condition, parameters = rows.within(scope)
    writes = db.execute(
        f"""SELECT seq, bank, document, ticket, operation, dead FROM writes
            WHERE {condition} AND caller = ? AND seq <= ? AND NOT {_REVOKED}""",
        (*parameters, caller.id, up_to),
    ).fetchall()
    sent = [row for row in writes if row["operation"] and not row["dead"]]
    db.executemany("UPDATE operations SET revoked = 1 WHERE id = ?", {(row["operation"],) for row in sent})
    rows.set_receipts(db, sent, "cancelled", now)
    rows.end(db, [row for row in writes if row["dead"] or not row["operation"]], "cancelled", now)
    if scope.bank and scope.document is None:
        pending_consolidations.clear(db, scope.bank, caller)
    return len(writes)


def patch(db: Connection, bank: str, name: str, caller: str, changes: Json, up_to: int) -> bool:
    """Returns whether the document is among the caller's live writes."""
    writes = db.execute(
        f"""SELECT seq, operation, dead FROM writes
            WHERE bank = ? AND document = ? AND caller = ? AND seq <= ? AND NOT {_REVOKED}""",
        (bank, name, caller, up_to),
    ).fetchall()
    text = json.dumps(changes)
    merged = "json_patch(coalesce(patch, '{}'), ?1)"
    db.executemany(
        f"UPDATE writes SET patch = {merged}, tags = coalesce(json_extract(?1, '$.tags'), tags) WHERE seq = ?2",
        [(text, row["seq"]) for row in writes],
    )
    db.executemany(
        f"UPDATE operations SET patch = {merged} WHERE id = ?2", {(text, row["operation"]) for row in writes}
    )
    return any(not row["dead"] for row in writes)


def credentials(db: Connection, bank: str, caller: str) -> Caller | None:
    """Those of a write that is still to reach the bank."""
    row = db.execute(
        f"""SELECT caller, headers FROM writes
            WHERE bank = ? AND caller = ? AND dead = 0 AND NOT {_REVOKED} LIMIT 1""",
        (bank, caller),
    ).fetchone()
    return rows.caller_of(row) if row else None


def rename_bank(db: Connection, alias: str, bank: str, caller: str) -> None:
    """File under the bank's own id what was accepted under an alias while Hindsight could not be asked."""
    where = "WHERE bank = ?2 AND caller = ?3"
    moved = db.execute(f"SELECT bank, document, operation FROM writes {where}", (bank, alias, caller)).fetchall()
    if not moved:
        return
    for table in ("writes", "receipts"):
        db.execute(f"UPDATE {table} SET bank = ?1 {where}", (bank, alias, caller))
    db.executemany("UPDATE operations SET bank = ? WHERE id = ?", {(bank, row["operation"]) for row in moved})
    rows.refresh(db, moved)
    rows.refresh(
        db, db.execute("SELECT bank, document FROM writes WHERE bank = ? AND caller = ?", (bank, caller)).fetchall()
    )
