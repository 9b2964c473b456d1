"""Steps that many transactions share: selecting writes, reading them, and changing their state."""

import json
from collections.abc import Iterable, Sequence
from functools import cache
from sqlite3 import Connection, Row

from hsgate.queue import bodies, fates, lifecycle
from hsgate.queue.lifecycle import Change, OperationState, WriteState
from hsgate.queue.model import ANYONE, Caller, Fingerprint, Json, Kind, Mode, Scope, Write, patched
from hsgate.queue.tenants import may_be_same_bank

_GROUP_WRITES, _GROUP_BYTES = 200, 2 << 20
_OUT_OF_LINE = (WriteState.SUPERSEDED, WriteState.SET_ASIDE, WriteState.NEEDS_KEY)


def in_state(states: Iterable[WriteState | OperationState]) -> str:
    """A condition on `state`. It is sorted, since SQLite uses a partial index only for the index's very condition."""
    return f"state IN ({', '.join(repr(state.value) for state in sorted(states))})"


@cache
def allowing(change: Change) -> str:
    return in_state(state for state in WriteState if lifecycle.allows(state, change))


LIVE, SET_ASIDE, DELETED = map(in_state, (lifecycle.LIVE, lifecycle.SET_ASIDE, lifecycle.DELETED))
AWAITING_KEY = in_state(lifecycle.AWAITING_KEY)
STOPPED = f"operations.{in_state(lifecycle.STOPPED)}"
BLOCKING = f"(operations.{in_state({*lifecycle.STOPPED, OperationState.OVERDUE})} AND postponed)"
"""A condition on an operation: it is postponed, and its documents cannot go on until it is settled."""
CLEARS_BY_ITSELF = f"({STOPPED} AND coalesce(may_land_until, 0) < 9e999)"
"""A condition on a blocking operation: it blocks only for a set time. Any other is stuck."""
SHOWN = in_state(state for state, names in lifecycle.NAMES.items() if names.operator)


TOTALS = f"""coalesce(sum(writes * ({LIVE})), 0) AS writes,
              coalesce(sum(writes * ({SET_ASIDE})), 0) AS set_aside"""


def is_behind_a_refused_key(bank: str, document: str, seq: str, caller: str) -> str:
    """An SQL condition that holds if an earlier write to the same document waits for a new key.

    The four arguments are SQL expressions for the columns of the write in question.
    """
    return f"""EXISTS (SELECT 1 FROM writes k INDEXED BY writes_awaiting_key
                       WHERE k.bank = {bank} AND k.document = {document} AND k.{AWAITING_KEY} AND k.seq < {seq}
                       AND {may_be_same_bank(bank, "k.caller", caller)})"""


def within(scope: Scope) -> tuple[str, tuple[str, ...]]:
    """A condition on `bank` and `document`, and its parameters."""
    if scope.bank is None:
        return "1", ()
    if scope.document is None:
        return "bank = ?", (scope.bank,)
    return "bank = ? AND document = ?", (scope.bank, scope.document)


def select(db: Connection, scope: Scope, condition: str, *parameters: object) -> list[Row]:
    """Writes, oldest first."""
    inside, names = within(scope)
    query = f"SELECT * FROM writes WHERE {inside} AND {condition} ORDER BY seq"
    return db.execute(query, (*names, *parameters)).fetchall()


def numbered(db: Connection, seqs: Sequence[int], condition: str = "1") -> list[Row]:
    query = f"SELECT w.* FROM json_each(?) CROSS JOIN writes w ON seq = value WHERE {condition} ORDER BY seq"
    return db.execute(query, (json.dumps(seqs),)).fetchall()


