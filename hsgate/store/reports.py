"""What an operator is shown."""

import json
from dataclasses import dataclass
from sqlite3 import Connection, Row

from hsgate.core.writes import Json, Scope
from hsgate.store import rows


@dataclass(frozen=True, slots=True)
class Counts:
    documents: int
    pending: int
    """Documents with a write that is waiting."""
    inflight: int
    writes: int
    dead: int
    size: int
    file_size: int
    consolidations: int
    oldest_at: float | None


def counts(db: Connection) -> Counts:
    inflight, wholly = db.execute(
        """SELECT count(*), coalesce(sum(sent = writes), 0) FROM (
               SELECT d.writes, (SELECT count(*) FROM writes w WHERE w.operation = o.id AND NOT w.dead) AS sent
               FROM operations o CROSS JOIN documents d USING (bank, document)) WHERE sent"""
    ).fetchone()
    documents = int(db.execute("SELECT total(documents) FROM banks").fetchone()[0])
    live, dead, size = map(int, db.execute("SELECT total(live), total(dead), total(size) FROM tallies").fetchone())
    oldest = db.execute("SELECT first_at FROM documents ORDER BY place LIMIT 1").fetchone()
    owed = db.execute("SELECT count(*) FROM debts").fetchone()[0]
    return Counts(documents, documents - wholly, inflight, live, dead, size, used_bytes(db), owed, oldest and oldest[0])


def used_bytes(db: Connection) -> int:
    query = """SELECT (page_count - freelist_count) * page_size
               FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
    return int(db.execute(query).fetchone()[0])


def tally(db: Connection, scope: Scope) -> Json:
    condition, parameters = rows.within(scope)
    source = "tallies" if scope.document is None else "(SELECT bank, document, NOT dead AS live, dead FROM writes)"
    live, dead = db.execute(f"SELECT total(live), total(dead) FROM {source} WHERE {condition}", parameters).fetchone()
    return {"writes": int(live), "set_aside": int(dead)}


def banks(db: Connection, limit: int = -1) -> list[Json]:
    found = db.execute(
        """SELECT bank, coalesce(documents, 0) AS documents, sum(live) AS writes, sum(dead) AS set_aside,
                  sum(size) AS bytes
           FROM tallies LEFT JOIN banks USING (bank) GROUP BY bank ORDER BY bytes DESC LIMIT ?""",
        (limit,),
    )
    return [dict(row) for row in found]


def savings(db: Connection) -> Json:
    """Over the writes that have left the queue: what came in, and what went out in its place."""
    saved = rows.meta(db, "savings", {})
    return {name: saved.get(name, 0) for name in ("writes", "operations", "bytes_accepted", "bytes_submitted")}


def documents(db: Connection, scope: Scope, after: int, limit: int) -> list[Json]:
    condition, parameters = rows.within(scope)
    found = db.execute(
        f"""SELECT place AS cursor, d.bank, d.document, writes, d.size AS bytes, first_at, attempts, error, operation
            FROM (SELECT * FROM documents WHERE {condition} AND place > ? ORDER BY place LIMIT ?) d
            CROSS JOIN writes ON seq = first_seq ORDER BY place""",
        (*parameters, after, limit),
    )
    return [dict(row) for row in found]


def writes(db: Connection, scope: Scope, after: int, limit: int, *, only_dead: bool, content: bool) -> list[Json]:
    condition, parameters = rows.within(scope)
    found = db.execute(
        f"SELECT * FROM writes WHERE {'dead AND' if only_dead else ''} {condition} AND seq > ? ORDER BY seq LIMIT ?",
        (*parameters, after, limit),
    ).fetchall()
    return [_describe(row) | ({"content": rows.load_write(db, row).body} if content else {}) for row in found]


def _describe(row: Row) -> Json:
    return {
        "cursor": row["seq"],
        "write": row["seq"],
        "state": "set_aside" if row["dead"] else "submitted" if row["operation"] else "waiting",
        "bytes": row["size"],
        "tags": json.loads(row["tags"]),
        **{key: row[key] for key in ("bank", "document", "mode", "accepted_at", "attempts", "error", "operation")},
    }
