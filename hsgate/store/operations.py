"""An operation's life in the queue, from the commit before it is sent to the commit after it ends."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from sqlite3 import Connection, Row

from hsgate.core.drain_settings import DrainSettings
from hsgate.core.writes import Fingerprint, Mode, Operation, Write
from hsgate.store import pending_consolidations, rows

_BYTES_READ_PER_TOKEN = 64  # Counts each write's envelope too. It only bounds what is read to form a run.
_LARGEST_FOLDED_REPLACE = 16 << 20


def first_writes(db: Connection, bank: str, document: str, max_append_tokens: int) -> list[Write]:
    """As many of a document's first writes as could be in its next run."""
    key = (bank, document)
    narrowed = db.execute("SELECT max_run FROM documents WHERE bank = ? AND document = ?", key).fetchone()
    found = db.execute(
        "SELECT * FROM writes WHERE bank = ? AND document = ? AND dead = 0 ORDER BY seq LIMIT ?",
        (*key, (narrowed and narrowed[0]) or -1),
    )
    writes: list[Write] = []
    budget = 0
    for row in found:
        if not writes:
            appends = row["mode"] == Mode.APPEND
            budget = max_append_tokens * _BYTES_READ_PER_TOKEN if appends else _LARGEST_FOLDED_REPLACE
        elif row["operation"] or (row["size"] > budget and not row["landed"]):
            break
        else:
            budget -= row["size"]
        writes.append(rows.load_write(db, row))
    found.close()
    return writes


def writes_of(db: Connection, operation: Operation) -> list[Write]:
    return [rows.load_write(db, row) for row in _rows_of(db, operation)]


def begin(db: Connection, operation: Operation, run: Sequence[Write], *, moved_on: bool) -> bool:
    """Commit the operation, unless a replace has superseded its writes since they were read."""
    seqs = [(write.seq,) for write in run]
    if not all(db.execute("SELECT 1 FROM writes WHERE seq = ? AND dead = 0", seq).fetchone() for seq in seqs):
        return False
    key = (operation.bank, operation.document)
    db.execute(
        """INSERT INTO operations (id, bank, document, fingerprint, opened_at) VALUES (?, ?, ?, ?, ?)
           ON CONFLICT (id) DO UPDATE SET fingerprint = excluded.fingerprint, watched = 1""",
        (operation.id, *key, _json(operation.fingerprint), operation.opened_at),
    )
    db.executemany("UPDATE writes SET operation = ? WHERE seq = ?", [(operation.id, *seq) for seq in seqs])
    if run[0].absent_since is not None and not moved_on:  # From here on, changes to the document are the queue's own.
        db.execute(
            """UPDATE writes SET absent_since = NULL, restored = 0
               WHERE bank = ? AND document = ? AND dead = 0 AND absent_since >= ?""",
            (*key, run[0].absent_since),
        )
    return True


def acknowledge(db: Connection, operation: Operation, size: int) -> None:
    rows.add_savings(db, operations=1, bytes_submitted=size)
    db.execute("UPDATE operations SET acknowledged = 1, watched = 1 WHERE id = ?", (operation.id,))


def mark_in_doubt(db: Connection, operation: Operation, now: float) -> None:
    db.execute("UPDATE operations SET unsure_since = ? WHERE id = ?", (now, operation.id))


def postpone(db: Connection, bank: str, document: str, until: float, *, overdue: bool = False) -> None:
    """Leave a document, and any operation that it has open, until later."""
    key = (bank, document)
    db.execute("UPDATE documents SET not_before = ? WHERE bank = ? AND document = ?", (until, *key))
    db.execute(
        "UPDATE operations SET watched = 0, overdue = overdue OR ? WHERE bank = ? AND document = ?", (overdue, *key)
    )


def withdraw(db: Connection, operation: Operation) -> None:
    """Give its writes back to the queue. Only for an operation that cannot land any more."""
    db.execute("UPDATE writes SET operation = NULL WHERE operation = ?", (operation.id,))
    db.execute("DELETE FROM operations WHERE id = ?", (operation.id,))


def withdraw_unsent(db: Connection, operation: Operation, now: float) -> None:
    if db.execute("SELECT 1 FROM operations WHERE id = ? AND revoked", (operation.id,)).fetchone():
        discard(db, operation, now)
    else:
        withdraw(db, operation)


def traceparent(db: Connection, operation: Operation) -> str | None:
    return next((row["traceparent"] for row in reversed(_rows_of(db, operation))), None)


