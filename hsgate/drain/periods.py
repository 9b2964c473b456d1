"""The periods and the timeline on disk. `timeline.py` explains both, and `ledger.py` counts what a period delivers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from sqlite3 import Connection

from hsgate.drain.timeline import KEPT_SECONDS, NO_PERIOD, Period, PeriodKey, PeriodKind, Stretch
from hsgate.queue import rows
from hsgate.queue.model import Flush, Scope
from hsgate.schedule import backlog

_MOST_PERIODS = 500


@dataclass(frozen=True, slots=True)
class Change:
    """The open period ends, and another may begin."""

    at: float
    begins: PeriodKey
    scopes: Sequence[Scope]
    """The writes that the ending period was for."""
    due_by: float | None


def latest(db: Connection, limit: int = _MOST_PERIODS, kind: PeriodKind | None = None) -> list[Period]:
    """The periods: the one that is open, and then the latest first."""
    query = "SELECT * FROM periods WHERE kind = coalesce(?, kind) ORDER BY ended, until DESC, id DESC LIMIT ?"
    return [
        Period(**dict(row) | {"kind": PeriodKind(row["kind"]), "ended": bool(row["ended"])})
        for row in db.execute(query, (kind, limit))
    ]


def is_still_queued(db: Connection, write: int | None) -> bool:
    return db.execute(f"SELECT 1 FROM writes WHERE seq = ? AND NOT {rows.SET_ASIDE}", (write,)).fetchone() is not None


def apply(db: Connection, change: Change) -> None:
    left, oldest = 0, []
    for scope in change.scopes:
        inside, names = rows.within(scope)
        query = f"SELECT first_seq, first_at FROM documents WHERE {inside} ORDER BY position LIMIT 1"
        if (first := db.execute(query, names).fetchone()) and first["first_at"] <= change.at:
            left += backlog.count_flushed(db, scope) if isinstance(scope, Flush) else rows.tally(db, scope)["writes"]
            oldest += [first["first_seq"]] if change.due_by and first["first_at"] <= change.due_by else []
    db.execute(
        'UPDATE periods SET ended = 1, until = ?, "left" = ?, due_by = ?, oldest_left = ? WHERE NOT ended',
        (change.at, min(left, rows.tally(db, Scope())["writes"]), change.due_by, min(oldest, default=None)),
    )
    if change.begins == NO_PERIOD:
        return
    if not db.execute("UPDATE periods SET ended = 0 WHERE kind = ? AND started_at = ?", change.begins).rowcount:
        added = db.execute(
            "INSERT INTO periods (kind, started_at, until) VALUES (?, ?, ?)", (*change.begins, change.at)
        )
        db.execute(
            "DELETE FROM periods WHERE id <= ? OR until < ?",
            ((added.lastrowid or 0) - _MOST_PERIODS, change.at - KEPT_SECONDS),
        )


def stretches(db: Connection) -> list[Stretch]:
    query = "SELECT activity, period_kind, period_start, first, last, seconds FROM timeline ORDER BY slot"
    return [Stretch(activity, PeriodKey(kind, start), *times) for activity, kind, start, *times in db.execute(query)]


def save_stretches(db: Connection, changed: Iterable[Stretch], oldest_slot: int) -> None:
    db.executemany(
        "INSERT OR REPLACE INTO timeline VALUES (?, ?, ?, ?, ?, ?, ?)",
        [(each.slot, *each.period, each.activity, each.first, each.last, each.seconds) for each in changed],
    )
    db.execute("DELETE FROM timeline WHERE slot < ?", (oldest_slot,))
