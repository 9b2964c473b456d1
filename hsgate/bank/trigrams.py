"""An index of the three-letter pieces in queued writes, so that a search of documents need not read a large queue.

It only narrows the search: a write that it names is still read. So it may go on naming writes that have left the
queue. It is in memory, and holds no text.
"""

import json
import sqlite3
import threading
from typing import NamedTuple

MOST_BYTES = 64 << 20
_LARGEST_INDEXED = 1 << 20
_WRITES_AT_ONCE = 50
_TABLE = """PRAGMA temp_store = MEMORY;
            CREATE VIRTUAL TABLE writes
                USING fts5(text, content = '', detail = none, columnsize = 0, tokenize = trigram)"""


class Narrowed(NamedTuple):
    """The writes that a search has to read: those numbered, and all that come after `up_to`."""

    numbers: str = "[]"
    """As a JSON array."""
    up_to: int = 0


class Trigrams:
    """`Listing` keeps one while a large queue is being searched. Any thread may use it."""

    def __init__(self) -> None:
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        self._db.executescript(_TABLE)
        self._lock = threading.Lock()
        self._unindexed: list[int] = []
        """The writes whose text is too large, is stored in part, or is not what Hindsight will hold."""
        self.up_to = self.size = 0

    def add_next(self, queue: sqlite3.Connection) -> bool:
        """Index the next few writes. Returns whether more may be waiting."""
        query = f"""SELECT seq, CASE WHEN file IS NULL AND coalesce(protections, '') = ''
                    AND NOT coalesce(shared, 0) AND size <= {_LARGEST_INDEXED}
                    THEN document || ' ' || CAST(body AS TEXT) END
                    FROM writes LEFT JOIN bodies USING (seq)
                    WHERE seq > ? ORDER BY seq LIMIT {_WRITES_AT_ONCE}"""
        found = [tuple(row) for row in queue.execute(query, (self.up_to,))]
        with self._lock, self._db:
            self._db.executemany("INSERT INTO writes (rowid, text) VALUES (?, ?)", [row for row in found if row[1]])
            self._unindexed += [seq for seq, text in found if not text]
            self.size += sum(len(text or "") for _, text in found)
            self.up_to = found[-1][0] if found else self.up_to
        return len(found) == _WRITES_AT_ONCE and self.size < MOST_BYTES

    def narrow(self, word: str) -> Narrowed:
        """The writes that may hold a word of ASCII letters and digits."""
        if len(word) < 3:
            return Narrowed()
        match = " AND ".join(f'"{word[at : at + 3]}"' for at in range(len(word) - 2))
        with self._lock:
            found = [seq for (seq,) in self._db.execute("SELECT rowid FROM writes(?)", (match,))]
            return Narrowed(json.dumps(found + self._unindexed), self.up_to)
