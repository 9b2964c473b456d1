"""The queries by which recall reads the queue."""

import json
from collections.abc import Collection, Sequence
from datetime import datetime
from sqlite3 import Connection, Row
from typing import NamedTuple

from hsgate.bank.tags import Tags
from hsgate.hindsight.bank_settings import Protections
from hsgate.queue import bodies, rows
from hsgate.queue.model import Json, Kind, Mode, tags_of
from hsgate.queue.schema import date_of
from hsgate.recall.passages import Source

_SHOWN = f"{rows.LIVE} AND NOT {rows.DELETED}"


class Queued(NamedTuple):
    """A write, without its content."""

    seq: int
    document: str
    size: int
    replaces: bool
    is_batch: bool
    tags: str
    """The write's tags, as JSON."""


def writes_since(db: Connection, bank: str, caller: str, seq: int) -> tuple[list[Queued], int]:
    """The caller's writes from that number on, oldest first, and the number of the queue's newest write."""
    query = f"""SELECT seq, document, size, mode = ?, kind = ?, tags FROM writes NOT INDEXED
                WHERE seq >= ? AND bank = ? AND caller = ? AND {_SHOWN} ORDER BY seq"""
    found = db.execute(query, (Mode.REPLACE, Kind.MULTI_ITEM, seq, bank, caller))
    return [Queued(*row) for row in found], rows.newest_seq(db)


def texts(db: Connection, seqs: Sequence[int]) -> list[tuple[Source, str]]:
    """The items of those writes, without any that were accepted under a protection that hides their text."""
    found = []
    for write in rows.numbered(db, seqs):
        protections = Protections.of_write(write["protections"])
        # Python parses the body, since SQLite's JSON functions take ten times its size in memory. It is decoded first,
        # so that its bytes are freed before it is parsed.
        for number, item in enumerate(json.loads(bodies.read(db, write).decode()).get("items", ())):
            if protections.for_strategy(item.get("strategy")).shows_text:
                found.append((_source_of(write["seq"], number, item), _text_in(item["content"])))
    return found


def is_shown(db: Connection, seq: int) -> bool:
    """Whether a write is still queued, and has been neither superseded nor deleted."""
    return db.execute(f"SELECT 1 FROM writes WHERE seq = ? AND {_SHOWN}", (seq,)).fetchone() is not None


def document_written_next(db: Connection, seq: int, within_seconds: float) -> str | None:
    """The document of the same caller's next write in the same bank, if that came soon after and by itself."""
    query = f"""SELECT document, accepted_at - own_time, kind FROM writes NOT INDEXED,
                    (SELECT bank AS own_bank, caller AS own_caller, accepted_at AS own_time FROM writes WHERE seq = ?1)
                WHERE seq BETWEEN ?1 + 1 AND ?1 + 1000 AND bank = own_bank AND caller = own_caller AND {_SHOWN}
                ORDER BY seq LIMIT 2"""
    following = db.execute(query, (seq,)).fetchall()
    together = [document for document, seconds, _ in following if 0 < seconds == following[0][1] <= within_seconds]
    return together[0] if len(together) == 1 and following[0][2] == Kind.RETAIN else None


def tags_by_document(db: Connection, bank: str, caller: str, documents: Collection[str]) -> dict[str, Tags]:
    """The future tags of those of the documents that have queued writes."""
    query = f"""SELECT max(seq) FROM writes WHERE bank = ? AND caller = ? AND {_SHOWN}
                AND document IN (SELECT value FROM json_each(?)) GROUP BY document"""
    newest = [seq for (seq,) in db.execute(query, (bank, caller, json.dumps(list(documents))))]
    return {row["document"]: _tags_after(db, row) for row in rows.numbered(db, newest)}


def with_restored_writes(db: Connection, bank: str, caller: str, documents: Collection[str]) -> list[str]:
    """Those of the documents whose first write comes from a backup, and has not been sent since."""
    query = """SELECT d.document FROM json_each(?) CROSS JOIN documents d ON d.bank = ? AND d.document = value
               CROSS JOIN writes w ON seq = first_seq WHERE caller = ? AND restored AND state = 'waiting'"""
    return [name for (name,) in db.execute(query, (json.dumps(list(documents)), bank, caller))]


def any_delivered(db: Connection, bank: str, since: float) -> bool:
    query = "SELECT 1 FROM receipts WHERE ended_at >= ? AND bank = ? AND status = 'completed'"
    return db.execute(query, (since, bank)).fetchone() is not None


def _source_of(seq: int, number: int, item: Json) -> Source:
    stamp, entities = date_of(item["timestamp"]), tuple(entity["text"] for entity in item.get("entities") or ())
    time = None if stamp in (None, "unset") else datetime.fromisoformat(str(stamp))
    return Source(seq, number, time, item.get("context"), entities, item.get("metadata"), item.get("strategy"))


def _text_in(content: str | list[Json]) -> str:
    """An item's text, without its attachments."""
    if isinstance(content, str):
        return content
    return "\n".join(block["text"] for block in content if block["type"] == "text")


def _tags_after(db: Connection, newest: Row) -> Tags:
    of_items = []
    if newest["kind"] == Kind.MULTI_ITEM:
        body = rows.load_write(db, newest).body
        of_items = [tags_of(body | {"items": [item]}) for item in body["items"]]
    return Tags(newest["seq"], json.loads(newest["tags"]), of_items)
