"""A caller's own writes: reading them back, and following its patches."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from sqlite3 import Connection

from hsgate.bank.overlay import document_after, row_after
from hsgate.drain import operations
from hsgate.hindsight.bank_settings import Protection, Protections
from hsgate.queue import rows
from hsgate.queue.model import Json, Run, Scope, Write

_OWN = f"bank = ? AND document = ? AND caller = ? AND {rows.LIVE}"


@dataclass(slots=True)
class Listed:
    document: str
    first_seq: int
    recreated: bool
    """It was deleted, so whatever Hindsight holds of it is on its way out."""
    deleted: bool = True
    appends: bool = True
    """Its writes only add to the stored text."""
    text_is_known: bool = True
    """Not if it comes from a file that Hindsight has yet to convert, or is to be screened for secrets."""
    text_is_kept: bool = True
    tags: Sequence[str] = ()
    first_at: float = 0
    last_at: float = 0
    has_text: bool = False
    """Its writes hold the text that was searched for."""


def has_upload(db: Connection, bank: str, name: str, caller: str) -> bool:
    query = f"SELECT 1 FROM writes WHERE {_OWN} AND file IS NOT NULL AND NOT {rows.DELETED}"
    return db.execute(query, (bank, name, caller)).fetchone() is not None


def protection(db: Connection, bank: str, name: str, caller: str, protections: Protections) -> Protection:
    """The strictest that applies to any of the document's writes. All the items of a write have one strategy."""
    if not protections.by_strategy:
        return protections.of_bank
    query = f"""SELECT DISTINCT json_extract(CAST(body AS TEXT), '$.items[0].strategy')
                FROM writes JOIN bodies USING (seq) WHERE {_OWN} AND NOT {rows.DELETED}"""
    return protections.strictest(strategy for (strategy,) in db.execute(query, (bank, name, caller)))


def progress(db: Connection, bank: str, name: str, caller: str) -> object:
    """Changes whenever a write may have passed from the queue into the stored document."""
    query = f"SELECT seq, landed FROM writes WHERE {_OWN} ORDER BY seq LIMIT 1"
    return tuple(db.execute(query, (bank, name, caller)).fetchone() or ())


def document(db: Connection, bank: str, name: str, caller: str, stored: Json | None) -> tuple[object, Json | None]:
    """Its `progress`, and `stored` with the queued writes applied."""
    return progress(db, bank, name, caller), document_after(stored, *_writes(db, bank, name, caller))


def listing(db: Connection, bank: str, caller: str, search: str, protections: Protections) -> dict[str, Listed]:
    """The caller's queued documents, the one written last first."""
    found: dict[str, Listed] = {}
    for seq, name, revoked, mode, tags, at, file in db.execute(
        f"""SELECT seq, document, {rows.DELETED}, mode, tags, accepted_at, file FROM writes
            WHERE bank = ? AND caller = ? AND {rows.LIVE} ORDER BY seq""",
        (bank, caller),
    ):
        entry = found[name] = found.pop(name) if name in found else Listed(name, seq, recreated=bool(revoked))
        entry.appends &= mode == "append" and not revoked
        if not revoked:
            entry.text_is_known &= file is None
            entry.deleted, entry.tags, entry.first_at, entry.last_at = False, json.loads(tags), entry.first_at or at, at
    for entry in found.values():
        applied = protection(db, bank, entry.document, caller, protections)
        entry.text_is_known &= not applied.screens_secrets
        entry.text_is_kept = applied.stores_text
        if search and entry.text_is_known and entry.text_is_kept:
            shown = document_after(None, *_writes(db, bank, entry.document, caller))
            entry.has_text = shown is not None and search.lower() in shown["original_text"].lower()
    return dict(reversed(found.items()))


def listed_rows(
    db: Connection, bank: str, caller: str, entries: Sequence[Listed], stored: dict[str, Json]
) -> dict[str, Json]:
    """Leaves out a document that the drain has moved on since it was listed."""
    found = {}
    for entry in entries:
        writes, run = _writes(db, bank, entry.document, caller)
        unmoved = bool(writes) and writes[0].seq == entry.first_seq
        if unmoved and (row := row_after(stored.get(entry.document), writes, run, appends=entry.appends)):
            found[entry.document] = row
    return found


def count(db: Connection, bank: str, caller: str) -> int:
    query = f"SELECT total(writes) FROM counters WHERE bank = ? AND caller = ? AND {rows.LIVE}"
    return int(db.execute(query, (bank, caller)).fetchone()[0])


def patch(db: Connection, bank: str, name: str, caller: str, changes: Json, up_to: int) -> bool | None:
    """Returns what `rows.makes_document_exist` does."""
    chosen = f"bank = ?2 AND document = ?3 AND caller = ?4 AND seq <= ?5 AND NOT {rows.DELETED}"
    merged, values = "json_patch(coalesce(patch, '{}'), ?1)", (json.dumps(changes), bank, name, caller, up_to)
    db.execute(
        f"UPDATE writes SET patch = {merged}, tags = coalesce(json_extract(?1, '$.tags'), tags) WHERE {chosen}", values
    )
    db.execute(
        f"""UPDATE runs SET patch = {merged}
            WHERE document = ?3 AND operation IN (SELECT operation FROM writes WHERE {chosen})""",
        values,
    )
    return rows.makes_document_exist(db, bank, name, [caller], up_to)


def _writes(db: Connection, bank: str, name: str, caller: str) -> tuple[list[Write], Run | None]:
    found = rows.select(db, Scope(bank, name), f"{rows.LIVE} AND caller = ?", caller)
    sent = next((row["operation"] for row in found if row["operation"]), None)
    operation = operations.load(db, sent) if sent else None
    runs = operation.runs if operation else ()
    return [rows.load_write(db, row) for row in found], next((run for run in runs if run.document == name), None)
