"""Full-text search of a caller's queued text.

The index is in memory, so no word outlives its write on disk. It is derived from the queue and brought up to
date by each search, so retains pay nothing for it, and a bank that is never recalled is never indexed.
It is kept in blocks of a document's consecutive writes, and a change redoes only the blocks that it touches.
"""

import json
import sqlite3
import threading
import uuid
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from sqlite3 import Connection, Row

from hsgate.core import terms
from hsgate.core.passages import lines_of, pack
from hsgate.core.recall import Passage
from hsgate.core.schema import date_of
from hsgate.core.tags import TagFilter
from hsgate.core.writes import Json, Kind, Write, tags_of
from hsgate.store import caller_view, rows

SEARCHABLE_BYTES = 8_000_000
"""Of the newest writes, in all banks together."""
_BLOCK_BYTES = 16_000
_TERMS_RANKED = 24
_TEXT = f"{rows.LIVE} AND NOT {rows.DELETED} AND file IS NULL"


@dataclass(slots=True)
class _Document:
    blocks: set[str] = field(default_factory=set)
    newest: int = 0
    tags: list[list[str]] = field(default_factory=list)
    """Its facts will have the first of these, or one of the others if its newest write is a batch."""


class _Index:
    """Of one caller's writes to one bank, so that no score depends on anyone else's text."""

    def __init__(self) -> None:
        self.db = sqlite3.connect(":memory:", check_same_thread=False)
        self.db.executescript(
            """PRAGMA auto_vacuum = FULL; PRAGMA temp_store = MEMORY;
               CREATE VIRTUAL TABLE words USING fts5(
                   text, content = '', tokenize = "porter unicode61 remove_diacritics 2 categories 'L* N* Co M*'");
               CREATE TABLE passages (id INTEGER PRIMARY KEY, block TEXT, source INTEGER, text BLOB);
               CREATE TABLE sources (id INTEGER PRIMARY KEY, block TEXT, document TEXT, seq INTEGER, item TEXT);
               CREATE INDEX passages_by_block ON passages (block);
               CREATE INDEX sources_by_block ON sources (block);"""
        )
        self.documents: dict[str, _Document] = {}
        self.changes, self.oldest, self.newest = -1, 0, 0

    def update(self, queue: Connection, name: str, found: Sequence[Row]) -> None:
        """`found` are the document's writes. A passage that a growing replace repeats is not indexed again."""
        document = self.documents.setdefault(name, _Document())
        wanted = {f"{block[0]['seq']}-{block[-1]['seq']}-{len(block)}": block for block in _blocks(found)}
        with self.db:
            old: dict[bytes, list[int]] = defaultdict(list)
            for key in document.blocks - wanted.keys():
                self.db.execute("DELETE FROM sources WHERE block = ?", (key,))
                for rowid, packed in self.db.execute("SELECT id, text FROM passages WHERE block = ?", (key,)):
                    old[packed].append(rowid)
            for key in wanted.keys() - document.blocks:
                writes = rows.numbered(queue, [row["seq"] for row in wanted[key]])
                self._add(key, [rows.load_write(queue, row) for row in writes], old)
            self._remove(old)
        document.blocks = set(wanted)
        if not found:
            del self.documents[name]
            return
        newest = found[-1]
        document.newest, document.tags = newest["seq"], [json.loads(newest["tags"])]
        if newest["kind"] != Kind.RETAIN:
            body = rows.load_write(queue, rows.numbered(queue, [newest["seq"]])[0]).body
            document.tags += [tags_of(body | {"items": [item]}) for item in body["items"]]

    def search(self, bank: str, query: list[str], allows: TagFilter) -> Iterator[Passage]:
        """Best first. A long query's rarest terms decide the order, and the others would take most of the time."""
        if len(query) > _TERMS_RANKED:
            count = "SELECT count(*) FROM words WHERE words MATCH ?"
            found = {term: self.db.execute(count, (terms.match_any([term]),)).fetchone()[0] for term in query}
            query = sorted(filter(found.get, query), key=found.__getitem__)[:_TERMS_RANKED] or query[:1]
        for (rowid,) in self.db.execute(
            "SELECT rowid FROM words WHERE words MATCH ? ORDER BY rank", (terms.match_any(query),)
        ):
            name, seq, item, packed = self.db.execute(
                "SELECT document, seq, item, text FROM passages p JOIN sources s ON s.id = source WHERE p.id = ?",
                (rowid,),
            ).fetchone()
            document = self.documents[name]
            own = len(document.tags) > 1 and seq == document.newest
            item = json.loads(item)
            candidates = [document.tags[1 + item["number"]]] if own else document.tags
            if all(map(allows, candidates)):
                text = zlib.decompress(packed).decode()
                identity = uuid.uuid5(uuid.NAMESPACE_URL, json.dumps([bank, name, text]))
                yield Passage(
                    f"queued-{identity}", text, name, item["date"], item["context"], candidates[0], item["metadata"]
                )

    def _add(self, key: str, writes: Sequence[Write], old: dict[bytes, list[int]]) -> None:
        def apart(source: tuple[Write, int, Json, str]) -> object:
            """A passage has one date, one context and one set of tags."""
            write, number, item, _ = source
            return item["timestamp"][:10], item.get("context"), write.kind is Kind.RETAIN or (write.seq, number)

        sources = [
            (w, n, item, text) for w in writes for n, (item, text) in enumerate(zip(w.items, w.texts, strict=True))
        ]
        for _, group in groupby(sources, apart):
            for source, text in pack(line for each in group for line in self._lines(key, *each)):
                packed = zlib.compress(text.encode(), 1)
                same = old[packed].pop() if old.get(packed) else None
                rowid = self.db.execute(
                    "REPLACE INTO passages VALUES (?, ?, ?, ?)", (same, key, source, packed)
                ).lastrowid
                if same is None:
                    self.db.execute("INSERT INTO words (rowid, text) VALUES (?, ?)", (rowid, terms.indexed(text)))

    def _lines(self, key: str, write: Write, number: int, item: Json, text: str) -> Iterator[tuple[int, str]]:
        date = date_of(item["timestamp"])
        shown = {"number": number, "date": None if date == "unset" else date}
        shown |= {name: item.get(name) for name in ("context", "metadata")}
        source = self.db.execute(
            "INSERT INTO sources VALUES (NULL, ?, ?, ?, ?)", (key, write.document, write.seq, json.dumps(shown))
        ).lastrowid
        lines = list(lines_of(text))
        excess = sum(map(len, lines)) - SEARCHABLE_BYTES  # Of a longer text, the end is the newest.
        for line in lines:
            if (excess := excess - len(line)) < 0:
                yield source or 0, line

    def _remove(self, passages: dict[bytes, list[int]]) -> None:
        for packed, rowids in passages.items():
            for rowid in rowids:
                text = terms.indexed(zlib.decompress(packed).decode())
                self.db.execute("INSERT INTO words (words, rowid, text) VALUES ('delete', ?, ?)", (rowid, text))
                self.db.execute("DELETE FROM passages WHERE id = ?", (rowid,))


