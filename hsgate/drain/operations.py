"""An operation's life in the queue, from the commit before it is sent to the commit after it ends."""

import json
from collections.abc import Sequence
from math import inf
from sqlite3 import Connection, Row

from hsgate.drain.failures import BackOff, Narrow, SetAside
from hsgate.drain.ledger import PRESENT_PERIOD, Entry
from hsgate.hindsight.reports import Report
from hsgate.queue import meta, rows, versions
from hsgate.queue.lifecycle import Change, OperationState, WriteState
from hsgate.queue.model import Fingerprint, Kind, Mode, Operation, Run, Scope, Write
from hsgate.queue.tenants import may_be_same_bank

_BYTES_READ_PER_TOKEN = 64  # Counts each write's envelope too. It only bounds what is read to form a run.
_LARGEST_FOLDED_REPLACE = 16 << 20
_DOCUMENT = "bank = ? AND document = ?"
_IN_DOUBT = f"{rows.STOPPED} AND state != '{OperationState.RELEASED}'"


def find(db: Connection, bank: str, document: str) -> Operation | None:
    """The open operation that carries writes of the document. If a retry has made that two, the newer operation."""
    row = db.execute(
        f"""SELECT id FROM runs r CROSS JOIN operations o ON id = r.operation WHERE r.bank = ? AND r.document = ?
            AND EXISTS (SELECT 1 FROM writes w WHERE operation = id AND document = r.document AND w.{rows.LIVE})
            ORDER BY o.rowid DESC""",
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
                    operation=operation,
                    bank=run["bank"],
                    document=run["document"],
                    fingerprint=Fingerprint(**json.loads(run["fingerprint"])),
                    writes=len(own),
                    size=sum(write["size"] for write in own),
                    attempts=own[0]["attempts"],
                    failures=run["failures"],
                    repair=bool(own[0]["landed"]),
                    revoked=own[0]["state"] == WriteState.REVOKED,
                    patch=json.loads(run["patch"]) if run["patch"] else None,
                )
            )
    row = db.execute("SELECT * FROM operations WHERE id = ?", (operation,)).fetchone()
    # A revoked write may have been handed to whoever deleted it, whose key must send nothing else.
    last = next((write for write in reversed(writes) if write["state"] != WriteState.REVOKED), writes[-1])
    return Operation(
        id=operation,
        kind=Kind(row["kind"]),
        bank=row["bank"],
        caller=rows.caller_of(last),
        runs=tuple(runs),
        opened_at=row["opened_at"],
        traceparent=last["traceparent"],
        is_batch=bool(row["is_batch"]),
        state=OperationState(row["state"]),
        may_land_until=row["may_land_until"],
        error=last["error"] or "",
        remote_id=row["remote_id"],
        record_changed_at=row["record_changed_at"],
        latest_upload=row["latest_upload"],
        period=row["period"],
    )


def in_transit_until(db: Connection, bank: str) -> float:
    """Until when an earlier try at one of the bank's operations may still arrive."""
    query = f"SELECT coalesce(max(may_land_until), 0) FROM operations WHERE bank = ? AND NOT {rows.STOPPED}"
    return float(db.execute(query, (bank,)).fetchone()[0])


def in_bank(db: Connection, bank: str) -> list[Operation]:
    names = db.execute("SELECT DISTINCT operation FROM runs WHERE bank = ?", (bank,)).fetchall()
    return [operation for (name,) in names if (operation := load(db, name))]


def blocking(db: Connection) -> list[Operation]:
    """The postponed operations that keep their documents from going on."""
    names = db.execute(f"SELECT id FROM operations WHERE {rows.BLOCKING} ORDER BY rowid").fetchall()
    return [operation for (name,) in names if (operation := load(db, name))]


def first_writes(db: Connection, bank: str, document: str, max_append_tokens: int) -> list[Write]:
    """As many of a document's first writes as could be in its next run."""
    narrowed = db.execute(f"SELECT max_run FROM documents WHERE {_DOCUMENT}", (bank, document)).fetchone()
    found = db.execute(
        f"""SELECT * FROM writes w WHERE {_DOCUMENT} AND {rows.LIVE}
            AND NOT {rows.is_behind_a_refused_key("w.bank", "w.document", "w.seq", "w.caller")} ORDER BY seq LIMIT ?""",
        (bank, document, narrowed[0] if narrowed and narrowed[0] else -1),
    )
    writes: list[Write] = []
    budget = 0
    for row in found:
        if not writes:
            appends = row["mode"] == Mode.APPEND
            budget = max_append_tokens * _BYTES_READ_PER_TOKEN if appends else _LARGEST_FOLDED_REPLACE
        elif row["operation"] or row["caller"] != writes[0].caller.id or (row["size"] > budget and not row["landed"]):
            break
        else:
            budget -= row["size"]
        writes.append(rows.load_write(db, row))
    found.close()
    return writes


