"""A record of deletes, kept beside the queue's file, so that a restored backup brings back nothing that was deleted.

An entry names what was deleted only by a hash. The first line is the log's id, which the queue keeps too. A backup that
has another id, or none, cannot rely on the log. So a log that is full, or cannot be written, is simply removed.
"""

import fcntl
import hashlib
import json
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from sqlite3 import Connection, Row
from typing import NamedTuple

from hsgate.queue import rows, tenants

_LARGEST_BYTES = 16 << 20


class Deleted(NamedTuple):
    subject: str
    """The hash of a bank, a document or a write."""
    caller: str | None
    """Who deleted it, or None if that does not show which bank was meant."""
    at: float
    up_to: int
    """The number of the queue's newest write at that moment."""


def subject_of(bank: str, document: str | None) -> str:
    """The hash of a document, or of a whole bank. An empty bank name stands for a bank that is not known."""
    return _hash(bank, document)


def subject_of_write(write: Row) -> str:
    return _hash(write["seq"], write["queued_at"])


def _hash(*names: object) -> str:
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:32]


def _sync(descriptor: int) -> None:
    """Have a file's data reach the disk itself. On macOS, a plain fsync leaves it in the drive's cache."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fsync(descriptor)


class DeleteLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()

    def id(self) -> str | None:
        with suppress(OSError), self._path.open() as file:
            return file.readline().strip() or None
        return None

    def begin(self, name: str) -> None:
        self._write([name], os.O_CREAT | os.O_TRUNC)

    def add(self, entries: Sequence[Deleted]) -> bool:
        """Append entries and sync them. Returns False if the file is gone, and the caller must start a new log."""
        return self._write([json.dumps(entry) for entry in entries], os.O_APPEND)

    def entries(self) -> list[Deleted]:
        found = []
        for line in self._path.read_text().splitlines()[1:]:
            with suppress(ValueError, TypeError):  # A power cut has torn it, so its delete was never answered.
                found.append(Deleted(*json.loads(line)))
        return found

    def _write(self, lines: Sequence[str], flags: int) -> bool:
        with self._lock:
            with suppress(OSError), os.fdopen(os.open(self._path, os.O_WRONLY | flags, 0o600), "a") as file:
                # The line end goes first, so that a torn entry does not spoil the next.
                file.write("\n" * (flags == os.O_APPEND) + "\n".join(lines))
                file.flush()
                _sync(file.fileno())
                if file.tell() <= _LARGEST_BYTES:
                    return True
            with suppress(OSError):
                self._path.unlink()
            return False


def count_restored(db: Connection) -> int:
    return int(db.execute(f"SELECT count(*) FROM writes WHERE restored AND {rows.SHOWN}").fetchone()[0])


def covered_by(
    db: Connection, entries: Sequence[Deleted], among: Sequence[int] | None = None
) -> tuple[list[int], list[int]]:
    """Two lists of restored writes: those that `entries` show to be deleted, and those that may be deleted.

    With `among`, only the writes with those numbers are examined.
    """
    by_subject: dict[str, list[Deleted]] = {}
    for entry in entries:
        by_subject.setdefault(entry.subject, []).append(entry)
    deleted, perhaps = [], []
    restored = "SELECT seq, bank, document, caller, queued_at FROM writes WHERE restored"
    for write in db.execute(restored).fetchall() if among is None else rows.numbered(db, among):
        places = [subject_of(bank, name) for bank in (write["bank"], "") for name in (write["document"], None)]
        later = [
            entry
            for subject in places
            for entry in by_subject.get(subject, ())
            if (write["queued_at"], write["seq"]) <= (entry.at, entry.up_to)
        ]
        is_same_bank = {tenants.is_same_bank(db, write["bank"], write["caller"], entry.caller) for entry in later}
        if subject_of_write(write) in by_subject or True in is_same_bank:
            deleted.append(write["seq"])
        elif None in is_same_bank:
            perhaps.append(write["seq"])
    return deleted, perhaps
