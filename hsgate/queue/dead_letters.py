"""Retrying and dropping set-aside writes. Each takes the numbers of a group of writes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from operator import add
from sqlite3 import Connection, Row

from hsgate.queue import delete_log, lifecycle, rows, versions
from hsgate.queue.lifecycle import Change, WriteState
from hsgate.queue.model import Json, Mode, Scope

WEAKER_PROTECTIONS = "The bank no longer has the protections under which this write was accepted"
"""How the error begins of a write that is set aside for that."""


@dataclass(frozen=True, slots=True)
class Done:
    changed: int = 0
    left: int = 0
    moved_on: int = 0
    """How many had changed since the operator saw them, and were not touched."""
    superseded: int = 0
    """How many were retried, but will not be sent, since a newer replace of their document is queued."""
    out_of_order: int = 0
    """How many of the changed are appends that will now come after a later append, which has been delivered."""

    def __add__(self, other: "Done") -> "Done":
        return Done(*map(add, astuple(self), astuple(other)))


@dataclass(frozen=True, slots=True)
class Selection:
    scope: Scope
    write: int | None = None
    caller: str | None = None
    waiting_too: bool = False
    up_to: int | None = None
    """The highest write number to touch."""


def select(db: Connection, chosen: Selection) -> list[list[int]]:
    return rows.in_groups(db, *_condition(chosen))


def in_groups(db: Connection, seqs: Sequence[int]) -> list[list[int]]:
    """Split write numbers into groups for one transaction each. The last group has those that have left the queue."""
    groups = rows.in_groups(db, "seq IN (SELECT value FROM json_each(?))", [json.dumps(seqs)])
    return [*groups, sorted(set(seqs).difference(*groups))]


def states(db: Connection, chosen: Selection) -> dict[int, str]:
    condition, parameters = _condition(chosen)
    return dict(db.execute(f"SELECT seq, state FROM writes WHERE {condition}", parameters).fetchall())


def totals(db: Connection, chosen: Selection) -> Json:
    condition, parameters = _condition(chosen)
    query = f"""SELECT count(*) AS writes, count(DISTINCT json_array(bank, document)) AS documents,
                       count(DISTINCT bank) AS banks, min(bank) AS bank, min(document) AS document,
                       total(size) AS bytes, coalesce(max(seq), 0) AS up_to
                FROM writes WHERE {condition} AND {rows.SHOWN}"""
    # What else it does to those documents.
    others = f"""
        WITH chosen AS (SELECT * FROM writes WHERE {condition}),
             rest AS (SELECT w.state, w.mode, w.seq, c.first, c.replaces FROM writes w JOIN (
                          SELECT bank, document, caller, min(seq) AS first,
                                 max(mode = 'replace' AND {rows.LIVE}) AS replaces
                          FROM chosen GROUP BY bank, document, caller) c USING (bank, document, caller)
                      WHERE w.seq NOT IN (SELECT seq FROM chosen))
        SELECT (SELECT count(*) FROM chosen WHERE NOT {rows.SHOWN}) AS superseded,
               EXISTS (SELECT 1 FROM rest WHERE replaces AND seq < first AND NOT {rows.SHOWN}) AS revives,
               (SELECT count(*) FROM rest WHERE seq > first AND mode = 'append' AND {rows.LIVE}) AS later"""
    first = f"SELECT DISTINCT bank, document FROM writes WHERE {condition} AND {rows.SHOWN} ORDER BY seq LIMIT 3"
    named = {"first_documents": [tuple(row) for row in db.execute(first, parameters)]}
    return dict(db.execute(query, parameters).fetchone()) | dict(db.execute(others, parameters).fetchone()) | named


def callers(db: Connection, chosen: Selection) -> list[Json]:
    """Each caller of the selected writes, with its banks and its number of writes.

    A caller's id shows nothing of its key.
    """
    condition, parameters = _condition(chosen)
    found = db.execute(
        f"""SELECT caller, count(*) AS writes, min(accepted_at) AS first_at, json_group_array(DISTINCT bank) AS banks
            FROM writes WHERE {condition} GROUP BY caller ORDER BY first_at""",
        parameters,
    )
    return [dict(row) | {"banks": json.loads(row["banks"])} for row in found]


def retried_with(db: Connection, group: Sequence[int]) -> dict[int, Row]:
    """The set-aside writes in `group`, and any others that must be retried together with them, by their numbers."""
    chosen = {row["seq"]: row for row in rows.numbered(db, group, rows.SET_ASIDE)}
    for operation in {row["operation"] for row in chosen.values()} - {None}:  # It is polled as a whole.
        chosen |= {
            row["seq"]: row for row in rows.select(db, Scope(), f"operation = ? AND {rows.SET_ASIDE}", operation)
        }
    for sent in [row for row in chosen.values() if row["operation"]]:  # The versions that it supersedes end with it.
        scope, earlier = Scope(sent["bank"], sent["document"]), f"{rows.AWAITING_KEY} AND caller = ? AND seq < ?"
        chosen |= {row["seq"]: row for row in rows.select(db, scope, earlier, sent["caller"], sent["seq"])}
    return chosen


def retry(db: Connection, group: Sequence[int], key: str | None, now: float, *, unprotected: bool = False) -> Done:
    """Put writes back in line, except those that would overwrite newer content.

    With `unprotected`, those that were set aside for the bank's weaker protections give up their own.
    """
    chosen = retried_with(db, group)
    # No key can deliver these any more, so later writes must stop waiting for them.
    overtaken = [row for row in chosen.values() if row["state"] == WriteState.NEEDS_KEY and _would_overwrite(row)]
    versions.move(db, overtaken, Change.SET_ASIDE, now)
    writes = [row for row in chosen.values() if not _would_overwrite(row)]
    for row in writes:
        db.execute("UPDATE writes SET attempts = 0, error = NULL, restored = 0 WHERE seq = ?", (row["seq"],))
        if unprotected and (row["error"] or "").startswith(WEAKER_PROTECTIONS):
            db.execute("UPDATE writes SET protections = NULL WHERE seq = ?", (row["seq"],))
        if key:
            rows.give_to(db, rows.caller_of(row).with_key(key), [row])
    versions.move(db, rows.numbered(db, [row["seq"] for row in writes]), Change.RETRY, now)
    # A retried write may also be absorbed, and so leave the queue, if its document has very many versions.
    live = rows.numbered(db, [row["seq"] for row in writes], rows.LIVE)
    return Done(
        changed=len(live),
        left=len(chosen) - len(writes),
        superseded=len(writes) - len(live),
        out_of_order=sum(bool(row["overtaken"]) and not (row["operation"] or row["landed"]) for row in live),
    )


def drop(
    db: Connection, group: Sequence[int], now: float, seen: Mapping[int, str] | None = None
) -> tuple[Done, list[str]]:
    """Delete the writes in `group`. Returns the counts, and an entry for the log of deletes for each write.

    With `seen`, a write is left if its state is no longer the one that the operator saw.

    One that Hindsight may be working on is left, since dropping it would not stop it.
    """
    chosen = [row for row in rows.numbered(db, group) if seen is None or seen[row["seq"]] == row["state"]]
    writes = [row for row in chosen if lifecycle.allows(WriteState(row["state"]), Change.DROP)]
    versions.move(db, writes, Change.DROP, now)
    done = Done(len(writes), len(chosen) - len(writes), len(group) - len(chosen))
    return done, [delete_log.subject_of_write(row) for row in writes]


def _condition(chosen: Selection) -> tuple[str, tuple[object, ...]]:
    inside, names = rows.within(chosen.scope)
    conditions = [inside, "1" if chosen.waiting_too else rows.SET_ASIDE]
    tests = {"seq = ?": chosen.write, "caller = ?": chosen.caller, "seq <= ?": chosen.up_to}
    given = {test: value for test, value in tests.items() if value is not None}
    return " AND ".join([*conditions, *given]), (*names, *given.values())


def _would_overwrite(row: Row) -> bool:
    unsent = not row["operation"] and not row["landed"]
    return unsent and bool(row["overtaken"]) and Mode.REPLACE in (row["mode"], row["overtaken"])