def writes_of(db: Connection, run: Run) -> list[Write]:
    return [rows.load_write(db, row) for row in _rows_of(db, run)]


def version_on_trial(db: Connection, run: Run) -> Write | None:
    """The run's only write, if that is an earlier version of a set-aside text, sent to find how much can be stored."""
    own = _rows_of(db, run)
    is_on_trial = len(own) == 1 and versions.up_to_a_failed_one(db, own[0]["seq"]) is not None
    return rows.load_write(db, own[0]) if is_on_trial else None


def begin(db: Connection, operation: Operation, writes: Sequence[Write], unchanged: Sequence[Write]) -> bool:
    """Commit the operation, unless any of its writes has been superseded or removed since it was read.

    `unchanged` are writes that came back to the live queue and found their document as they had left it.
    """
    if len(found := rows.numbered(db, [write.seq for write in writes], rows.allowing(Change.SUBMIT))) < len(writes):
        return False
    if not rows.move_operation(db, operation.id, Change.RESEND, may_land_until=operation.may_land_until):
        _insert(db, operation)
    db.executemany(
        """INSERT INTO runs (operation, bank, document, fingerprint) VALUES (?, ?, ?, ?)
           ON CONFLICT (operation, document) DO UPDATE SET fingerprint = excluded.fingerprint""",
        [(run.operation, run.bank, run.document, run.fingerprint.as_text()) for run in operation.runs],
    )
    db.executemany("UPDATE writes SET operation = ? WHERE seq = ?", [(operation.id, write.seq) for write in writes])
    rows.move(db, found, Change.SUBMIT, operation.opened_at)
    _resume(db, operation)
    db.executemany(  # From here on, changes to the document are the queue's own.
        f"UPDATE writes SET absent_since = NULL, restored = 0 WHERE {_DOCUMENT} AND {rows.LIVE} AND absent_since >= ?",
        [(write.bank, write.document, write.absent_since) for write in unchanged],
    )
    return True


def acknowledge(db: Connection, operation: Operation, report: Report) -> None:
    """Record that Hindsight has accepted an operation. The drain and a client's delete may both learn of that."""
    query = "SELECT 1 FROM operations WHERE id = ? AND state = ?"
    if not db.execute(query, (operation.id, OperationState.PREPARED)).fetchone():
        return
    rows.move_operation(
        db, operation.id, Change.ACKNOWLEDGE, remote_id=report.remote_id, request_bytes=report.submitted_bytes
    )
    _resume(db, operation)


def mark_turned_away(db: Connection, operation: Operation) -> None:
    rows.move_operation(db, operation.id, Change.TURN_AWAY)


def mark_in_doubt(db: Connection, operation: Operation, report: Report, until: float, *, ran_again: bool) -> None:
    _stop(db, operation, Change.RERUN if ran_again else Change.DOUBT, report, until)


def mark_failed(db: Connection, operation: Operation, report: Report, until: float) -> Operation:
    """Record a failure, before Hindsight's record of it is deleted. Returns the operation as it now is."""
    db.execute("UPDATE writes SET error = ? WHERE operation = ?", (report.error, operation.id))
    _stop(db, operation, Change.FAIL, report, until)
    return load(db, operation.id) or operation


def mark_cannot_land(db: Connection, operation: Operation, report: Report, now: float) -> None:
    """Record that the operator has released an operation, so that the drain may settle it at once."""
    _stop(db, operation, Change.RELEASE, report, now)
    _resume(db, operation)


def any_in_doubt(db: Connection) -> bool:
    return db.execute(f"SELECT 1 FROM operations WHERE {_IN_DOUBT}").fetchone() is not None


def prolong_doubts(db: Connection, seconds: float) -> None:
    db.execute(f"UPDATE operations SET may_land_until = may_land_until + ? WHERE {_IN_DOUBT}", (seconds,))


