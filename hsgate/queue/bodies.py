"""A write's body on disk.

A session that is saved whole after each turn would cost a copy for each turn. So the body of a superseded replace is
cut down to what the replace after it lacks: it begins with the first `shared` bytes of the write numbered
`next_version`, and only the rest is stored. A live write's body is always whole, so SQL can read it.
"""

from sqlite3 import Connection, Row

_END_OF_CONTENT = b'","document_id":'  # `parse` puts these two fields first.
_CLOSING_BYTES = 8  # A conversation in JSON goes on before its closing bracket.


def read(db: Connection, write: Row) -> bytes:
    parts = [_stored(db, write["seq"])]
    missing, source = write["shared"], write["next_version"]
    while missing:
        shared, after = db.execute("SELECT shared, next_version FROM writes WHERE seq = ?", (source,)).fetchone()
        if shared < missing:
            parts.append(_stored(db, source)[: missing - shared])
            missing = shared
        source = after
    return b"".join(reversed(parts))


def shorten(db: Connection, write: Row, next_version: Row) -> None:
    """Keep only the part of a superseded body that differs from the next version's body.

    `is_prefix` records whether the next version's text is this version's text with more at its end.
    """
    body = read(db, write)
    shared, end_of_content = common_prefix(body, read(db, next_version)), body.find(_END_OF_CONTENT)
    db.execute(
        "UPDATE writes SET next_version = ?, is_prefix = ? WHERE seq = ?",
        (next_version["seq"], 0 < end_of_content <= shared + _CLOSING_BYTES, write["seq"]),
    )
    _store(db, write["seq"], shared, body[shared:])


def make_whole(db: Connection, write: Row) -> None:
    _store(db, write["seq"], 0, read(db, write))


def hand_over(db: Connection, seq: int) -> None:
    """Before a write is deleted, copy the bytes that shortened versions share with it into those versions."""
    for earlier in db.execute("SELECT * FROM writes WHERE next_version = ?", (seq,)).fetchall():
        leaving = db.execute("SELECT * FROM writes WHERE seq = ?", (seq,)).fetchone()
        if (needed := earlier["shared"] - leaving["shared"]) > 0:
            _store(db, earlier["seq"], leaving["shared"], _stored(db, seq)[:needed] + _stored(db, earlier["seq"]))
        db.execute(
            "UPDATE writes SET next_version = ?, is_prefix = is_prefix AND ? WHERE seq = ?",
            (leaving["next_version"], leaving["is_prefix"], earlier["seq"]),
        )


def common_prefix(first: bytes, second: bytes) -> int:
    """The length of the common prefix, found by halving: Python takes a second to step through megabytes."""
    same, most = 0, min(len(first), len(second))
    while same < most:
        middle = (same + most + 1) // 2
        if first.startswith(memoryview(second)[same:middle], same):
            same = middle
        else:
            most = middle - 1
    return same


def _stored(db: Connection, seq: int) -> bytes:
    body: bytes = db.execute("SELECT body FROM bodies WHERE seq = ?", (seq,)).fetchone()[0]
    return body


def _store(db: Connection, seq: int, shared: int, rest: bytes) -> None:
    db.execute("UPDATE writes SET shared = ? WHERE seq = ?", (shared, seq))
    db.execute("UPDATE bodies SET body = ? WHERE seq = ?", (rest, seq))