def in_groups(db: Connection, condition: str, parameters: Sequence[object]) -> list[list[int]]:
    """The numbers of writes, oldest first, in groups that one short transaction can change or delete."""
    found: list[list[int]] = []
    room = 0
    for seq, size in db.execute(f"SELECT seq, size FROM writes WHERE {condition} ORDER BY seq", parameters):
        if room <= 0:
            found.append([])
            room = _GROUP_BYTES
        found[-1].append(seq)
        room -= max(size, _GROUP_BYTES // _GROUP_WRITES)
    return found


def totals(writes: Sequence[Row]) -> tuple[int, int]:
    """The number and the size of writes, with the writes that they have absorbed."""
    return sum(1 + row["absorbed"] for row in writes), sum(row["size"] + row["absorbed_size"] for row in writes)


def caller_of(row: Row) -> Caller:
    return Caller(row["caller"], tuple((name, value) for name, value in json.loads(row["headers"])))


def load_write(db: Connection, row: Row) -> Write:
    body = json.loads(bodies.read(db, row))
    return Write(
        caller=caller_of(row),
        kind=Kind(row["kind"]),
        mode=Mode(row["mode"]),
        body=patched(body, json.loads(row["patch"])) if row["patch"] else body,
        state=WriteState(row["state"]),
        landed=Fingerprint(**json.loads(row["landed"])) if row["landed"] else None,
        overtaken=Mode(row["overtaken"]) if row["overtaken"] else None,
        restored=bool(row["restored"]),
        **{
            key: row[key]
            for key in (
                "seq",
                "bank",
                "document",
                "accepted_at",
                "traceparent",
                "operation",
                "absent_since",
                "protections",
            )
        },
    )


def move(db: Connection, writes: Sequence[Row], change: Change, now: float) -> None:
    """The only place where a write changes state. Its receipts, its operation and its document follow."""
    for write in writes:
        state = lifecycle.after(WriteState(write["state"]), change)
        if state is WriteState.WAITING and write["landed"]:
            state = lifecycle.after(state, Change.FIND_STORED)
        if write["landed"] and write["mode"] == Mode.REPLACE and state in _OUT_OF_LINE:
            _forget_landing(db, write)
        status = lifecycle.NAMES[state].receipt
        db.execute(  # A receipt that has ended stays as it is.
            "UPDATE receipts SET status = ?, ended_at = ? WHERE (seq = ? OR supersede_group = ?) AND +ended_at IS NULL",
            (status, None if status in ("pending", "failed") else now, write["seq"], write["supersede_group"]),
        )
        if lifecycle.is_final(state):
            bodies.hand_over(db, write["seq"])
            fates.record(db, write, change, now)
            db.execute("DELETE FROM writes WHERE seq = ?", (write["seq"],))
        else:
            changed_at = now if state in lifecycle.SET_ASIDE or state is WriteState.SUPERSEDED else None
            db.execute(
                "UPDATE writes SET state = ?, changed_at = ?, operation = iif(?, operation, NULL) WHERE seq = ?",
                (state, changed_at, state in lifecycle.IN_OPERATION, write["seq"]),
            )
    for operation, document in {(write["operation"], write["document"]) for write in writes if write["operation"]}:
        db.execute(
            """DELETE FROM runs WHERE operation = ?1 AND document = ?2
               AND NOT EXISTS (SELECT 1 FROM writes WHERE operation = ?1 AND document = ?2)""",
            (operation, document),
        )
    for operation in {write["operation"] for write in writes if write["operation"]}:
        if not db.execute("SELECT 1 FROM runs WHERE operation = ?", (operation,)).fetchone():
            _end_operation(db, operation)
    # A document that is replaced all day keeps its position, or it would never be the oldest.
    recount(db, writes, keep_position=change is Change.SUPERSEDE)


def _forget_landing(db: Connection, replace: Row) -> None:
    """Forget that a replace and its appends have landed, so that a later retry sends their text and not a repair.

    A repair sends the stored text, which by then may be that of another version.
    """
    query = "UPDATE writes SET landed = NULL WHERE bank = ? AND document = ? AND landed = ?"
    db.execute(query, (replace["bank"], replace["document"], replace["landed"]))


def move_operation(db: Connection, operation: str, change: Change, **columns: object) -> OperationState | None:
    """The only place where an operation changes. Returns the state that it was in, or None if it had ended."""
    row = db.execute("SELECT state FROM operations WHERE id = ?", (operation,)).fetchone()
    if row is None or row["state"] == OperationState.ENDED:  # Its caller may have deleted its writes meanwhile.
        return None
    columns["state"] = lifecycle.after(OperationState(row["state"]), change)
    assignments = ", ".join(f"{name} = ?" for name in columns)
    db.execute(f"UPDATE operations SET {assignments} WHERE id = ?", (*columns.values(), operation))
    return OperationState(row["state"])


def _end_operation(db: Connection, operation: str) -> None:
    """End an operation. Its row stays only if an earlier try at it may still arrive."""
    had_stopped = move_operation(db, operation, Change.END) in lifecycle.STOPPED
    db.execute("DELETE FROM operations WHERE id = ? AND (? OR may_land_until IS NULL)", (operation, had_stopped))


def recount(db: Connection, writes: Iterable[Row | dict[str, str]], *, keep_position: bool = False) -> None:
    """Rebuild the `documents` rows for these writes' documents. A row keeps its backoff while its first write stays."""
    for key in {(write["bank"], write["document"]) for write in writes}:
        old = db.execute("SELECT * FROM documents WHERE bank = ? AND document = ?", key).fetchone()
        new = db.execute(
            f"""SELECT min(seq) AS position, min(seq) AS first_seq, bank, document, count(*) AS writes,
                       sum(size) AS size, min(queued_at) AS first_at, max(queued_at) AS last_at,
                       max(urgent) AS urgent
                FROM writes WHERE bank = ? AND document = ? AND {LIVE}""",
            key,
        ).fetchone()
        db.execute("DELETE FROM documents WHERE bank = ? AND document = ?", key)
        if not new["writes"]:
            continue
        kept: tuple[str, ...] = ()
        if old and old["first_seq"] == new["first_seq"]:
            kept = ("position", "first_at", "not_before", "failures", "max_run")
        elif old and keep_position:
            kept = ("position", "first_at")
        row = dict(new) | {column: old[column] for column in kept}
        db.execute(f"INSERT INTO documents ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", [*row.values()])


def has_writes(db: Connection, scope: Scope, caller: str) -> bool:
    inside, names = within(scope)
    return scope.document is None or bool(
        db.execute(f"SELECT 1 FROM writes WHERE {inside} AND caller = ?", (*names, caller)).fetchone()
    )


def has_set_aside(db: Connection, scope: Scope, caller: str) -> bool:
    inside, names = within(scope)
    query = f"SELECT 1 FROM writes WHERE {inside} AND {SET_ASIDE} AND caller = ?"
    return db.execute(query, (*names, caller)).fetchone() is not None


def makes_document_exist(db: Connection, bank: str, name: str, callers: Sequence[str], up_to: int) -> bool | None:
    """Whether the document exists once the callers' queued writes up to number `up_to` are applied.

    None if the queue does not decide that.
    """
    found = db.execute(
        f"""SELECT max(NOT {DELETED}) FROM writes WHERE bank = ? AND document = ? AND ({LIVE} OR {AWAITING_KEY})
            AND caller IN (SELECT value FROM json_each(?)) AND seq <= ?""",
        (bank, name, json.dumps(callers), up_to),
    ).fetchone()[0]
    return None if found is None else bool(found)


def newest_seq(db: Connection) -> int:
    return int(db.execute("SELECT total(seq) FROM sqlite_sequence WHERE name = 'writes'").fetchone()[0])


def credentials(db: Connection, bank: str, caller: str) -> Caller | None:
    """The credentials of a write that is still to reach the bank."""
    query = f"SELECT caller, headers FROM writes WHERE bank = ? AND caller = ? AND {LIVE} AND NOT {DELETED}"
    row = db.execute(query, (bank, caller)).fetchone()
    return caller_of(row) if row else None


def any_credentials(db: Connection, bank: str, caller: str) -> Caller | None:
    """The credentials of any of the caller's writes to the bank."""
    row = db.execute("SELECT caller, headers FROM writes WHERE bank = ? AND caller = ?", (bank, caller)).fetchone()
    return caller_of(row) if row else None


def give_to(db: Connection, caller: Caller, writes: Sequence[Row]) -> None:
    """Hand writes and their receipts to another caller, whose key they then go with."""
    for write in writes:
        db.execute(
            "UPDATE writes SET caller = ?, headers = ? WHERE seq = ?",
            (caller.id, json.dumps(caller.headers), write["seq"]),
        )
        db.execute(
            "UPDATE receipts SET caller = ? WHERE seq = ? OR supersede_group = ?",
            (caller.id, write["seq"], write["supersede_group"]),
        )


def are_all_restored(db: Connection, bank: str, caller: str) -> bool:
    """Whether the caller has live writes to the bank, and they all come from a backup."""
    query = f"SELECT 1 FROM writes WHERE bank = ? AND caller = ? AND {LIVE} AND restored = ?"
    return not db.execute(query, (bank, caller, 0)).fetchone() and bool(db.execute(query, (bank, caller, 1)).fetchone())


def rename_bank(db: Connection, alias: str, bank: str, caller: str) -> None:
    """File under the bank's own id what was accepted under an alias while Hindsight could not be asked."""
    moved = select(db, Scope(alias), "caller = ?", caller)
    for table in ("writes", "receipts"):
        db.execute(f"UPDATE {table} SET bank = ? WHERE bank = ? AND caller = ?", (bank, alias, caller))
    open_operations = {(bank, row["operation"]) for row in moved}
    db.executemany("UPDATE runs SET bank = ? WHERE operation = ?", open_operations)
    db.executemany("UPDATE operations SET bank = ? WHERE id = ?", open_operations)
    recount(db, moved)  # First, since the documents take their positions with them.
    recount(db, [{"bank": bank, "document": row["document"]} for row in moved])


def note_protections(db: Connection, bank: str, caller: str, protections: str) -> None:
    """Give the bank's present protections to the caller's writes that were accepted when they were not known."""
    query = "UPDATE writes SET protections = ? WHERE bank = ? AND caller = ? AND protections IS NULL"
    db.execute(query, (protections, bank, caller))


def merge_callers(db: Connection) -> None:
    """Make all callers one, for a Hindsight that tells none apart. Each write keeps the headers that it came with."""
    for table in ("writes", "receipts", "fates", "OR REPLACE pending_consolidations"):
        db.execute(f"UPDATE {table} SET caller = ?1 WHERE caller != ?1", (ANYONE,))


def used_bytes(db: Connection) -> int:
    query = """SELECT (page_count - freelist_count) * page_size
               FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
    return int(db.execute(query).fetchone()[0])


def tally(db: Connection, scope: Scope) -> Json:
    condition, parameters = within(scope)
    source = "counters" if scope.document is None else "(SELECT bank, document, state, 1 AS writes FROM writes)"
    return dict(db.execute(f"SELECT {TOTALS} FROM {source} WHERE {condition}", parameters).fetchone())
