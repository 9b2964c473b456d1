"""The last week's windows, flushes and backlog. It holds counts, and no names."""

from dataclasses import dataclass
from datetime import tzinfo
from enum import StrEnum, auto
from sqlite3 import Connection

from hsgate.prose import count, duration, moment
from hsgate.times import DAY

KEPT_SECONDS = 7 * DAY
_MOST_PERIODS = 500
_OPEN = "id = (SELECT max(id) FROM periods) AND NOT ended"


class PeriodKind(StrEnum):
    WINDOW = auto()
    FLUSH = auto()


class Shortfall(StrEnum):
    """Why a period ended with writes undelivered."""

    OUTAGE = auto()
    STUCK = auto()
    FAILED = auto()
    PAUSED = auto()


_SHORTFALLS = {
    Shortfall.OUTAGE: "Hindsight or its model was failing",
    Shortfall.STUCK: "work was stuck in Hindsight",
    Shortfall.FAILED: "writes failed",
    Shortfall.PAUSED: "the drain was paused",
}


@dataclass(frozen=True, slots=True)
class Period:
    """Its times are by the wall clock."""

    id: int
    kind: PeriodKind
    started_at: float
    until: float
    ended: bool
    delivered: int
    failures: int
    set_aside: int
    seconds: float
    """In operations and their follow-on work."""
    left: int
    shortfall: Shortfall | None

    @property
    def failed(self) -> bool:
        return bool(self.ended and (self.left or self.set_aside) and self.shortfall not in (None, Shortfall.PAUSED))

    def title(self, zone: tzinfo) -> str:
        return f"{self.kind.title()} {'of' if self.ended else 'since'} {moment(self.started_at, zone)}"

    def outcome(self) -> str:
        if not (self.delivered or self.failures or self.set_aside or self.left or self.seconds):
            return "Nothing was waiting." if self.ended else "Nothing delivered so far."
        parts = [f"{count(self.delivered, 'write')} delivered in {duration(self.seconds)}"]
        parts += [count(self.failures, "failure")] * bool(self.failures)
        parts += [f"{self.set_aside:,} set aside"] * bool(self.set_aside)
        parts += [f"{self.left:,} left" if self.left else "none left"] * self.ended
        why = f": {_SHORTFALLS[self.shortfall]}" if self.shortfall and self.left else ""
        return ", ".join(parts) + why + ("." if self.ended else ", so far.")

    def failure(self) -> str | None:
        if not (self.kind is PeriodKind.FLUSH and self.failed and self.shortfall and self.left):
            return None
        undelivered = count(self.left + self.set_aside, "write")
        return f"The last flush did not deliver {undelivered}, because {_SHORTFALLS[self.shortfall]}."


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