def postpone(db: Connection, bank: str, document: str, until: float, overdue: bool = False) -> None:
    """Leave a document until later, with any operation that it has open and that operation's other documents."""
    db.execute(f"UPDATE documents SET not_before = ? WHERE {_DOCUMENT}", (until, bank, document))
    if operation := find(db, bank, document):
        _set_not_before(db, operation.runs, until)
        db.execute("UPDATE operations SET postponed = 1 WHERE id = ?", (operation.id,))
        if operation.state is OperationState.ACCEPTED:
            rows.move_operation(db, operation.id, Change.TIME_OUT)
        elif overdue and operation.has_stopped:  # Hindsight shows it running after all, so no set time ends the wait.
            rows.move_operation(db, operation.id, Change.DOUBT, may_land_until=inf)


def refuse_key(db: Connection, bank: str, document: str, caller: str, change: Change, reason: str, now: float) -> int:
    """Set aside the caller's writes to the document, and to the others of its operation."""
    operation = find(db, bank, document)
    writes = [
        write
        for name in ([run.document for run in operation.runs] if operation else [document])
        for write in rows.select(db, Scope(bank, name), f"{rows.allowing(change)} AND caller = ?", caller)
    ]
    return _set_aside(db, writes, change, reason, now)


def retry_at_once(db: Connection, run: Run, now: float) -> None:
    """Requeue a run that has ended through no fault of its own, with no backoff."""
    _set_not_before(db, [run], None)
    requeue(db, [run], now)


def put_off(db: Connection, run: Run, now: float) -> None:
    _update(db, run, "error = NULL")
    retry_at_once(db, run, now)


def requeue(db: Connection, runs: Sequence[Run], now: float) -> None:
    """Put back the writes of runs that cannot land any more. Revoked writes end here."""
    versions.move(db, [write for run in runs for write in _rows_of(db, run)], Change.REQUEUE, now)


def deliver(db: Connection, run: Run, now: float, extraction_errors: int, remote_id: str | None) -> Entry:
    writes = _rows_of(db, run)
    first, key = writes[0], (run.bank, run.document)
    superseded = rows.select(
        db, Scope(*key), "state = ? AND caller = ? AND seq < ?", WriteState.SUPERSEDED, first["caller"], first["seq"]
    )
    db.execute(
        f"""UPDATE writes SET overtaken = iif(overtaken = 'replace', overtaken, ?1)
            WHERE bank = ?2 AND document = ?3 AND seq < ?4 AND {may_be_same_bank("?2", "writes.caller", "?5")}""",
        (first["mode"], *key, first["seq"], first["caller"]),
    )
    db.execute(  # To a later write that is or was set aside, this is older content and no reason to hold back a retry.
        f"UPDATE writes SET absent_since = ? WHERE {_DOCUMENT} AND seq > ? AND absent_since AND NOT restored",
        (now, *key, writes[-1]["seq"]),
    )
    ended = [*superseded, *writes]
    db.executemany(
        "UPDATE receipts SET extraction_errors = ?, remote_id = ? WHERE seq = ? OR supersede_group = ?",
        [(extraction_errors, remote_id, row["seq"], row["supersede_group"]) for row in ended],
    )
    count, size = rows.totals(ended)
    request = db.execute("SELECT request_bytes FROM operations WHERE id = ?", (run.operation,)).fetchone()[0]
    db.execute("UPDATE operations SET request_bytes = NULL WHERE id = ?", (run.operation,))
    meta.put(db, "last_drain", now)
    versions.move(db, ended, Change.DELIVER, now)
    return Entry(
        delivered=len(writes),
        superseded=count - len(writes),
        waited_seconds=sum(max(now - row["accepted_at"], 0) for row in writes),
        operations=int(request is not None),
        bytes_accepted=size,
        bytes_submitted=request or 0,
    )


def note_own_change(db: Connection, bank: str, document: str, now: float) -> None:
    """Record that the gate itself has changed a document.

    A retried write would otherwise take the change for newer content, and would not be sent.
    """
    retried = f"absent_since AND NOT restored AND NOT {rows.SET_ASIDE}"
    db.execute(f"UPDATE writes SET absent_since = ? WHERE {_DOCUMENT} AND {retried}", (now, bank, document))


def require_repair(db: Connection, run: Run, landed: Fingerprint, now: float) -> None:
    _update(db, run, "landed = ?", landed.as_text())
    db.execute(f"UPDATE documents SET max_run = NULL WHERE {_DOCUMENT}", (run.bank, run.document))
    retry_at_once(db, run, now)


