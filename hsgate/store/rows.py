"""Steps that many transactions share: reading writes, ending them, and keeping `documents` in step."""

import json
from collections.abc import Iterable, Sequence
from sqlite3 import Connection, Row
from typing import Any

from hsgate.core.callers import Caller
from hsgate.core.writes import Fingerprint, Mode, Operation, Scope, Shape, Write, patched


def caller_of(row: Row) -> Caller:
    return Caller(row["caller"], tuple((name, value) for name, value in json.loads(row["headers"])))


def load_write(db: Connection, row: Row) -> Write:
    body = json.loads(db.execute("SELECT body FROM bodies WHERE seq = ?", (row["seq"],)).fetchone()[0])
    return Write(
        seq=row["seq"],
        bank=row["bank"],
        document=row["document"],
        caller=caller_of(row),
        shape=Shape(row["shape"]),
        mode=Mode(row["mode"]),
        body=patched(body, json.loads(row["patch"])) if row["patch"] else body,
        accepted_at=row["accepted_at"],
        traceparent=row["traceparent"],
        attempts=row["attempts"],
        operation=row["operation"],
        landed=Fingerprint(**json.loads(row["landed"])) if row["landed"] else None,
        overtaken=Mode(row["overtaken"]) if row["overtaken"] else None,
        absent_since=row["absent_since"],
        restored=bool(row["restored"]),
    )


def open_operation(db: Connection, bank: str, document: str) -> Operation | None:
    row = db.execute(
        """SELECT o.*, w.caller, w.headers, w.shape FROM operations o CROSS JOIN writes w ON w.operation = o.id
           WHERE o.bank = ? AND o.document = ? AND NOT w.dead ORDER BY o.watched DESC, o.rowid LIMIT 1""",
        (bank, document),
    ).fetchone()
    if row is None:
        return None
    return Operation(
        id=row["id"],
        bank=bank,
        document=document,
        caller=caller_of(row),
        shape=Shape(row["shape"]),
        fingerprint=Fingerprint(**json.loads(row["fingerprint"])),
        opened_at=row["opened_at"],
        acknowledged=bool(row["acknowledged"]),
        overdue=bool(row["overdue"]),
        unsure_since=row["unsure_since"],
        revoked=bool(row["revoked"]),
        patch=json.loads(row["patch"]) if row["patch"] else None,
    )


def within(scope: Scope) -> tuple[str, tuple[str, ...]]:
    """A condition on `bank` and `document`, and its parameters."""
    if scope.bank is None:
        return "1", ()
    if scope.document is None:
        return "bank = ?", (scope.bank,)
    return "bank = ? AND document = ?", (scope.bank, scope.document)


def set_receipts(db: Connection, writes: Iterable[Row], status: str, ended_at: float | None, errors: int = 0) -> None:
    """A receipt that has already ended for good stays as it is."""
    db.executemany(
        """UPDATE receipts SET status = ?, ended_at = ?, extraction_errors = ?
           WHERE (seq = ? OR ticket = ?) AND +ended_at IS NULL""",
        [(status, ended_at, errors, write["seq"], write["ticket"]) for write in writes],
    )


def end(db: Connection, writes: Sequence[Row], status: str, now: float, errors: int = 0) -> None:
    set_receipts(db, writes, status, now, errors)
    db.executemany("DELETE FROM writes WHERE seq = ?", [(write["seq"],) for write in writes])
    refresh(db, writes)


def refresh(db: Connection, writes: Iterable[Row], *, keep_place: bool = False) -> None:
    """Recount the documents of these writes. A document's backoff lasts as long as its first write does."""
    for key in {(write["bank"], write["document"]) for write in writes}:
        old = db.execute("SELECT * FROM documents WHERE bank = ? AND document = ?", key).fetchone()
        new = db.execute(
            """SELECT min(seq) AS place, min(seq) AS first_seq, bank, document, count(*) AS writes, sum(size) AS size,
                      min(accepted_at) AS first_at, max(accepted_at) AS last_at, max(urgent) AS urgent
               FROM writes WHERE bank = ? AND document = ? AND dead = 0""",
            key,
        ).fetchone()
        db.execute("DELETE FROM documents WHERE bank = ? AND document = ?", key)
        if not new["writes"]:
            continue
        kept: tuple[str, ...] = ()
        if old and old["first_seq"] == new["first_seq"]:
            kept = ("place", "first_at", "not_before", "failures", "max_run")
        elif old and keep_place:
            kept = ("place", "first_at")
        row = dict(new) | {column: old[column] for column in kept}
        db.execute(f"INSERT INTO documents ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", [*row.values()])


def meta(db: Connection, name: str, default: Any = None) -> Any:
    row = db.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
    return json.loads(row[0]) if row else default


def set_meta(db: Connection, name: str, value: object) -> None:
    db.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))


def add_savings(db: Connection, **amounts: int) -> None:
    savings = meta(db, "savings", {})
    set_meta(db, "savings", savings | {name: savings.get(name, 0) + amount for name, amount in amounts.items()})
