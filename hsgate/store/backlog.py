"""What the drain chooses from. The cost of each read depends on the number of banks, not of documents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from sqlite3 import Connection, Row

from hsgate.core.policy import TURNS_PER_ROUND, Work
from hsgate.core.writes import Scope
from hsgate.store import rows

_BANKS_CONSIDERED = 16
_LOOKAHEAD = 32  # Documents in each bank among which to find one that fits.
_LARGEST_MERGED_APPEND = 50_000  # About the bytes in 10,000 tokens of prose.

_READY = "coalesce(not_before, 0) <= ?"


@dataclass(frozen=True, slots=True)
class Candidates:
    in_flight: Work | None
    """An operation to go back to before anything else: Hindsight may be running it."""
    documents: list[Work]
    owed: list[Work]


def candidates(db: Connection, now: float, flushes: Sequence[Scope], turns: Mapping[str, int]) -> Candidates:
    heads = db.execute(
        f"""SELECT bank, (SELECT place FROM documents d WHERE d.bank = b.bank AND {_READY} ORDER BY place LIMIT 1) head
            FROM banks b WHERE head IS NOT NULL ORDER BY head""",
        (now,),
    ).fetchall()
    banks = sorted((row["bank"] for row in heads), key=lambda bank: turns.get(bank, 0) >= TURNS_PER_ROUND)

    found = _documents(db, f"urgent AND {_READY} ORDER BY place LIMIT 1", now)
    found += _documents(db, "not_before > ? ORDER BY not_before LIMIT 1", now)
    for bank in banks[:_BANKS_CONSIDERED]:
        found += _documents(db, f"bank = ? AND {_READY} ORDER BY place LIMIT {_LOOKAHEAD}", bank, now)
    for condition, parameters in map(rows.within, flushes):
        found += _documents(db, f"{condition} AND {_READY} ORDER BY place LIMIT 1", *parameters, now)

    watched = db.execute(
        # Taking a deleted document out again costs the model nothing, and does not wait for a window.
        f"""SELECT bank, document FROM operations o CROSS JOIN documents USING (bank, document)
            WHERE watched
               OR (revoked AND {_READY} AND EXISTS (SELECT 1 FROM writes WHERE operation = o.id AND NOT dead))
            ORDER BY watched DESC""",
        (now,),
    ).fetchone()
    consolidating = db.execute("SELECT bank, NULL FROM debts WHERE operation IS NOT NULL").fetchone()
    taken_up = watched or consolidating
    return Candidates(
        Work(taken_up[0], taken_up[1], submitted=True) if taken_up else None, found, _owed(db, set(banks))
    )


def release(db: Connection, scope: Scope) -> None:
    """Let what is backing off be tried at once."""
    condition, parameters = rows.within(scope)
    db.execute(f"UPDATE documents SET not_before = NULL WHERE not_before IS NOT NULL AND {condition}", parameters)
    db.execute("UPDATE debts SET not_before = NULL WHERE coalesce(?, bank) = bank", (scope.bank,))


def work_of(db: Connection, bank: str, document: str) -> Work | None:
    return next(iter(_documents(db, "bank = ? AND document = ?", bank, document)), None)


def _documents(db: Connection, condition: str, *parameters: object) -> list[Work]:
    found = db.execute(
        f"""SELECT d.*, w.mode, w.size AS first_size, w.operation
            FROM (SELECT * FROM documents WHERE {condition}) d CROSS JOIN writes w ON w.seq = d.first_seq""",
        parameters,
    )
    return [_work(row) for row in found]


def _work(row: Row) -> Work:
    most = max(row["first_size"], _LARGEST_MERGED_APPEND) if row["mode"] == "append" else inf
    return Work(
        row["bank"],
        row["document"],
        size=min(row["size"], most),
        order=row["place"],
        first_at=row["first_at"],
        last_at=row["last_at"],
        not_before=row["not_before"] or -inf,
        urgent=bool(row["urgent"]),
        submitted=row["operation"] is not None,
    )


def _owed(db: Connection, banks_with_documents: set[str]) -> list[Work]:
    return [
        Work(
            row["bank"],
            None,
            size=row["size"],
            order=row["rowid"],
            first_at=row["first_at"],
            last_at=row["last_at"],
            not_before=row["not_before"] or -inf,
            bank_has_documents=row["bank"] in banks_with_documents,
        )
        for row in db.execute("SELECT rowid, * FROM debts")
    ]
