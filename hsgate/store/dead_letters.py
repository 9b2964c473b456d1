"""What an operator can do to set-aside writes: retry them, or drop them."""

import json
from dataclasses import dataclass
from sqlite3 import Connection, Row

from hsgate.core import lifecycle
from hsgate.core.lifecycle import Change, WriteState
from hsgate.core.writes import Mode, Scope
from hsgate.store import intake, rows


@dataclass(frozen=True, slots=True)
class Done:
    changed: int
    left: int


def retry(db: Connection, scope: Scope, write: int | None, key: str | None, now: float) -> Done:
    """Put set-aside writes back in line, except those that would overwrite newer content."""
    # An operation is polled as a whole, so its writes come back together.
    one = "(seq = coalesce(?, seq) OR operation = (SELECT operation FROM writes WHERE seq = ?))"
    chosen = rows.select(db, scope, f"{rows.SET_ASIDE} AND {one}", write, write)
    writes = [row for row in chosen if not _would_overwrite(row)]
    callers = [rows.caller_of(row).with_key(key) if key else rows.caller_of(row) for row in writes]
    for row, caller in zip(writes, callers, strict=True):
        db.execute(
            "UPDATE writes SET attempts = 0, error = NULL, restored = 0, caller = ?, headers = ? WHERE seq = ?",
            (caller.id, json.dumps(caller.headers), row["seq"]),
        )
        db.execute(
            "UPDATE receipts SET caller = ? WHERE seq = ? OR supersede_group = ?",
            (caller.id, row["seq"], row["supersede_group"]),
        )
    rows.move(db, writes, Change.RETRY, now)
    for row, caller in zip(writes, callers, strict=True):
        if row["mode"] == Mode.REPLACE and not row["operation"]:
            intake.supersede(db, Scope(row["bank"], row["document"]), caller.id, row["seq"], now)
    return Done(len(writes), len(chosen) - len(writes))


def drop(db: Connection, scope: Scope, write: int | None, now: float, *, waiting_too: bool) -> Done:
    """A write that Hindsight may be working on is left: dropping it would not stop it."""
    chosen = rows.select(db, scope, f"seq = coalesce(?, seq) AND (? OR {rows.SET_ASIDE})", write, waiting_too)
    writes = [row for row in chosen if lifecycle.allows(WriteState(row["state"]), Change.DROP)]
    rows.move(db, writes, Change.DROP, now)
    return Done(len(writes), len(chosen) - len(writes))


def _would_overwrite(row: Row) -> bool:
    unsent = not row["operation"] and not row["landed"]
    return unsent and bool(row["overtaken"]) and Mode.REPLACE in (row["mode"], row["overtaken"])
