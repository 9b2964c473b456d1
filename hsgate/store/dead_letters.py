"""What an operator can do to writes: retry them, or drop them."""

import json
from dataclasses import dataclass
from sqlite3 import Connection, Row

from hsgate.core.writes import Mode, Scope
from hsgate.store import intake, rows


@dataclass(frozen=True, slots=True)
class Selection:
    scope: Scope
    write: int | None = None


@dataclass(frozen=True, slots=True)
class Done:
    changed: int
    left: int


def retry(db: Connection, selection: Selection, key: str | None) -> Done:
    """Put set-aside writes back in their place in line, except those that would overwrite newer content."""
    chosen = _select(db, selection, "dead")
    writes = [
        row
        for row in chosen
        if row["operation"]
        or row["landed"]
        or not row["overtaken"]
        or Mode.REPLACE not in (row["mode"], row["overtaken"])
    ]
    replaces = []
    for row in writes:
        caller = rows.caller_of(row).with_key(key) if key else rows.caller_of(row)
        db.execute(
            """UPDATE writes SET dead = 0, attempts = 0, error = NULL, restored = 0, caller = ?, headers = ?
               WHERE seq = ?""",
            (caller.id, json.dumps(caller.headers), row["seq"]),
        )
        db.execute("UPDATE receipts SET caller = ? WHERE seq = ? OR ticket = ?", (caller.id, row["seq"], row["ticket"]))
        if row["mode"] == Mode.REPLACE and not row["operation"]:
            replaces.append((row["bank"], row["document"], caller.id, row["seq"]))
    rows.set_receipts(db, writes, "pending", None)
    rows.refresh(db, writes)
    for replace in replaces:
        intake.supersede(db, *replace)
    return Done(len(writes), len(chosen) - len(writes))


def drop(db: Connection, selection: Selection, now: float, *, waiting_too: bool) -> Done:
    """A write that Hindsight may be working on is left: dropping it would not stop it."""
    chosen = _select(db, selection, "1" if waiting_too else "dead")
    writes = [row for row in chosen if row["dead"] or not row["operation"]]
    rows.end(db, writes, "cancelled", now)
    return Done(len(writes), len(chosen) - len(writes))


def _select(db: Connection, selection: Selection, state: str) -> list[Row]:
    condition, parameters = rows.within(selection.scope)
    one: tuple[int, ...] = ()
    if selection.write is not None:  # Writes that were sent together stay together.
        condition += " AND (seq = ? OR operation = (SELECT operation FROM writes WHERE seq = ?))"
        one = (selection.write, selection.write)
    return db.execute(
        f"SELECT * FROM writes WHERE {state} AND {condition} ORDER BY seq", (*parameters, *one)
    ).fetchall()
