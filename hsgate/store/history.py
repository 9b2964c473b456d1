"""The last week's periods and backlog. It holds counts, and no names."""

from sqlite3 import Connection

from hsgate.core.periods import Period, PeriodKind, Shortfall
from hsgate.core.windows import DAY

KEPT_SECONDS = 7 * DAY
_MOST_PERIODS = 500
_OPEN = "id = (SELECT max(id) FROM periods) AND NOT ended"


def periods(db: Connection, limit: int = _MOST_PERIODS) -> list[Period]:
    """Newest first."""
    found = (dict(row) for row in db.execute("SELECT * FROM periods ORDER BY id DESC LIMIT ?", (limit,)))
    return [
        Period(
            **row
            | {
                "kind": PeriodKind(row["kind"]),
                "ended": bool(row["ended"]),
                "shortfall": row["shortfall"] and Shortfall(row["shortfall"]),
            }
        )
        for row in found
    ]


def samples(db: Connection) -> list[tuple[int, int]]:
    return [(at, writes) for at, writes in db.execute("SELECT at, writes FROM samples ORDER BY at")]


def begin(db: Connection, kind: PeriodKind, now: float) -> None:
    number = db.execute("INSERT INTO periods (kind, started_at, until) VALUES (?, ?2, ?2)", (kind, now)).lastrowid or 0
    db.execute("DELETE FROM periods WHERE id <= ?", (number - _MOST_PERIODS,))


def add(db: Connection, *, delivered: int = 0, failures: int = 0, set_aside: int = 0, seconds: float = 0) -> None:
    """To the open period, if there is one."""
    db.execute(
        f"""UPDATE periods SET delivered = delivered + ?, failures = failures + ?, set_aside = set_aside + ?,
            seconds = seconds + ? WHERE {_OPEN}""",
        (delivered, failures, set_aside, seconds),
    )


def end(db: Connection, left: int, shortfall: Shortfall | None) -> None:
    """It ends at its last sample."""
    db.execute(f'UPDATE periods SET ended = 1, "left" = ?, shortfall = ? WHERE {_OPEN}', (left, shortfall))


def sample(db: Connection, writes: int, now: float) -> None:
    db.execute("INSERT OR REPLACE INTO samples VALUES (?, ?)", (int(now), writes))
    db.execute(f"UPDATE periods SET until = max(until, ?) WHERE {_OPEN}", (now,))
    db.execute(
        """DELETE FROM samples WHERE at NOT BETWEEN ? AND ?
           OR at <= (SELECT at FROM samples ORDER BY at DESC LIMIT 1 OFFSET ?)""",
        (now - KEPT_SECONDS, now, 8 * _MOST_PERIODS),
    )
    db.execute("DELETE FROM periods WHERE until < ? AND id < (SELECT max(id) FROM periods)", (now - KEPT_SECONDS,))
