"""Backups and exports. They read the file, so they work whether or not a gate is running."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

from hsgate.core.writes import Json, Scope
from hsgate.store import file, rows


def backup(queue: Path, target: Path, now: float) -> int:
    """Write a consistent copy to a new, private file, and return the number of writes in it."""
    target.touch(mode=0o600, exist_ok=False)
    try:
        with file.read_only(queue) as source, closing(sqlite3.connect(target)) as copy:
            source.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")  # One file holds all of it.
            file.verify(copy)
            with copy:
                # The live gate goes on delivering these writes. If the copy is ever restored, each
                # must first be checked against its document.
                copy.execute("UPDATE writes SET restored = 1, absent_since = coalesce(absent_since, ?)", (now,))
                copy.execute("DELETE FROM facts WHERE name = 'flushes'")
            return int(copy.execute("SELECT count(*) FROM writes").fetchone()[0])
    except BaseException:
        target.unlink()
        raise


def export(queue: Path, scope: Scope) -> Iterator[Json]:
    """Each write, oldest first, as a retain to post to its `path`. Hindsight ignores the fields added here."""
    condition, parameters = rows.within(scope)
    with file.read_only(queue) as db:
        db.execute("BEGIN")
        revoked = {row["id"] for row in db.execute("SELECT id FROM operations WHERE revoked")}
        for row in db.execute(f"SELECT * FROM writes WHERE {condition} ORDER BY seq", parameters):
            if row["operation"] in revoked:
                continue
            sent = row["operation"] or row["landed"]
            yield rows.load_write(db, row).body | {
                "write": row["seq"],
                "state": "submitted" if sent else "set_aside" if row["dead"] else "waiting",
                "path": f"/v1/default/banks/{quote(row['bank'], safe='')}/memories",
            }
