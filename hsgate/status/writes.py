"""Where each write is: the queue's writes and the fates of those that have left it, as one list."""

import json
from datetime import tzinfo
from sqlite3 import Connection, Row

from hsgate import prose
from hsgate.drain.failures import KEY_REFUSED
from hsgate.queue import lifecycle, rows
from hsgate.queue.dead_letters import WEAKER_PROTECTIONS
from hsgate.queue.fates import Fate
from hsgate.queue.lifecycle import WriteState
from hsgate.queue.model import Json, Scope
from hsgate.status.queries import folded, matches

_COMMON = ("bank", "document", "caller", "mode", "accepted_at", "changed_at", "operation")
_FATES = {
    "waiting": "Queued",
    "submitted": "Sent to Hindsight, which has not finished it",
    "set_aside": "Set aside",
    Fate.DELIVERED: "Delivered",
    Fate.SUPERSEDED: "Superseded by a later replace",
    Fate.DELETED: "Deleted by a client",
    Fate.CANCELLED: "Cancelled by its client",
    Fate.DROPPED: "Dropped by the operator",
}


def page(
    db: Connection, scope: Scope, after: int, limit: int, search: str, *, set_aside: bool, ended: bool, newest: bool
) -> list[Json]:
    """One page of writes. With `ended`, it includes superseded writes, and writes that have left the queue."""
    inside, names = rows.within(scope)
    beyond = "seq < ?" if newest and after else "seq > ?"
    rest = f"{inside} AND {beyond} AND {matches(db, search, 'bank', 'document')} ORDER BY seq {'DESC' * newest} LIMIT ?"
    parameters, states = (*names, after, folded(search), limit), "1" if ended else rows.SHOWN
    query = f"SELECT * FROM writes WHERE {rows.SET_ASIDE if set_aside else states} AND {rest}"
    found = [queued(db, row) for row in db.execute(query, parameters).fetchall()]
    if ended and not set_aside:
        found += map(_ended, db.execute(f"SELECT * FROM fates WHERE {rest}", parameters))
    return sorted(found, key=lambda each: each["write"], reverse=newest)[:limit]


def queued(db: Connection, row: Row) -> Json:
    earlier = f"SELECT count(*) FROM writes WHERE bank = ? AND document = ? AND seq < ? AND {rows.SET_ASIDE}"
    set_aside, error = row["state"] in lifecycle.SET_ASIDE, row["error"] or ""
    is_superseded, place = row["state"] == WriteState.SUPERSEDED, (row["bank"], row["document"], row["seq"])
    return _common(row) | {
        "state": Fate.SUPERSEDED if is_superseded else lifecycle.NAMES[row["state"]].operator,
        "is_queued": not is_superseded,
        "is_deleted": row["state"] in lifecycle.DELETED,
        "attempts": row["attempts"],
        "error": row["error"],
        "tags": json.loads(row["tags"]),
        "key_refused": set_aside and error.startswith(KEY_REFUSED),
        "weaker_protections": set_aside and error.startswith(WEAKER_PROTECTIONS),
        "earlier_set_aside": db.execute(earlier, place).fetchone()[0] if set_aside else 0,
    }


def content(db: Connection, seq: int) -> Json:
    for write in (rows.load_write(db, row) for row in rows.numbered(db, [seq])):
        file = write.body.get("file")
        text = f"An uploaded file of {prose.size(file['size'])}." if file else "\n".join(write.texts)
        return {"content": write.body, "content_text": text}
    return {}


def in_words(write: Json, zone: tzinfo) -> Json:
    """A write with two sentences: what it is, and its fate."""
    fate = _FATES[Fate.DELETED if write.get("is_deleted") else write["state"]]
    fate += f" on {prose.moment(write['changed_at'], zone)}" if write["changed_at"] else ""
    fate += f", after {prose.count(write['attempts'], 'attempt')}." if write["attempts"] else "."
    if write["state"] == Fate.DELIVERED and write["new_facts"] is not None:
        fate += f" That delivery gave {prose.count(write['new_facts'], 'fact')}."
    elif write["state"] == Fate.DELIVERED and write["document_facts"] is not None:
        fate += f" The document then had {prose.count(write['document_facts'], 'fact')}."
    text = f"{write['mode'].title()} of {prose.size(write['bytes'])}, {prose.moment(write['accepted_at'], zone)}"
    return write | {"text": text, "fate": fate}


def _ended(row: Row) -> Json:
    facts = {name: row[name] for name in ("new_facts", "document_facts")}
    return _common(row) | facts | {"state": row["fate"], "is_queued": False, "attempts": 0, "error": None}


def _common(row: Row) -> Json:
    return {"cursor": row["seq"], "write": row["seq"], "bytes": row["size"]} | {name: row[name] for name in _COMMON}
