"""A caller's own writes: reading them back, and following its patches."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from sqlite3 import Connection, Row

from hsgate.bank.overlay import Listed, applied, document_after, row_after, tags_depend_on_earlier_text
from hsgate.bank.trigrams import Narrowed, Trigrams
from hsgate.drain import operations
from hsgate.hindsight.bank_settings import Protection, Protections
from hsgate.hindsight.capabilities import Capabilities
from hsgate.queue import lifecycle, rows
from hsgate.queue.model import Json, Kind, Run, Scope, Write

_OWN = f"bank = ? AND document = ? AND caller = ? AND {rows.LIVE}"
_PLAIN_TEXT = """
    SELECT json_extract(CAST(body AS TEXT), '$.items[0].content') FROM bodies WHERE bodies.seq = writes.seq
    AND json_array_length(CAST(body AS TEXT), '$.items') = 1
    AND json_type(CAST(body AS TEXT), '$.items[0].content') = 'text'"""
"""The text of a write that is one string. Most documents are one such write, and SQLite reads it much faster."""


@dataclass(frozen=True, slots=True)
class QueuedDocument:
    """A caller's writes to one document, at one moment."""

    writes: list[Write]
    run: Run | None
    size: int
    progress: object

    @property
    def has_upload(self) -> bool:
        return any(write.kind is Kind.UPLOAD for write in self._kept)

    @property
    def text(self) -> str:
        """The queued text alone, for searches. Every release that has searches joins texts in the same way."""
        return applied(None, self._kept, Capabilities())

    def protection(self, protections: Protections) -> Protection:
        """The strictest of the writes' protections, which applies to their whole document.

        Both the bank's present protections count, and those under which each write was accepted.
        """
        return Protection.strictest(
            each.for_strategy(write.items[0].get("strategy"))
            for write in self._kept
            for each in (protections, Protections.of_write(write.protections))
        )

    @property
    def _kept(self) -> list[Write]:
        return [write for write in self.writes if write.state not in lifecycle.DELETED]

    def applied_to(self, stored: Json | None, release: Capabilities) -> Json | None:
        return document_after(stored, self.writes, self.run, release)


def has_upload(db: Connection, bank: str, name: str, caller: str) -> bool:
    query = f"SELECT 1 FROM writes WHERE {_OWN} AND file IS NOT NULL AND NOT {rows.DELETED}"
    return db.execute(query, (bank, name, caller)).fetchone() is not None


def progress(db: Connection, bank: str, name: str, caller: str) -> object:
    """A value that changes whenever a write may have passed from the queue into the stored document."""
    query = f"SELECT * FROM writes WHERE {_OWN} ORDER BY seq LIMIT 1"
    return _progress(db.execute(query, (bank, name, caller)).fetchall())


def document(db: Connection, bank: str, name: str, caller: str) -> QueuedDocument:
    return _document(db, rows.select(db, Scope(bank, name), f"{rows.LIVE} AND caller = ?", caller))


def may_match(
    db: Connection, bank: str, caller: str, search: str, most: int, trigrams: Trigrams | None
) -> list[str] | None:
    """The queued documents that may match a search, with those whose text cannot be searched. None if over `most`.

    SQLite looks for the longest word of the search, as JSON would spell it too, much faster than Python reads the text.
    """
    word = max(re.findall(r"[A-Za-z0-9]*", search), key=len)[:100]
    narrowed = trigrams.narrow(word) if trigrams else Narrowed()
    writes = "writes"
    if narrowed.up_to:
        numbers = "SELECT value FROM json_each(:numbers) UNION ALL SELECT seq FROM writes WHERE seq > :up_to"
        writes = f"(SELECT * FROM writes NOT INDEXED WHERE seq IN ({numbers}))"
    query = f"""SELECT DISTINCT document FROM {writes} CROSS JOIN bodies USING (seq)
                WHERE bank = :bank AND caller = :caller AND {rows.LIVE}
                AND (CAST(body AS TEXT) LIKE :word OR document LIKE :word OR file IS NOT NULL OR protections != '')
                LIMIT {most + 1}"""
    names = {"bank": bank, "caller": caller, "word": f"%{word}%"} | narrowed._asdict()
    found = [name for (name,) in db.execute(query, names)]
    return found if len(found) <= most else None


