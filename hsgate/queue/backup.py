"""Backups and exports. They read the file, so they work whether or not a gate is running."""

import sqlite3
from base64 import b64encode
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

from hsgate.queue import file, lifecycle, rows
from hsgate.queue.lifecycle import WriteState
from hsgate.queue.model import Json, Kind, Scope


def backup(queue: Path, target: Path, now: float) -> int:
    """Write a consistent copy to a new, private file, in the queue's own format. Returns its number of writes."""
    file.check_format(queue)
    target.touch(mode=0o600, exist_ok=False)
    try:
        with file.read_only(queue) as source, closing(sqlite3.connect(target)) as copy:
            source.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")  # One file holds all of it.
            file.verify(copy)
            mark_as_backup(copy, now)
            return int(copy.execute("SELECT count(*) FROM writes").fetchone()[0])
    except BaseException:
        target.unlink()
        raise


def count_undelivered(queue: Path) -> int:
    """The writes that are queued or set aside."""
    with file.read_only(queue) as db:
        return int(db.execute(f"SELECT count(*) FROM writes WHERE {rows.SHOWN}").fetchone()[0])


def mark_as_backup(copy: sqlite3.Connection, now: float) -> None:
    """Mark every write in a copy as restored, so that the drain checks it against its document before sending it.

    The live gate goes on delivering those writes after the backup has been made.
    """
    with copy:
        copy.execute("UPDATE writes SET restored = 1, absent_since = coalesce(absent_since, ?)", (now,))
        meta = "facts" if file.format_of(copy) == 1 else "meta"
        copy.execute(f"DELETE FROM {meta} WHERE name = 'flushes'")


def export(queue: Path, scope: Scope) -> Iterator[Json]:
    """Each write, oldest first, as a retain to post to its `path`. Hindsight ignores the fields added here."""
    condition, parameters = rows.within(scope)
    with file.read_only(queue) as db, closing(sqlite3.connect("")) as temporary:
        if file.format_of(db) < len(scripts := file.migrations()):  # The gate has not run since it was upgraded.
            db.backup(temporary)
            file.migrate(db := temporary, scripts)
            db.row_factory = sqlite3.Row
        db.execute("BEGIN")
        for row in db.execute(
            f"SELECT * FROM writes WHERE {condition} AND NOT {rows.DELETED} AND {rows.SHOWN} ORDER BY seq", parameters
        ):
            write = rows.load_write(db, row)
            sent = write.state in lifecycle.IN_OPERATION or write.landed
            path = "files/retain" if write.kind is Kind.UPLOAD else "memories"
            if write.kind is Kind.UPLOAD:
                chunks = db.execute("SELECT data FROM chunks WHERE file = ? ORDER BY number", (row["file"],))
                write.body["file"]["base64"] = b64encode(b"".join(data for (data,) in chunks)).decode()
            yield write.body | {
                "write": write.seq,
                "state": lifecycle.NAMES[WriteState.SUBMITTED if sent else write.state].operator,
                "path": f"/v1/default/banks/{quote(write.bank, safe='')}/{path}",
            }
