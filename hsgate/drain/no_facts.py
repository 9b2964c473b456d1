"""Documents from which Hindsight extracted no facts: how many in all, and the last few by name."""

from collections.abc import Sequence
from sqlite3 import Connection

from hsgate.queue import meta
from hsgate.queue.model import Json

_NAMED = 20


def get(db: Connection) -> Json:
    found: Json = meta.get(db, "no_facts", {"count": 0, "latest": []})
    return found


def add(db: Connection, bank: str, documents: Sequence[str], now: float) -> None:
    before, new = get(db), [{"bank": bank, "document": document, "at": now} for document in documents]
    meta.put(db, "no_facts", {"count": before["count"] + len(new), "latest": [*new, *before["latest"]][:_NAMED]})
