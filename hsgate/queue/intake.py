"""Storing retains."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from sqlite3 import Connection

from pydantic_core import to_json

from hsgate.queue import receipts, rows, versions
from hsgate.queue.lifecycle import Change, WriteState
from hsgate.queue.model import CHOSE_THE_ID, Caller, Fingerprint, Json, Kind, NewWrite, Scope, tags_of
from hsgate.queue.parse import LARGE_BODY, Retain
from hsgate.queue.tenants import same_bank

_ROWS_PER_STATEMENT = 32


@dataclass(frozen=True, slots=True)
class Arrival:
    retain: Retain
    bank: str
    caller: Caller
    at: float
    """When it arrived, by the wall clock."""
    queued_at: float
    traceparent: str | None = None
    urgent: frozenset[str] = frozenset()
    """The documents that are due at once."""
    protections: str | None = None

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
    newest_write: int = 0
    """The number of the queue's newest write, once this retain was stored."""


def store_retains(db: Connection, arrivals: Sequence[Arrival], room: int) -> list[Accepted]:
    """Store a group of retains, for as long as they fit in `room` bytes."""
    results: dict[int, Accepted] = {}
    unstored: dict[int, Arrival] = {}
    for index, arrival in enumerate(arrivals):
        chosen = arrival.retain.chosen_id
        if chosen and any(chosen in each.retain.receipts for each in unstored.values()):  # Sent twice in this group.
            results |= _insert_writes(db, unstored)
            unstored = {}
        if earlier := _sent_before(db, arrival):
            results[index] = earlier
        elif (size := arrival.size) > room:
            results[index] = Accepted(Result.NO_ROOM)
        else:
            room -= size
            unstored[index] = arrival
    results |= _insert_writes(db, unstored)
    return [results[index] for index in range(len(arrivals))]


def store_repair(db: Connection, arrival: Arrival, landed: Fingerprint) -> bool:
    """Store a write that only repairs its document, unless the document has been given another write meanwhile."""
    if rows.tally(db, Scope(arrival.bank, arrival.retain.writes[0].document))["writes"]:
        return False
    seq = _insert_writes(db, {0: arrival})[0].newest_write
    db.execute("UPDATE writes SET landed = ? WHERE seq = ?", (landed.as_text(), seq))
    rows.move(db, rows.numbered(db, [seq]), Change.FIND_STORED, arrival.at)
    return True


def split(db: Connection, seq: int) -> None:
    """Give each item of a waiting write a document of its own. The first keeps the id that they shared."""
    for row in rows.numbered(db, [seq], rows.in_state([WriteState.WAITING])):
        body = rows.load_write(db, row).body
        body.pop(CHOSE_THE_ID)
        receipt = db.execute("SELECT * FROM receipts WHERE seq = ?", (seq,)).fetchone()
        db.execute("DELETE FROM writes WHERE seq = ?", (seq,))
        rows.recount(db, [row])
        for number, item in enumerate(body["items"]):
            own, document = (
                (rows.newest_seq(db) + 1, f"{row['document']}-{number}") if number else (seq, row["document"])
            )
            content = to_json(part := body | {"items": [item | {"document_id": document}]})
            changed = {"kind": Kind.RETAIN, "tags": json.dumps(tags_of(part)), "size": len(content), "patch": None}
            _insert(db, "writes", [dict(row) | changed | {"seq": own, "document": document}])
            _insert(db, "bodies", [{"seq": own, "body": content}])
            if number and receipt:
                _insert(db, "receipts", [dict(receipt) | {"seq": own}])
            rows.recount(db, [{"bank": row["bank"], "document": document}])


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


def _insert_writes(db: Connection, arrivals: dict[int, Arrival]) -> dict[int, Accepted]:
    """Insert the retains' rows in few statements, since each must wait for the interpreter, which is busy."""
    first = rows.newest_seq(db) + 1
    new = [(index, arrival, write) for index, arrival in arrivals.items() for write in arrival.retain.writes]
    numbered = [(seq, arrival, write) for seq, (_, arrival, write) in enumerate(new, first)]
    _insert(db, "writes", [_write_row(*each) for each in numbered])
    _insert_bodies(db, {seq: write.body for seq, _, write in numbered})
    _insert(db, "receipts", [_receipt_row(*each) for each in numbered])

    superseded = dict.fromkeys(arrivals, 0)
    for seq in _replaces_after_other_writes(db, first):
        index, arrival, write = new[seq - first]
        superseded[index] += versions.update(db, Scope(arrival.bank, write.document), arrival.at)
    return {
        index: Accepted(Result.STORED, arrival.retain.items_count, superseded[index], newest_write=first + len(new) - 1)
        for index, arrival in arrivals.items()
    }


def _insert_bodies(db: Connection, bodies: dict[int, bytes]) -> None:
    """Insert bodies. A large one is written in place, since SQLite makes two copies of a parameter."""
    _insert(db, "bodies", [{"seq": seq, "body": body} for seq, body in bodies.items() if len(body) <= LARGE_BODY])
    for seq, body in bodies.items():
        if len(body) > LARGE_BODY:
            db.execute("INSERT INTO bodies VALUES (?, zeroblob(?))", (seq, len(body)))
            with db.blobopen("bodies", "body", seq) as blob:
                blob.write(body)


def _write_row(seq: int, arrival: Arrival, write: NewWrite) -> Json:
    return {
        "seq": seq,
        "bank": arrival.bank,
        "document": write.document,
        "caller": arrival.caller.id,
        "headers": json.dumps(arrival.caller.headers),
        "kind": write.kind.value,
        "mode": write.mode.value,
        "tags": json.dumps(write.tags),
        "size": len(write.body) + write.extra_size,
        "accepted_at": arrival.at,
        "queued_at": arrival.queued_at,
        "urgent": write.document in arrival.urgent,
        "traceparent": arrival.traceparent,
        "protections": arrival.protections,
        "file": write.receipt if write.kind is Kind.UPLOAD else None,
    }


def _receipt_row(seq: int, arrival: Arrival, write: NewWrite) -> Json:
    return {
        "seq": seq,
        "id": write.receipt,
        "caller": arrival.caller.id,
        "bank": arrival.bank,
        "items_count": arrival.retain.items_count,
        "digest": arrival.retain.digest,
        "created_at": arrival.at,
        "uploaded": write.document if write.kind is Kind.UPLOAD else None,
    }


def _insert(db: Connection, table: str, new: Sequence[Json]) -> None:
    """Insert rows in groups whose sizes are powers of two, so that SQLite has only a few statements to prepare."""
    start = 0
    while left := len(new) - start:
        count = min(1 << (left.bit_length() - 1), _ROWS_PER_STATEMENT)
        values = ", ".join([f"({', '.join('?' * len(new[0]))})"] * count)
        parameters = [value for row in new[start : start + count] for value in row.values()]
        db.execute(f"INSERT INTO {table} ({', '.join(new[0])}) VALUES {values}", parameters)
        start += count


def _replaces_after_other_writes(db: Connection, first: int) -> list[int]:
    query = """SELECT seq FROM writes new WHERE seq >= ? AND mode = 'replace' AND EXISTS
               (SELECT 1 FROM writes WHERE bank = new.bank AND document = new.document AND seq < new.seq)"""
    return [seq for (seq,) in db.execute(query, (first,))]