class Search:
    def __init__(self) -> None:
        self._indexes: dict[tuple[str, str], _Index] = {}
        self._lock = threading.Lock()

    def keep_only(self, banks_with_writes: dict[str, set[str]]) -> None:
        for bank, caller in list(self._indexes):
            if bank not in banks_with_writes.get(caller, ()):
                self._indexes.pop((bank, caller), None)

    def find(
        self, queue: Connection, bank: str, caller: str, query: list[str], allows: TagFilter, *, most: int, changes: int
    ) -> list[Passage]:
        """`changes` counts the queue's transactions, other than those that add a write."""
        with self._lock:  # Taken before the queue is read, so that an index never goes back in time.
            index = self._indexes.get((bank, caller)) or self._indexes.setdefault((bank, caller), _Index())
            self._refresh(queue, index, bank, caller, changes)
            found: dict[str, Passage] = {}
            for passage in index.search(bank, query, allows):
                found.setdefault(passage.text, passage)
                if len(found) >= most:
                    break
            return list(found.values())

    def _refresh(self, queue: Connection, index: _Index, bank: str, caller: str, changes: int) -> None:
        newest = caller_view.newest_seq(queue)
        if (changes, newest) == (index.changes, index.newest):
            return
        oldest = _oldest_searchable(queue)
        for other in list(self._indexes.values()):  # Or each bank could hold as much as all together may.
            for name in [name for name, document in other.documents.items() if document.newest < oldest]:
                other.update(queue, name, [])

        own = (
            "SELECT seq, document, size, kind, tags FROM writes {} WHERE bank = ? AND caller = ? AND seq >= ? AND "
            + _TEXT
        )
        by_document: dict[str, list[Row]] = defaultdict(list)
        if (changes, oldest) == (index.changes, index.oldest):
            added = queue.execute(
                "SELECT document FROM writes NOT INDEXED WHERE seq > ? AND bank = ? AND caller = ?",
                (index.newest, bank, caller),
            )
            for name in {row[0] for row in added}:
                query = own.format("") + " AND document = ? ORDER BY seq"
                by_document[name] = queue.execute(query, (bank, caller, oldest, name)).fetchall()
        else:
            by_document |= {name: [] for name in index.documents}
            for row in queue.execute(own.format("NOT INDEXED") + " ORDER BY seq", (bank, caller, oldest)):
                by_document[row["document"]].append(row)
        for name, found in sorted(by_document.items(), key=lambda entry: bool(entry[1])):
            index.update(queue, name, found)
        index.changes, index.oldest, index.newest = changes, oldest, newest


def text_bytes(db: Connection) -> int:
    live = db.execute(f"SELECT total(size) FROM counters WHERE {rows.LIVE}").fetchone()[0]
    return int(
        live - db.execute(f"SELECT total(size) FROM writes WHERE file IS NOT NULL AND {rows.LIVE}").fetchone()[0]
    )


def _oldest_searchable(db: Connection) -> int:
    if text_bytes(db) <= SEARCHABLE_BYTES:
        return 0
    room = SEARCHABLE_BYTES
    for seq, size in db.execute(f"SELECT seq, size FROM writes NOT INDEXED WHERE {_TEXT} ORDER BY seq DESC"):
        if (room := room - size) <= 0:
            return int(seq)
    return 0


def _blocks(writes: Iterable[Row]) -> list[list[Row]]:
    blocks: list[list[Row]] = []
    room = 0
    for write in writes:
        if room <= 0:
            blocks.append([])
            room = _BLOCK_BYTES
        blocks[-1].append(write)
        room -= write["size"]
    return blocks
