"""Storing retains."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from sqlite3 import Connection, Row

from hsgate.core.callers import Caller
from hsgate.core.parsing import Retain
from hsgate.core.writes import Mode
from hsgate.store import rows


@dataclass(frozen=True, slots=True)
class Arrival:
    retain: Retain
    bank: str
    caller: Caller
    at: float
    traceparent: str | None = None
    urgent: frozenset[str] = frozenset()
    """The documents that are due at once."""

    @property
    def size(self) -> int:
        return sum(len(write.body) for write in self.retain.writes)


class Fate(Enum):
    STORED = auto()
    REPLAY = auto()
    ID_IN_USE = auto()
    NO_ROOM = auto()


@dataclass(frozen=True, slots=True)
class Accepted:
    fate: Fate
    items_count: int = 0
    superseded: int = 0


def accept(db: Connection, arrivals: Sequence[Arrival], room: int) -> list[Accepted]:
    """Store a group of retains, for as long as they fit in `room` bytes."""
    results = []
    for arrival in arrivals:
        if earlier := _sent_before(db, arrival):
            results.append(earlier)
        elif (size := arrival.size) > room:
            results.append(Accepted(Fate.NO_ROOM))
        else:
            room -= size
            results.append(Accepted(Fate.STORED, arrival.retain.items_count, _store(db, arrival)))
    return results


def supersede(db: Connection, bank: str, document: str, caller: str, before: int) -> list[Row]:
    """Remove the caller's waiting writes that the replace numbered `before` makes pointless."""
    gone = db.execute(
        """SELECT seq, bank, document, size, ticket, urgent FROM writes
           WHERE bank = ? AND document = ? AND dead = 0 AND seq <= ? AND caller = ? AND operation IS NULL
           ORDER BY seq""",
        (bank, document, before, caller),
    ).fetchall()
    if len(gone) < 2:
        return []
    *gone, heir = gone
    # The ticket is handed down, so that the thousandth replace does not touch a thousand receipts.
    ticket = gone[0]["ticket"] or gone[0]["seq"]
    db.executemany(
        "UPDATE receipts SET ticket = ? WHERE seq = ? OR ticket = ?",
        [(ticket, row["seq"], None if row["ticket"] == ticket else row["ticket"]) for row in gone],
    )
    db.execute("UPDATE receipts SET ticket = ? WHERE ticket = ?", (ticket, heir["ticket"]))
    db.execute(
        "UPDATE writes SET ticket = ?, urgent = urgent OR ? WHERE seq = ?",
        (ticket, any(row["urgent"] for row in gone), before),
    )
    db.executemany("DELETE FROM writes WHERE seq = ?", [(row["seq"],) for row in gone])
    # The document keeps its place in line, or one that is replaced all day would never be the oldest.
    rows.refresh(db, gone, keep_place=True)
    rows.add_savings(db, writes=len(gone), bytes_accepted=sum(row["size"] for row in gone))
    return gone


def _sent_before(db: Connection, arrival: Arrival) -> Accepted | None:
    retain = arrival.retain
    if retain.chosen_id is None:
        return None
    earlier = db.execute(
        "SELECT bank, items_count, digest FROM receipts WHERE id = ? AND caller = ?",
        (retain.chosen_id, arrival.caller.id),
    ).fetchall()
    for row in earlier:
        if row["bank"] == arrival.bank and (retain.digest is None or row["digest"] in (None, retain.digest)):
            return Accepted(Fate.REPLAY, row["items_count"])
    return Accepted(Fate.ID_IN_USE) if earlier and retain.asynchronous else None


def _store(db: Connection, arrival: Arrival) -> int:
    retain, bank, caller = arrival.retain, arrival.bank, arrival.caller
    headers = json.dumps(caller.headers)
    superseded = 0
    for write in retain.writes:
        urgent = write.document in arrival.urgent
        seq = db.execute(
            """INSERT INTO writes (bank, document, caller, headers, shape, mode, tags, size,
                                   accepted_at, urgent, traceparent)
               VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)""",
            (
                *(bank, write.document, caller.id, headers, write.shape.value, write.mode.value),
                *(json.dumps(write.tags), len(write.body), arrival.at, urgent, arrival.traceparent),
            ),
        ).lastrowid
        assert seq is not None
        if write.mode is Mode.REPLACE:  # Before the body goes in, so that it takes the pages of the old one.
            superseded += len(supersede(db, bank, write.document, caller.id, seq))
        db.execute("INSERT INTO bodies VALUES (?, ?)", (seq, write.body))
        db.execute(
            """INSERT INTO receipts (seq, id, caller, bank, items_count, digest, created_at)
               VALUES (?, ?, ?, ?, ?, ?, ?)""",
            (seq, write.receipt, caller.id, bank, retain.items_count, retain.digest, arrival.at),
        )
    return superseded