def listing(
    db: Connection,
    bank: str,
    caller: str,
    search: str,
    protections: Protections,
    *,
    after: int = 0,
    among: Sequence[str] | None = None,
) -> tuple[dict[str, Listed], int]:
    """The caller's queued documents in the order of their last write, and the number of the queue's newest write.

    With `after`, only documents that have a write with a higher number are given.
    """
    own = f"bank = :bank AND caller = :caller AND {rows.LIVE}"
    if after:
        own += " AND document IN (SELECT document FROM writes NOT INDEXED WHERE seq > :after AND bank = :bank)"
    if among is not None:
        own += " AND document IN (SELECT value FROM json_each(:among))"
    names = {"bank": bank, "caller": caller, "after": after, "among": json.dumps(among)}
    found: dict[str, Listed] = {}
    last_append: dict[str, int | None] = {}  # The number of a document's newest write, if that appends several items.
    query = f"""SELECT seq, document, {rows.DELETED}, mode, kind, tags, accepted_at, file, protections FROM writes
                WHERE {own} ORDER BY seq"""
    present, with_other_protections = protections.as_text(), set()
    for seq, name, revoked, mode, kind, tags, at, file, accepted_under in db.execute(query, names):
        if accepted_under and accepted_under != present:
            with_other_protections.add(name)
        entry = found[name] = found.pop(name) if name in found else Listed(name, seq, recreated=bool(revoked))
        entry.appends &= mode == "append" and not revoked
        if not revoked:
            entry.text_is_known &= file is None
            entry.deleted, entry.tags, entry.first_at, entry.last_at = False, json.loads(tags), entry.first_at or at, at
            last_append[name] = seq if kind == Kind.MULTI_ITEM and mode == "append" else None

    for entry in found.values():
        if seq := last_append.get(entry.document):
            entry.tags_are_known = not tags_depend_on_earlier_text(rows.load_write(db, *rows.numbered(db, [seq])))
        protection = protections.of_bank
        if protections.by_strategy or entry.document in with_other_protections:
            protection = document(db, bank, entry.document, caller).protection(protections)
        entry.text_is_known &= not protection.screens_secrets
        entry.text_is_kept = protection.stores_text
    if search:
        query = f"""SELECT document, CASE count(*) WHEN 1 THEN ({_PLAIN_TEXT}) END FROM writes
                    WHERE {own} AND NOT {rows.DELETED} GROUP BY document"""
        for name, plain_text in db.execute(query, names):
            if found[name].text_is_known and found[name].text_is_kept:
                text = plain_text or document(db, bank, name, caller).text
                found[name].has_text = search.lower() in text.lower()
    return found, rows.newest_seq(db)


def listed_rows(
    db: Connection, bank: str, caller: str, entries: Sequence[Listed], stored: dict[str, Json], release: Capabilities
) -> dict[str, Json]:
    """A listing's row for each entry. An entry whose first write has left the queue meanwhile gets no row."""
    found = {}
    for entry in entries:
        queued = document(db, bank, entry.document, caller)
        unmoved = bool(queued.writes) and queued.writes[0].seq == entry.first_seq
        before = stored.get(entry.document)
        if unmoved and (row := row_after(before, queued.writes, queued.run, release, appends=entry.appends)):
            found[entry.document] = row
    return found


def count(db: Connection, bank: str, caller: str) -> int:
    query = f"SELECT total(writes) FROM counters WHERE bank = ? AND caller = ? AND {rows.LIVE}"
    return int(db.execute(query, (bank, caller)).fetchone()[0])


def patch(db: Connection, bank: str, name: str, caller: str, changes: Json, up_to: int, now: float) -> bool | None:
    """Apply a patch to the caller's queued writes. Returns what `rows.makes_document_exist` does."""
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
    operations.note_own_change(db, bank, name, now)
    return rows.makes_document_exist(db, bank, name, [caller], up_to)


def _document(db: Connection, found: Sequence[Row]) -> QueuedDocument:
    sent = next((row["operation"] for row in found if row["operation"]), None)
    operation = operations.load(db, sent) if sent else None
    run = next((run for run in operation.runs if run.document == found[0]["document"]), None) if operation else None
    writes = [rows.load_write(db, row) for row in found]
    return QueuedDocument(writes, run, sum(row["size"] for row in found), _progress(found))


def _progress(found: Sequence[Row]) -> object:
    return [(row["seq"], row["operation"], row["landed"]) for row in found[:1]]