def withdraw(db: Connection, seq: int, tried: Sequence[Run], now: float) -> None:
    """Remove a repair that is no longer needed, with the runs in `tried`, which never reached Hindsight."""
    requeue(db, tried, now)
    versions.move(db, rows.numbered(db, [seq], rows.allowing(Change.DROP)), Change.DELETE, now)


def fail(db: Connection, run: Run, error: str, choice: Narrow | BackOff | SetAside, now: float) -> Entry:
    spent = choice.spends_attempt if isinstance(choice, BackOff) else isinstance(choice, SetAside)
    _update(db, run, "error = ?, attempts = attempts + ?", error, spent)
    match choice:
        case SetAside(with_longer_versions):
            writes = _rows_of(db, run)
            if with_longer_versions:
                writes += versions.up_to_a_failed_one(db, writes[0]["seq"]) or []
            return Entry(failures=1, set_aside=_set_aside(db, writes, Change.SET_ASIDE, error, now), error=error)
        case Narrow(max_run):
            db.execute(f"UPDATE documents SET max_run = ? WHERE {_DOCUMENT}", (max_run, run.bank, run.document))
        case BackOff(until):
            db.execute(
                f"UPDATE documents SET failures = failures + 1, not_before = ? WHERE {_DOCUMENT}",
                (until, run.bank, run.document),
            )
    requeue(db, [run], now)
    return Entry(failures=1, error=error)


def set_aside(db: Connection, run: Run, reason: str, now: float) -> int:
    return _set_aside(db, _rows_of(db, run), Change.SET_ASIDE, reason, now)


def set_aside_overtaken(db: Connection, seq: int, reason: str, now: float) -> int:
    """Set aside a write that would overwrite newer content. It is marked as overtaken, so a retry stops here too."""
    db.execute("UPDATE writes SET overtaken = coalesce(overtaken, 'append') WHERE seq = ?", (seq,))
    return set_aside_unsent(db, seq, reason, now)


def set_aside_unsent(db: Connection, seq: int, reason: str, now: float) -> int:
    found = rows.numbered(db, [seq], rows.allowing(Change.SET_ASIDE))
    return _set_aside(db, found, Change.SET_ASIDE, reason, now)


def _insert(db: Connection, operation: Operation) -> None:
    ended = OperationState.ENDED
    db.execute("DELETE FROM operations WHERE state = ? AND may_land_until <= ?", (ended, operation.opened_at))
    db.execute(
        f"""INSERT INTO operations (id, kind, bank, is_batch, opened_at, latest_upload, period)
            VALUES (?, ?, ?, ?, ?, ?, {PRESENT_PERIOD})""",
        (
            operation.id,
            operation.kind,
            operation.bank,
            operation.is_batch,
            operation.opened_at,
            operation.latest_upload,
        ),
    )


def _stop(db: Connection, operation: Operation, change: Change, report: Report, may_land_until: float) -> None:
    rows.move_operation(
        db,
        operation.id,
        change,
        may_land_until=may_land_until,
        remote_id=report.remote_id or operation.remote_id,
        record_changed_at=max(report.changed_at or 0, operation.record_changed_at or 0) or None,
    )


def _resume(db: Connection, operation: Operation) -> None:
    """Have the drain attend to the operation before anything else."""
    db.execute("UPDATE operations SET postponed = 0 WHERE id = ?", (operation.id,))
    _set_not_before(db, operation.runs, None)


def _set_not_before(db: Connection, runs: Sequence[Run], moment: float | None) -> None:
    keys = [(moment, run.bank, run.document) for run in runs]
    db.executemany(f"UPDATE documents SET not_before = ? WHERE {_DOCUMENT}", keys)


def _set_aside(db: Connection, writes: Sequence[Row], change: Change, reason: str, now: float) -> int:
    db.executemany(
        "UPDATE writes SET error = ?, absent_since = coalesce(absent_since, ?) WHERE seq = ?",
        [(reason, now, write["seq"]) for write in writes],
    )
    versions.move(db, writes, change, now)
    return len(writes)


def _update(db: Connection, run: Run, assignments: str, *values: object) -> None:
    query = f"UPDATE writes SET {assignments} WHERE operation = ? AND document = ?"
    db.execute(query, (*values, run.operation, run.document))


def _rows_of(db: Connection, run: Run) -> list[Row]:
    return rows.select(db, Scope(), "operation = ? AND document = ?", run.operation, run.document)
