"""What an operator is shown."""

import re
from sqlite3 import Connection

from hsgate.queue import rows
from hsgate.queue.model import Json, Scope
from hsgate.queue.rows import TOTALS, used_bytes
from hsgate.recall.words import fold
from hsgate.schedule import backlog
from hsgate.status.estimate import Counts, Failing
from hsgate.status.records import Sample

_BYTES = f"coalesce(sum(size * ({rows.LIVE})), 0) AS bytes"


def counts(db: Connection) -> Counts:
    inflight, wholly = db.execute(
        f"""SELECT count(DISTINCT operation), coalesce(sum(sent = writes), 0) FROM (
                SELECT operation, writes, (SELECT count(*) FROM writes
                                           WHERE operation = r.operation AND document = r.document AND {rows.LIVE}) sent
                FROM runs r CROSS JOIN documents USING (bank, document)) WHERE sent"""
    ).fetchone()
    documents = int(db.execute("SELECT total(documents) FROM banks").fetchone()[0])
    live, set_aside, size = db.execute(f"SELECT {TOTALS}, {_BYTES} FROM counters").fetchone()
    oldest = db.execute("SELECT first_at FROM documents ORDER BY position LIMIT 1").fetchone()
    consolidations = db.execute("SELECT count(*) FROM pending_consolidations").fetchone()[0]
    return Counts(
        documents=documents,
        pending=documents - wholly,
        inflight=inflight,
        writes=live,
        set_aside=set_aside,
        size=size,
        file_size=used_bytes(db),
        consolidations=consolidations,
        oldest_at=oldest[0] if oldest else None,
    )


def failing(db: Connection) -> Failing | None:
    """Documents that have failed, and will go again by themselves."""
    found = db.execute(
        f"""SELECT count(*) OVER (), d.bank, d.document, error FROM documents d CROSS JOIN writes ON seq = first_seq
            LEFT JOIN operations ON id = operation
            WHERE position IN (SELECT position FROM documents WHERE not_before IS NOT NULL
                               UNION SELECT position FROM runs CROSS JOIN documents USING (bank, document))
            AND iif(operation IS NULL, failures, postponed AND {rows.CLEARS_BY_ITSELF})
            ORDER BY not_before LIMIT 1"""
    ).fetchone()
    work = backlog.work_of(db, found["bank"], found["document"]) if found else None
    return Failing(found[0], work, found["error"]) if work else None


def banks(db: Connection, limit: int = -1, *, after: str | None = None, search: str = "") -> list[Json]:
    """The banks with writes: the largest first or, with `after`, by name."""
    found = db.execute(
        f"""SELECT bank AS cursor, bank, coalesce(documents, 0) AS documents, {TOTALS}, {_BYTES}
            FROM counters LEFT JOIN banks USING (bank) WHERE coalesce(bank > ?, 1) AND {matches(db, search, "bank")}
            GROUP BY bank ORDER BY {"bytes DESC" if after is None else "bank"} LIMIT ?""",
        (after, folded(search), limit),
    )
    return [dict(row) for row in found]


def documents(db: Connection, scope: Scope, after: int, limit: int, search: str = "") -> list[Json]:
    condition, parameters = rows.within(scope)
    searched = ("bank", "document") if "/" in search else ("document",)
    found = db.execute(
        f"""SELECT position AS cursor, d.bank, d.document, writes, d.size AS bytes, first_at,
                   attempts, error, operation
            FROM (SELECT * FROM documents WHERE {condition} AND position > ? AND {matches(db, search, *searched)}
                  ORDER BY position LIMIT ?) d
            CROSS JOIN writes ON seq = first_seq ORDER BY position""",
        (*parameters, after, folded(search), limit),
    )
    return [dict(row) for row in found]


def matches(db: Connection, search: str, *columns: str) -> str:
    """A condition with one parameter, which is the folded search."""
    if not folded(search):
        return "? = ''"
    db.create_function("folded", 1, folded, deterministic=True)
    place = " || '/' || ".join(columns)
    return f"instr(folded({place}), ?)"


def folded(name: str) -> str:
    """A name as it is searched. The page prints a bank and a document with spaces around the slash."""
    return re.sub(" ?/ ?", "/", " ".join(fold(name).split()))


def samples(db: Connection) -> list[Sample]:
    return [Sample(*row) for row in db.execute("SELECT * FROM samples")]
