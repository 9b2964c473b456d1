"""The bytes of uploads, in chunks, so that neither memory nor any one transaction grows with a file."""

import json
from collections.abc import Iterable
from sqlite3 import Connection

CHUNK_BYTES = 1 << 20


def add(db: Connection, file: str, number: int, data: bytes) -> None:
    db.execute("INSERT INTO chunks VALUES (?, ?, ?)", (file, number, data))


def read(db: Connection, file: str, number: int) -> bytes:
    """One chunk of a file, or nothing past its end."""
    row = db.execute("SELECT data FROM chunks WHERE file = ? AND number = ?", (file, number)).fetchone()
    return bytes(row[0]) if row else b""


def unused(db: Connection, arriving: Iterable[str]) -> list[int]:
    """Chunks whose write has ended, or was never committed."""
    found = db.execute(
        """SELECT rowid FROM chunks WHERE file NOT IN (SELECT value FROM json_each(?))
           AND NOT EXISTS (SELECT 1 FROM writes WHERE file = chunks.file)""",
        (json.dumps(list(arriving)),),
    )
    return [row[0] for row in found]


def remove(db: Connection, chunk: int) -> None:
    db.execute("DELETE FROM chunks WHERE rowid = ?", (chunk,))
