"""The queries by which status reads the queue."""

import re
from dataclasses import replace
from sqlite3 import Connection, Row

from hsgate.queue import merge, rows
from hsgate.queue.model import Json, Kind, Mode, Scope, Write
from hsgate.queue.rows import TOTALS, used_bytes
from hsgate.recall.words import fold
from hsgate.schedule import backlog
from hsgate.schedule.policy import Work
from hsgate.status.estimate import BYTES_PER_TOKEN, BacklogSample, Counts, Failing, SampledDocument
from hsgate.status.records import Sample

_MOST_DOCUMENTS, _MOST_WRITES = 256, 512  # In a sample of the backlog.
_LARGEST_READ = 20_000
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


def oldest_documents(db: Connection, max_append_tokens: int) -> BacklogSample:
    """The runs that the oldest documents would be sent as. It reads a bounded part of the queue."""
    documents, writes, size = [], 0, 0
    for bank, name in db.execute("SELECT bank, document FROM documents ORDER BY position LIMIT ?", (_MOST_DOCUMENTS,)):
        found = db.execute(
            f"SELECT * FROM writes WHERE bank = ? AND document = ? AND {rows.LIVE} ORDER BY seq LIMIT ?",
            (bank, name, _MOST_WRITES - writes),
        ).fetchall()
        if not found:
            break
        documents.append(SampledDocument((bank, found[0]["caller"]), _runs(db, found, max_append_tokens)))
        writes, size = writes + len(found), size + sum(row["size"] for row in found)
    return BacklogSample(documents, writes, size)


def _runs(db: Connection, found: list[Row], max_append_tokens: int) -> list[Work]:
    """The runs that a document's writes would form. A large write is not read, and is taken to go by itself."""
    runs: list[Work] = []
    head: Write | None = None
    for row in found:
        write = rows.load_write(db, row) if len(found) > 1 and row["size"] <= _LARGEST_READ else None
        if head and write and _joins(head, write, runs[-1], max_append_tokens):
            runs[-1] = replace(runs[-1], size=runs[-1].size + len(write.texts[0]))
        else:
            runs.append(Work(Kind(row["kind"]), row["bank"], row["document"], size=row["size"]))
            head = write
    return runs


def _joins(head: Write, write: Write, run: Work, max_append_tokens: int) -> bool:
    has_room = head.mode is Mode.REPLACE or run.size < max_append_tokens * BYTES_PER_TOKEN
    return has_room and len(merge.first_run([head, write], None)) == 2