def deliver(db: Connection, operation: Operation, now: float, extraction_errors: int, *, consolidate: bool) -> int:
    writes = _rows_of(db, operation)
    db.execute(
        """UPDATE writes SET overtaken = CASE overtaken WHEN 'replace' THEN overtaken ELSE ? END
           WHERE bank = ? AND document = ? AND seq < ?""",
        (writes[0]["mode"], operation.bank, operation.document, writes[0]["seq"]),
    )
    size = sum(write["size"] for write in writes)
    rows.add_savings(db, writes=len(writes), bytes_accepted=size)
    rows.set_meta(db, "last_drain", now)
    if consolidate:
        pending_consolidations.owe(db, operation.bank, operation.caller, size, now)
    rows.end(db, writes, "completed", now, extraction_errors)
    return len(writes)


def discard(db: Connection, operation: Operation, now: float) -> None:
    rows.end(db, _rows_of(db, operation), "cancelled", now)


def owe_repair(db: Connection, operation: Operation) -> None:
    db.execute("UPDATE writes SET landed = ? WHERE operation = ?", (_json(operation.fingerprint), operation.id))
    db.execute(
        "UPDATE documents SET max_run = NULL WHERE bank = ? AND document = ?", (operation.bank, operation.document)
    )
    withdraw(db, operation)


def fail(db: Connection, operation: Operation, error: str, now: float, drain: DrainSettings, *, blamed: bool) -> int:
    """Narrow a failed run, back off, or set it aside. Returns the number of writes set aside."""
    writes = _rows_of(db, operation)
    key = (operation.bank, operation.document)
    narrows = blamed and len(writes) > 1 and not writes[0]["landed"]
    spends = blamed and not narrows
    db.execute(
        "UPDATE writes SET error = ?, attempts = attempts + ? WHERE operation = ?", (error, spends, operation.id)
    )
    withdraw(db, operation)
    if narrows:
        db.execute("UPDATE documents SET max_run = ? WHERE bank = ? AND document = ?", (len(writes) // 2, *key))
    elif spends and writes[0]["attempts"] + 1 >= drain.max_attempts:
        return _set_aside(db, writes, error, now)
    else:
        failures = db.execute("SELECT failures + 1 FROM documents WHERE bank = ? AND document = ?", key).fetchone()[0]
        db.execute(
            "UPDATE documents SET failures = ?, not_before = ? WHERE bank = ? AND document = ?",
            (failures, now + drain.retry_wait(failures), *key),
        )
    return 0


def give_up(db: Connection, operation: Operation, reason: str, now: float) -> int:
    writes = _rows_of(db, operation)
    withdraw(db, operation)
    return _set_aside(db, writes, reason, now)


def hold_back(db: Connection, write: Write, reason: str, now: float) -> int:
    """Set aside a write that would overwrite newer content. It goes on knowing that, whatever the clocks say."""
    found = db.execute("SELECT * FROM writes WHERE seq = ?", (write.seq,)).fetchall()
    db.execute("UPDATE writes SET overtaken = coalesce(overtaken, 'append') WHERE seq = ?", (write.seq,))
    return _set_aside(db, found, reason, now)


def refuse_key(db: Connection, bank: str, document: str, caller: str, reason: str, now: float) -> int:
    """An open operation stays with its writes, so that a retry finds out what became of it."""
    writes = db.execute(
        "SELECT * FROM writes WHERE bank = ? AND document = ? AND dead = 0 AND caller = ?", (bank, document, caller)
    ).fetchall()
    return _set_aside(db, writes, reason, now)


def _set_aside(db: Connection, writes: Sequence[Row], reason: str, now: float) -> int:
    db.executemany(
        "UPDATE writes SET dead = 1, error = ?, absent_since = coalesce(absent_since, ?) WHERE seq = ?",
        [(reason, now, write["seq"]) for write in writes],
    )
    db.executemany("UPDATE operations SET watched = 0 WHERE id = ?", {(write["operation"],) for write in writes})
    rows.set_receipts(db, writes, "failed", None)
    rows.refresh(db, writes)
    return len(writes)


def _rows_of(db: Connection, operation: Operation) -> list[Row]:
    return db.execute("SELECT * FROM writes WHERE operation = ? ORDER BY seq", (operation.id,)).fetchall()


def _json(fingerprint: Fingerprint) -> str:
    return json.dumps(asdict(fingerprint))
