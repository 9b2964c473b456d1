"""What the drain chooses from. The cost of each read depends on the number of banks, not of documents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from sqlite3 import Connection, Row

from hsgate.queue import rows
from hsgate.queue.lifecycle import OperationState, WriteState
from hsgate.queue.model import Flush, Kind, Scope
from hsgate.schedule.policy import TURNS_PER_ROUND, Demand, Work

_BANKS_CONSIDERED = 16
_LOOKAHEAD = 32  # Documents in each bank among which to find one that fits.
_LARGEST_MERGED_APPEND = 50_000  # About the bytes in 10,000 tokens of prose.

_DUE = "coalesce(not_before, 0) <= ?"
_NEEDS_KEY = rows.is_behind_a_refused_key(
    "documents.bank", "documents.document", "first_seq", "(SELECT caller FROM writes WHERE seq = first_seq)"
)
_READY = f"{_DUE} AND NOT {_NEEDS_KEY}"
_UNSENT_BATCH = f"(is_batch AND operations.state = '{OperationState.PREPARED}')"  # Its other documents need a window.
# A deleted write whose operation is in doubt would hold a request up for an hour, most likely for nothing.
_DEMANDED = f"""{rows.LIVE} AND seq <= ? AND coalesce(instr(?, caller), 1)
    AND NOT ({rows.DELETED} AND operation IN (SELECT id FROM operations WHERE {rows.STOPPED}))"""


@dataclass(frozen=True, slots=True)
class Candidates:
    in_flight: Work | None
    """An operation to resume before anything else: Hindsight may be running it."""
    documents: list[Work]


def candidates(
    db: Connection, now: float, flushes: Sequence[Scope], demands: Sequence[Demand], turns: Mapping[str, int]
) -> Candidates:
    heads = db.execute(
        f"""SELECT bank, (SELECT position FROM documents WHERE bank = b.bank AND {_READY} ORDER BY 1 LIMIT 1) head
            FROM banks b WHERE head IS NOT NULL ORDER BY head""",
        (now,),
    ).fetchall()
    banks = sorted((row["bank"] for row in heads), key=lambda bank: turns.get(bank, 0) >= TURNS_PER_ROUND)

    found = _documents(db, f"urgent AND {_READY} ORDER BY position LIMIT 1", now)
    for held in ("IN", "NOT IN"):  # What an operation holds must not hide what is merely backing off.
        in_runs = f"(bank, document) {held} (SELECT bank, document FROM runs)"
        found += _documents(db, f"not_before > ? AND {in_runs} ORDER BY not_before LIMIT 1", now)
    awaiting_key = f"(bank, document) IN (SELECT bank, document FROM writes WHERE {rows.AWAITING_KEY})"
    found += _documents(db, f"{awaiting_key} AND {_NEEDS_KEY} LIMIT 1")
    for bank in banks[:_BANKS_CONSIDERED]:
        found += _documents(db, f"bank = ? AND {_READY} ORDER BY position LIMIT {_LOOKAHEAD}", bank, now)
    for condition, parameters in map(rows.within, flushes):
        found += _documents(db, f"{condition} AND {_READY} ORDER BY position LIMIT 1", *parameters, now)
    for demand in demands:
        found += demanded(db, demand, now)

    resumed = (
        db.execute(
            # Polling a blocking operation, or taking a deleted document out again, does not wait for a window.
            f"""SELECT w.kind, r.bank, r.document, postponed FROM runs r
            CROSS JOIN documents USING (bank, document) CROSS JOIN operations ON id = r.operation
            CROSS JOIN writes w ON w.operation = id AND w.document = r.document AND w.{rows.LIVE}
            WHERE NOT postponed OR ((w.{rows.DELETED} OR {rows.BLOCKING}) AND NOT {_UNSENT_BATCH} AND {_DUE})
            ORDER BY postponed""",
            (now,),
        ).fetchone()
        or db.execute(
            "SELECT ?, bank, '', 0 FROM pending_consolidations WHERE operation IS NOT NULL", (Kind.CONSOLIDATION,)
        ).fetchone()
    )
    if resumed is None:
        return Candidates(None, found)
    kind, bank, document, postponed = resumed
    return Candidates(Work(Kind(kind), bank, document, submitted=True, postponed=bool(postponed)), found)


def batchable(db: Connection, first: Work, demands: Sequence[Demand], now: float, limit: int) -> list[Work]:
    """The oldest documents that could share an operation with `first`. A write that has been blamed goes alone."""
    able = f"""max_run IS NULL AND {_READY} AND EXISTS (
        SELECT 1 FROM writes WHERE seq = first_seq AND kind = '{Kind.RETAIN}' AND state = '{WriteState.WAITING}'
        AND NOT attempts AND caller = coalesce(?, caller))"""
    head = db.execute(
        f"""SELECT (SELECT caller FROM writes WHERE seq = first_seq) FROM documents
            WHERE bank = ? AND document = ? AND {able}""",
        (first.bank, first.document, now, None),
    ).fetchone()
    if head is None:
        return []
    condition = f"bank = ? AND document != ? AND {able} ORDER BY position LIMIT ?"
    found = _documents(db, condition, first.bank, first.document, now, head[0], limit)
    waiting = [demand for demand in demands if demand.callers is None or head[0] in demand.callers]
    return [
        replace(work, urgent=True)
        if any(each.scope.covers(work.bank, work.document) and work.order <= each.up_to for each in waiting)
        else work
        for work in found
    ]


def demanded(db: Connection, demand: Demand, now: float) -> list[Work]:
    """The first ready document that a waiting request needs, or else the document that will be ready first."""
    inside, names = rows.within(demand.scope)
    condition = f"""{inside} AND EXISTS (
        SELECT 1 FROM writes WHERE bank = documents.bank AND document = documents.document AND {_DEMANDED})"""
    values = (*names, demand.up_to, _callers(demand))
    found = _documents(db, f"{condition} AND {_READY} ORDER BY position LIMIT 1", *values, now)
    found = found or _documents(db, f"{condition} ORDER BY not_before LIMIT 1", *values)
    return [replace(work, urgent=True) for work in found]


def _callers(demand: Demand) -> str | None:
    return None if demand.callers is None else " ".join(demand.callers)


def is_blocked(db: Connection, demand: Demand) -> bool:
    return bool(count_demanded(db, demand, limit=1))


def count_demanded(db: Connection, demand: Demand, limit: int = -1) -> int:
    inside, names = rows.within(demand.scope)
    query = f"SELECT count(*) FROM (SELECT 1 FROM writes WHERE {inside} AND {_DEMANDED} LIMIT ?)"
    return int(db.execute(query, (*names, demand.up_to, _callers(demand), limit)).fetchone()[0])


def newest_arrival(db: Connection) -> float:
    return float(db.execute("SELECT coalesce(max(last_at), 0) FROM documents").fetchone()[0])


def count_flushed(db: Connection, flush: Flush) -> int:
    """How many writes are left in the documents that the flush takes."""
    inside, names = rows.within(flush)
    query = f"SELECT total(writes) FROM documents WHERE {inside} AND first_at <= ?"
    return int(db.execute(query, (*names, flush.queued_by)).fetchone()[0])


def count_awaiting_key(db: Connection, demand: Demand) -> int:
    inside, names = rows.within(demand.scope)
    query = f"""SELECT count(*) FROM writes INDEXED BY writes_awaiting_key
                WHERE {inside} AND {rows.AWAITING_KEY} AND coalesce(instr(?, caller), 1)"""
    return int(db.execute(query, (*names, _callers(demand))).fetchone()[0])


def clear_backoff(db: Connection, scope: Scope) -> None:
    """Let what is backing off be tried at once."""
    condition, parameters = rows.within(scope)
    db.execute(f"UPDATE documents SET not_before = NULL WHERE not_before IS NOT NULL AND {condition}", parameters)
    db.execute("UPDATE pending_consolidations SET not_before = NULL WHERE coalesce(?, bank) = bank", (scope.bank,))


def works_in(db: Connection, scope: Scope) -> list[Work]:
    """One document in the scope that could be sent. If there is none, the first few documents that are held."""
    inside, names = rows.within(scope)
    free = f"{inside} AND (bank, document) NOT IN (SELECT bank, document FROM runs) AND NOT {_NEEDS_KEY} LIMIT 1"
    return _documents(db, free, *names) or _documents(db, f"{inside} LIMIT {_LOOKAHEAD}", *names)


def work_of(db: Connection, bank: str, document: str) -> Work | None:
    return next(iter(_documents(db, "bank = ? AND document = ?", bank, document)), None)


def _documents(db: Connection, condition: str, *parameters: object) -> list[Work]:
    found = db.execute(
        f"""SELECT d.*, w.kind, w.mode, w.size AS first_size, w.operation,
                   (SELECT {rows.BLOCKING} FROM operations WHERE id = w.operation) AS blocked,
                   (SELECT may_land_until FROM operations WHERE id = w.operation AND {rows.CLEARS_BY_ITSELF})
                   AS clears_at
            FROM (SELECT *, {_NEEDS_KEY} AS needs_key FROM documents WHERE {condition}) d
            CROSS JOIN writes w ON w.seq = d.first_seq""",
        parameters,
    )
    return [_work(row) for row in found]


def _work(row: Row) -> Work:
    most = max(row["first_size"], _LARGEST_MERGED_APPEND) if row["mode"] == "append" else inf
    return Work(
        Kind(row["kind"]),
        row["bank"],
        row["document"],
        size=min(row["size"], most),
        order=row["position"],
        first_at=row["first_at"],
        last_at=row["last_at"],
        not_before=max(row["not_before"] or -inf, (row["blocked"] and row["clears_at"]) or -inf),
        urgent=bool(row["urgent"]),
        submitted=row["operation"] is not None,
        stuck=bool(row["blocked"]) and row["clears_at"] is None,
        needs_key=bool(row["needs_key"]),
    )


def consolidations(db: Connection, now: float) -> list[Work]:
    found = db.execute(
        f"""SELECT rowid AS "order", bank, size, first_at, last_at, coalesce(not_before, 0) AS not_before,
                   EXISTS (SELECT 1 FROM documents WHERE bank = p.bank AND {_READY}) AS bank_has_documents
            FROM pending_consolidations p""",
        (now,),
    )
    return [Work(Kind.CONSOLIDATION, **row) for row in found]
