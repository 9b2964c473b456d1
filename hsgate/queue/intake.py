"""Storing retains."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from sqlite3 import Connection

from hsgate.queue import receipts, versions
from hsgate.queue.model import Caller, Kind, Mode, Scope
from hsgate.queue.parse import Retain
from hsgate.queue.tenants import same_bank


@dataclass(frozen=True, slots=True)
class Arrival:
    retain: Retain
    bank: str
    caller: Caller
    at: float
    """By the wall clock."""
    queued_at: float
    traceparent: str | None = None
    urgent: frozenset[str] = frozenset()
    """The documents that are due at once."""

    @property
    def size(self) -> int:
        return sum(len(write.body) for write in self.retain.writes)


class Result(Enum):
    STORED = auto()
    REPLAY = auto()
    ID_IN_USE = auto()
    NO_ROOM = auto()


@dataclass(frozen=True, slots=True)
class Accepted:
    result: Result
    items_count: int = 0
    superseded: int = 0
    earlier: receipts.Receipt | None = None
    """The receipt that already has the retain's id."""


def accept(db: Connection, arrivals: Sequence[Arrival], room: int) -> list[Accepted]:
    """Store a group of retains, for as long as they fit in `room` bytes."""
    results = []
    for arrival in arrivals:
        if earlier := _sent_before(db, arrival):
            results.append(earlier)
        elif (size := arrival.size) > room:
            results.append(Accepted(Result.NO_ROOM))
        else:
            room -= size
            results.append(Accepted(Result.STORED, arrival.retain.items_count, _store(db, arrival)))
    return results


def _sent_before(db: Connection, arrival: Arrival) -> Accepted | None:
    retain = arrival.retain
    if (chosen := retain.chosen_id) is None:
        return None

    def receipt_in(bank: str) -> receipts.Receipt | None:
        return receipts.find(db, chosen, bank, arrival.caller.id)

    earlier = db.execute(
        f"SELECT bank, items_count, digest FROM receipts r WHERE id = ?1 AND {same_bank('r.bank', 'r.caller', '?2')}",
        (retain.chosen_id, arrival.caller.id),
    ).fetchall()
    for row in earlier:
        if row["bank"] == arrival.bank and (retain.digest is None or row["digest"] in (None, retain.digest)):
            return Accepted(Result.REPLAY, row["items_count"], earlier=receipt_in(arrival.bank))
    return (
        Accepted(Result.ID_IN_USE, earlier=receipt_in(earlier[0]["bank"])) if earlier and retain.asynchronous else None
    )


def _store(db: Connection, arrival: Arrival) -> int:
    retain, bank, caller = arrival.retain, arrival.bank, arrival.caller
    headers = json.dumps(caller.headers)
    superseded = 0
    for write in retain.writes:
        urgent, upload = write.document in arrival.urgent, write.kind is Kind.UPLOAD
        seq = db.execute(
            """INSERT INTO writes (bank, document, caller, headers, kind, mode, tags, size,
                                   accepted_at, queued_at, urgent, traceparent, file)
               VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)""",
            (
                bank,
                write.document,
                caller.id,
                headers,
                write.kind.value,
                write.mode.value,
                json.dumps(write.tags),
                len(write.body) + write.file_size,
                arrival.at,
                arrival.queued_at,
                urgent,
                arrival.traceparent,
                write.receipt if upload else None,
            ),
        ).lastrowid
        assert seq is not None
        db.execute("INSERT INTO bodies VALUES (?, ?)", (seq, write.body))
        if write.mode is Mode.REPLACE:
            superseded += versions.update(db, Scope(bank, write.document), arrival.at)
        db.execute(
            """INSERT INTO receipts (seq, id, caller, bank, items_count, digest, created_at, uploaded)
               VALUES (?, ?, ?, ?, ?, ?, ?, ?)""",
            (
                seq,
                write.receipt,
                caller.id,
                bank,
                retain.items_count,
                retain.digest,
                arrival.at,
                write.document if upload else None,
            ),
        )
    return superseded
