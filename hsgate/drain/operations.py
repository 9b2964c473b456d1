"""An operation's life in the queue, from the commit before it is sent to the commit after it ends."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from math import inf
from sqlite3 import Connection, Row

from hsgate.drain import history
from hsgate.drain.failures import BackOff, Narrow, SetAside
from hsgate.queue import lifecycle, meta, rows, versions
from hsgate.queue.lifecycle import Change, OperationState, WriteState
from hsgate.queue.model import Fingerprint, Json, Kind, Mode, Operation, Run, Scope, Write

_BYTES_READ_PER_TOKEN = 64  # Counts each write's envelope too. It only bounds what is read to form a run.
_LARGEST_FOLDED_REPLACE = 16 << 20
_DOCUMENT = "bank = ? AND document = ?"


def find(db: Connection, bank: str, document: str) -> Operation | None:
    """The operation that holds live writes of the document."""
    row = db.execute(
        f"""SELECT id FROM runs r CROSS JOIN operations o ON id = r.operation WHERE {_DOCUMENT}
            AND EXISTS (SELECT 1 FROM writes w WHERE operation = id AND document = r.document AND w.{rows.LIVE})
            ORDER BY polled DESC, o.rowid""",
        (bank, document),
    ).fetchone()
    return load(db, row["id"]) if row else None


def load(db: Connection, operation: str) -> Operation | None:
    writes = rows.select(db, Scope(), f"operation = ? AND {rows.LIVE}", operation)
    if not writes:
        return None
    runs, by_document = [], dict[str, list[Row]]()
    for write in writes:
        by_document.setdefault(write["document"], []).append(write)
    for run in db.execute(
        "SELECT r.*, failures FROM runs r JOIN documents USING (bank, document) WHERE operation = ? ORDER BY r.rowid",
        (operation,),
    ):
        if own := by_document.get(run["document"]):
            runs.append(
                Run(
                    *(operation, run["bank"], run["document"], Fingerprint(**json.loads(run["fingerprint"]))),
                    writes=len(own),
                    size=sum(write["size"] for write in own),
                    attempts=own[0]["attempts"],
                    failures=run["failures"],
                    repair=bool(own[0]["landed"]),
                    revoked=own[0]["state"] == WriteState.REVOKED,
                    patch=json.loads(run["patch"]) if run["patch"] else None,
                )
            )
    row, last = db.execute("SELECT * FROM operations WHERE id = ?", (operation,)).fetchone(), writes[-1]
    kind = Kind.BATCH if row["batch"] else Kind(last["kind"])
    return Operation(
        *(operation, kind, last["bank"], rows.caller_of(last), tuple(runs), row["opened_at"]),
        traceparent=last["traceparent"],
        state=OperationState(row["state"]),
        in_doubt_since=row["in_doubt_since"],
        error=last["error"] or "",
        remote=json.loads(row["remote"]),
    )


def in_bank(db: Connection, bank: str) -> list[Operation]:
    names = db.execute("SELECT DISTINCT operation FROM runs WHERE bank = ?", (bank,)).fetchall()
    return [operation for (name,) in names if (operation := load(db, name))]


def stuck(db: Connection, limit: int = -1) -> list[Operation]:
    """Those that the drain has moved on from, and that hold their documents."""
    names = db.execute(
        f"SELECT id FROM operations WHERE NOT polled AND {rows.STUCK} ORDER BY rowid LIMIT ?", (limit,)
    ).fetchall()
    return [operation for (name,) in names if (operation := load(db, name))]


def first_writes(db: Connection, bank: str, document: str, max_append_tokens: int) -> list[Write]:
    """As many of a document's first writes as could be in its next run."""
    narrowed = db.execute(f"SELECT max_run FROM documents WHERE {_DOCUMENT}", (bank, document)).fetchone()
    found = db.execute(
        f"SELECT * FROM writes WHERE {_DOCUMENT} AND {rows.LIVE} ORDER BY seq LIMIT ?",
        (bank, document, (narrowed and narrowed[0]) or -1),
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


def writes_of(db: Connection, run: Run) -> list[Write]:
    return [rows.load_write(db, row) for row in _rows_of(db, run)]


def begin(db: Connection, operation: Operation, writes: Sequence[Write], unchanged: Sequence[Write]) -> bool:
    """Commit the operation, unless any of its writes has been superseded or removed since it was read.

    `unchanged` are writes that came back to the live queue and found their document as they had left it.
    """
    if len(found := rows.numbered(db, [write.seq for write in writes], rows.allowing(Change.SUBMIT))) < len(writes):
        return False
    db.execute(
        "INSERT INTO operations (id, batch, opened_at) VALUES (?, ?, ?) ON CONFLICT (id) DO UPDATE SET polled = 1",
        (operation.id, operation.kind is Kind.BATCH, operation.opened_at),
    )
    db.executemany(
        """INSERT INTO runs (operation, bank, document, fingerprint) VALUES (?, ?, ?, ?)
           ON CONFLICT (operation, document) DO UPDATE SET fingerprint = excluded.fingerprint""",
        [(run.operation, run.bank, run.document, _json(run.fingerprint)) for run in operation.runs],
    )
    db.executemany("UPDATE writes SET operation = ? WHERE seq = ?", [(operation.id, write.seq) for write in writes])
    rows.move(db, found, Change.SUBMIT, operation.opened_at)
    db.executemany(  # From here on, changes to the document are the queue's own.
        f"UPDATE writes SET absent_since = NULL, restored = 0 WHERE {_DOCUMENT} AND {rows.LIVE} AND absent_since >= ?",
        [(write.bank, write.document, write.absent_since) for write in unchanged],
    )
    return True


def acknowledge(db: Connection, operation: Operation, size: int) -> None:
    db.execute("UPDATE operations SET polled = 1, size = ? WHERE id = ?", (size, operation.id))
    _advance(db, operation, Change.ACKNOWLEDGE)


def note_remote(db: Connection, operation: Operation, remote: Json) -> None:
    db.execute("UPDATE operations SET remote = ? WHERE id = ?", (json.dumps(remote), operation.id))


def mark_in_doubt(db: Connection, operation: Operation, now: float, changed_at: float | None) -> None:
    """`changed_at` is that of Hindsight's record, if it has one."""
    db.execute("UPDATE operations SET in_doubt_since = coalesce(in_doubt_since, ?) WHERE id = ?", (now, operation.id))
    if changed_at:
        note_remote(db, operation, operation.remote | {"changed_at": changed_at})
    _advance(db, operation, Change.DOUBT)


def renew_doubt(db: Connection, operation: Operation, now: float, changed_at: float | None) -> None:
    db.execute("UPDATE operations SET in_doubt_since = ? WHERE id = ?", (now, operation.id))
    note_remote(db, operation, operation.remote | {"changed_at": changed_at, "ran_again": True})


def release(db: Connection, operation: Operation) -> None:
    """Nothing more of it can land, so the drain may settle it at once."""
    db.execute("UPDATE operations SET polled = 1, in_doubt_since = ? WHERE id = ?", (-inf, operation.id))
    _advance(db, operation, Change.DOUBT)


def abandon(db: Connection, operation: Operation, error: str) -> None:
    db.execute("UPDATE writes SET error = ? WHERE operation = ?", (error, operation.id))
    _advance(db, operation, Change.ABANDON)


def postpone(db: Connection, bank: str, document: str, until: float, *, overdue: bool = False) -> None:
    """Leave a document until later, with any operation that it has open and that operation's other documents."""
    operation, documents = _stop_polling(db, bank, document)
    db.executemany(f"UPDATE documents SET not_before = ? WHERE {_DOCUMENT}", [(until, bank, d) for d in documents])
    if operation and overdue:
        _advance(db, operation, Change.TIME_OUT)


def refuse_key(db: Connection, bank: str, document: str, caller: str, reason: str, now: float) -> int:
    writes = [
        write
        for name in _stop_polling(db, bank, document)[1]
        for write in rows.select(db, Scope(bank, name), f"{rows.allowing(Change.REFUSE_KEY)} AND caller = ?", caller)
    ]
    return _set_aside(db, writes, Change.REFUSE_KEY, reason, now)


def requeue(db: Connection, run: Run, now: float) -> None:
    """For a run that has ended through no fault of its own."""
    db.execute(f"UPDATE documents SET not_before = NULL WHERE {_DOCUMENT}", (run.bank, run.document))
    withdraw(db, [run], now)


def withdraw(db: Connection, runs: Sequence[Run], now: float) -> None:
    """Only for an operation that cannot land any more."""
    versions.move(db, [write for run in runs for write in _rows_of(db, run)], Change.WITHDRAW, now)


def deliver(db: Connection, run: Run, now: float, extraction_errors: int, carrier: str | None) -> int:
    """Returns the size of the run's writes."""
    writes = _rows_of(db, run)
    first, key = writes[0], (run.bank, run.document)
    superseded = rows.select(
        db, Scope(*key), "state = ? AND caller = ? AND seq < ?", WriteState.SUPERSEDED, first["caller"], first["seq"]
    )
    db.execute(
        f"UPDATE writes SET overtaken = iif(overtaken = 'replace', overtaken, ?) WHERE {_DOCUMENT} AND seq < ?",
        (first["mode"], *key, first["seq"]),
    )
    db.execute(  # To a later write that is set aside, this is older content and no reason to hold back a retry.
        f"UPDATE writes SET absent_since = ? WHERE {_DOCUMENT} AND seq > ? AND {rows.SET_ASIDE} AND NOT restored",
        (now, *key, writes[-1]["seq"]),
    )
    ended = [*superseded, *writes]
    db.executemany(
        "UPDATE receipts SET extraction_errors = ?, carrier = ? WHERE seq = ? OR supersede_group = ?",
        [(extraction_errors, carrier, row["seq"], row["supersede_group"]) for row in ended],
    )
    count, size = rows.totals(ended)
    request = db.execute("SELECT size FROM operations WHERE id = ?", (run.operation,)).fetchone()[0]
    db.execute("UPDATE operations SET size = NULL WHERE id = ?", (run.operation,))
    meta.add_savings(
        db, writes=count, bytes_accepted=size, operations=request is not None, bytes_submitted=request or 0
    )
    meta.put(db, "last_drain", now)
    history.add(db, delivered=count)
    rows.move(db, ended, Change.DELIVER, now)
    return sum(int(write["size"]) for write in writes)


def require_repair(db: Connection, run: Run, now: float) -> None:
    _update(db, run, "landed = ?", _json(run.fingerprint))
    db.execute(f"UPDATE documents SET max_run = NULL WHERE {_DOCUMENT}", (run.bank, run.document))
    requeue(db, run, now)


def fail(db: Connection, run: Run, error: str, choice: Narrow | BackOff | SetAside, now: float) -> None:
    spent = choice.spends_attempt if isinstance(choice, BackOff) else isinstance(choice, SetAside)
    _update(db, run, "error = ?, attempts = attempts + ?", error, spent)
    history.add(db, failures=1)
    match choice:
        case SetAside():
            return give_up(db, run, error, now)
        case Narrow(max_run):
            db.execute(f"UPDATE documents SET max_run = ? WHERE {_DOCUMENT}", (max_run, run.bank, run.document))
        case BackOff(until):
            db.execute(
                f"UPDATE documents SET failures = failures + 1, not_before = ? WHERE {_DOCUMENT}",
                (until, run.bank, run.document),
            )
    return withdraw(db, [run], now)


def give_up(db: Connection, run: Run, reason: str, now: float) -> None:
    _set_aside(db, _rows_of(db, run), Change.GIVE_UP, reason, now)


def hold_back(db: Connection, write: Write, reason: str, now: float) -> None:
    """Set aside a write that would overwrite newer content. It is marked as overtaken, so a retry stops here too."""
    db.execute("UPDATE writes SET overtaken = coalesce(overtaken, 'append') WHERE seq = ?", (write.seq,))
    found = rows.select(db, Scope(), f"seq = ? AND {rows.allowing(Change.GIVE_UP)}", write.seq)
    _set_aside(db, found, Change.GIVE_UP, reason, now)


def _stop_polling(db: Connection, bank: str, document: str) -> tuple[Operation | None, list[str]]:
    """Returns the document's operation, and the documents that are affected."""
    if (operation := find(db, bank, document)) is None:
        return None, [document]
    db.execute("UPDATE operations SET polled = 0 WHERE id = ?", (operation.id,))
    return operation, [run.document for run in operation.runs]


def _set_aside(db: Connection, writes: Sequence[Row], change: Change, reason: str, now: float) -> int:
    db.executemany(
        "UPDATE writes SET error = ?, absent_since = coalesce(absent_since, ?) WHERE seq = ?",
        [(reason, now, write["seq"]) for write in writes],
    )
    history.add(db, set_aside=len(writes))
    versions.move(db, writes, change, now)
    return len(writes)


def _advance(db: Connection, operation: Operation, change: Change) -> None:
    for (state,) in db.execute("SELECT state FROM operations WHERE id = ?", (operation.id,)).fetchall():
        if lifecycle.allows(OperationState(state), change):
            after = lifecycle.after(OperationState(state), change)
            db.execute("UPDATE operations SET state = ? WHERE id = ?", (after, operation.id))


def _update(db: Connection, run: Run, assignments: str, *values: object) -> None:
    query = f"UPDATE writes SET {assignments} WHERE operation = ? AND document = ?"
    db.execute(query, (*values, run.operation, run.document))


def _rows_of(db: Connection, run: Run) -> list[Row]:
    return rows.select(db, Scope(), "operation = ? AND document = ?", run.operation, run.document)


def _json(fingerprint: Fingerprint) -> str:
    return json.dumps(asdict(fingerprint))
