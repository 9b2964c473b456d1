"""The one record of what the drain has delivered, from which the history, the totals and the log take their counts.

An entry is made in the transaction that delivers its writes or sets them aside. It counts in the period in which its
operation began, and in the totals. Its line for the log waits in the queue until it has been written, so a crash loses
none. A crash may have one written twice, under the same `entry` number.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from sqlite3 import Connection

from hsgate.drain.periods import KEPT_SECONDS, Period, PeriodChange, PeriodKind
from hsgate.queue import meta, rows
from hsgate.queue.database import Database
from hsgate.queue.model import Flush, Json, Scope
from hsgate.schedule import backlog
from hsgate.telemetry import logs

_TOTALS = (
    *("writes", "superseded", "merged", "operations", "untimed_operations"),
    *("bytes_accepted", "bytes_submitted", "timed_writes", "waited_seconds", "seconds"),
)
_NAMED_WITHOUT_FACTS = 20
_LONGEST_ERROR, _MOST_PERIODS = 300, 500
PRESENT_PERIOD = "(SELECT id FROM periods ORDER BY ended, until DESC, id DESC LIMIT 1)"


@dataclass(frozen=True, slots=True)
class Entry:
    """What one step adds to the totals. As in status, a version that a replace superseded does not count as a write."""

    delivered: int = 0
    superseded: int = 0
    set_aside: int = 0
    failures: int = 0
    waited_seconds: float = 0
    """The time from its arrival to its delivery, added up for each write that was delivered."""
    operations: int = 0
    bytes_accepted: int = 0
    bytes_submitted: int = 0
    seconds: float = 0
    error: str | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class LogLine:
    event: str
    fields: Json
    is_warning: bool


def record(db: Connection, period: int | None, entry: Entry, line: LogLine | None = None) -> None:
    """Add an entry to the totals, and to `period`. If that period's row is gone, the present period gets the entry."""
    db.execute(
        f"""UPDATE periods SET delivered = delivered + ?1, superseded = superseded + ?2, set_aside = set_aside + ?3,
                failures = failures + ?4, "left" = max("left" - ?1 - ?3, 0), seconds = seconds + ?6,
                last_error = coalesce(substr(?7, 1, {_LONGEST_ERROR}), last_error)
            WHERE id = coalesce((SELECT id FROM periods WHERE id = ?5), {PRESENT_PERIOD})""",
        (entry.delivered, entry.superseded, entry.set_aside, entry.failures, period, entry.seconds, entry.error),
    )
    added = {name: getattr(entry, name, 0) for name in _TOTALS}
    added |= dict.fromkeys(("writes", "timed_writes"), entry.delivered)
    added["merged"] = max(entry.delivered + entry.superseded - 1, 0)
    meta.put(db, "savings", {name: total + added[name] for name, total in totals(db).items()})
    if line:
        db.execute(
            "INSERT INTO unlogged_entries (line) VALUES (?)", (json.dumps([line.event, line.fields, line.is_warning]),)
        )


def latest_periods(db: Connection, limit: int = _MOST_PERIODS, kind: PeriodKind | None = None) -> list[Period]:
    """The periods: the one that is open, and then the latest first."""
    query = "SELECT * FROM periods WHERE kind = coalesce(?, kind) ORDER BY ended, until DESC, id DESC LIMIT ?"
    return [
        Period(**dict(row) | {"kind": PeriodKind(row["kind"]), "ended": bool(row["ended"])})
        for row in db.execute(query, (kind, limit))
    ]


def is_still_queued(db: Connection, write: int | None) -> bool:
    return db.execute(f"SELECT 1 FROM writes WHERE seq = ? AND NOT {rows.SET_ASIDE}", (write,)).fetchone() is not None


def change_period(db: Connection, change: PeriodChange) -> None:
    left, oldest = 0, []
    for scope in change.scopes:
        inside, names = rows.within(scope)
        query = f"SELECT first_seq, first_at FROM documents WHERE {inside} ORDER BY position LIMIT 1"
        queued_by = scope.queued_by if isinstance(scope, Flush) else change.at
        if (first := db.execute(query, names).fetchone()) and first["first_at"] <= queued_by:
            left += backlog.count_flushed(db, scope) if isinstance(scope, Flush) else rows.tally(db, scope)["writes"]
            oldest += [first["first_seq"]] if change.should_have_sent_all else []
    db.execute(
        'UPDATE periods SET ended = 1, until = ?, "left" = ?, oldest_left = ? WHERE NOT ended',
        (change.at, min(left, rows.tally(db, Scope())["writes"]), min(oldest, default=None)),
    )
    reopen = "UPDATE periods SET ended = 0 WHERE kind = ? AND started_at = ?"
    if change.begins and not db.execute(reopen, change.begins).rowcount:
        added = db.execute(
            "INSERT INTO periods (kind, started_at, until) VALUES (?, ?, ?)",
            (*change.begins, max(change.at, change.begins.started_at)),
        )
        too_old = (added.lastrowid or 0) - _MOST_PERIODS, change.at - KEPT_SECONDS
        db.execute("DELETE FROM periods WHERE id <= ? OR until < ?", too_old)


def totals(db: Connection) -> Json:
    saved = meta.get(db, "savings", {})
    return {name: saved.get(name, 0) for name in _TOTALS}


async def set_aside(
    database: Database, bank: str, document: str, cause: str, change: Callable[[Connection], int]
) -> None:
    """Run a `change` that sets writes aside outside any operation's outcome, and record how many it did."""

    def change_and_record(db: Connection) -> None:
        count = change(db)
        fields = {"bank": bank, "document": document, "writes": count, "cause": cause}
        query = (
            f"SELECT error FROM writes WHERE bank = ? AND document = ? AND {rows.SET_ASIDE} ORDER BY changed_at DESC"
        )
        error = next((error for (error,) in db.execute(query, (bank, document)).fetchmany(1)), None)
        record(db, None, Entry(set_aside=count, error=error), LogLine("set_aside", fields, is_warning=True))

    await database.write(change_and_record)
    await write_log(database)


async def write_log(database: Database) -> None:
    waiting = await database.read(lambda db: db.execute("SELECT id, line FROM unlogged_entries ORDER BY id").fetchall())
    for number, line in waiting:
        event, fields, is_warning = json.loads(line)
        (logs.warn if is_warning else logs.info)(event, **fields, entry=number)
    if waiting:
        await database.write(_forget_lines, waiting[-1]["id"])


def _forget_lines(db: Connection, up_to: int) -> None:
    db.execute("DELETE FROM unlogged_entries WHERE id <= ?", (up_to,))


def without_facts(db: Connection) -> Json:
    """The documents from which Hindsight extracted no facts: how many in all, and the last few by name."""
    found: Json = meta.get(db, "no_facts", {"count": 0, "latest": []})
    return found


def add_without_facts(db: Connection, bank: str, documents: Sequence[str], now: float) -> None:
    before, new = without_facts(db), [{"bank": bank, "document": document, "at": now} for document in documents]
    latest = [*new, *before["latest"]][:_NAMED_WITHOUT_FACTS]
    meta.put(db, "no_facts", {"count": before["count"] + len(new), "latest": latest})
