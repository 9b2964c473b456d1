"""A caller's own writes: reading them back, and following its deletes and patches."""

import json
from dataclasses import dataclass
from sqlite3 import Connection

from hsgate.core.callers import Caller
from hsgate.core.lifecycle import Change
from hsgate.core.writes import Json, Run, Scope, Write
from hsgate.store import operations, pending_consolidations, rows


@dataclass(frozen=True, slots=True)
class Listed:
    document: str
    tags: list[str] | None
    """None if it has been deleted, while an operation may still be writing it."""


def holds(db: Connection, bank: str, name: str, caller: str) -> bool:
    query = "SELECT 1 FROM writes WHERE bank = ? AND document = ? AND caller = ?"
    return db.execute(query, (bank, name, caller)).fetchone() is not None


def document(db: Connection, bank: str, name: str, caller: str) -> tuple[list[Write], Run | None]:
    found = rows.select(db, Scope(bank, name), f"{rows.LIVE} AND caller = ?", caller)
    operation = operations.find(db, bank, name)
    runs = operation.runs if operation and operation.caller.id == caller else ()
    return [rows.load_write(db, row) for row in found], next((run for run in runs if run.document == name), None)


def listing(db: Connection, bank: str, caller: str) -> list[Listed]:
    """The caller's queued documents, the one written last first."""
    found = db.execute(
        f"""SELECT document, tags, {rows.DELETED} AS deleted, max(seq) AS newest FROM writes
            WHERE bank = ? AND {rows.LIVE} AND caller = ? GROUP BY document ORDER BY newest DESC""",
        (bank, caller),
    )
    return [Listed(row["document"], None if row["deleted"] else json.loads(row["tags"])) for row in found]


def count(db: Connection, bank: str, caller: str) -> int:
    query = f"SELECT total(writes) FROM counters WHERE bank = ? AND caller = ? AND {rows.LIVE}"
    return int(db.execute(query, (bank, caller)).fetchone()[0])


def newest_seq(db: Connection) -> int:
    return int(db.execute("SELECT coalesce(max(seq), 0) FROM writes").fetchone()[0])


def delete(db: Connection, scope: Scope, caller: Caller, up_to: int, now: float) -> int:
    """Remove what was accepted before the delete."""
    writes = rows.select(db, scope, f"caller = ? AND seq <= ? AND {rows.allowing(Change.DELETE)}", caller.id, up_to)
    rows.move(db, writes, Change.DELETE, now)
    if scope.bank and scope.document is None:
        pending_consolidations.clear(db, scope.bank, caller)
    return len(writes)


def patch(db: Connection, bank: str, name: str, caller: str, changes: Json, up_to: int) -> bool:
    """Returns whether the document is among the caller's live writes."""
    chosen = f"caller = ? AND seq <= ? AND NOT {rows.DELETED}"
    writes = rows.select(db, Scope(bank, name), chosen, caller, up_to)
    text, merged = json.dumps(changes), "json_patch(coalesce(patch, '{}'), ?1)"
    db.executemany(
        f"UPDATE writes SET patch = {merged}, tags = coalesce(json_extract(?1, '$.tags'), tags) WHERE seq = ?2",
        [(text, row["seq"]) for row in writes],
    )
    db.executemany(
        f"UPDATE runs SET patch = {merged} WHERE operation = ?2 AND document = ?3",
        {(text, row["operation"], name) for row in writes},
    )
    return bool(rows.select(db, Scope(bank, name), f"{chosen} AND {rows.LIVE}", caller, up_to))


def credentials(db: Connection, bank: str, caller: str) -> Caller | None:
    """Those of a write that is still to reach the bank."""
    query = f"SELECT caller, headers FROM writes WHERE bank = ? AND caller = ? AND {rows.LIVE} AND NOT {rows.DELETED}"
    row = db.execute(query, (bank, caller)).fetchone()
    return rows.caller_of(row) if row else None


def rename_bank(db: Connection, alias: str, bank: str, caller: str) -> None:
    """File under the bank's own id what was accepted under an alias while Hindsight could not be asked."""
    moved = rows.select(db, Scope(alias), "caller = ?", caller)
    for table in ("writes", "receipts"):
        db.execute(f"UPDATE {table} SET bank = ? WHERE bank = ? AND caller = ?", (bank, alias, caller))
    db.executemany("UPDATE runs SET bank = ? WHERE operation = ?", {(bank, row["operation"]) for row in moved})
    rows.recount(db, moved)
    rows.recount(db, rows.select(db, Scope(bank), "caller = ?", caller))
