"""Opening the queue's file: checks first, then migrations, then the settings of every connection."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

_APPLICATION_ID = int.from_bytes(b"hsgt")
_CHECKED_WHOLE_UP_TO = 8 << 20  # A larger file is checked once the gate runs, or start-up would grow with the backlog.
_DISK_FAULTS = {getattr(sqlite3, f"SQLITE_{name}") for name in ("FULL", "IOERR", "CANTOPEN", "READONLY", "BUSY")}
_FULL_SYNC = "PRAGMA fullfsync = ON"  # On macOS, a plain fsync leaves the data in the drive's cache.
_KEPT = "It has not been changed."


class StoreError(Exception):
    """One line that says why the queue cannot be used."""


def migrations() -> list[str]:
    """The migration scripts. Number n takes a queue from version n - 1 to n. A released script never changes.

    A fault in one is mended by scripts in `around/`, which run before and after it in the same transaction.
    """
    folder = Path(__file__).with_name("migrations")

    def with_mends(script: Path) -> str:
        before, after = (folder / "around" / f"{script.name[:4]}_{side}.sql" for side in ("before", "after"))
        return "".join(part.read_text() for part in (before, script, after) if part.exists())

    return [with_mends(script) for script in sorted(folder.glob("[0-9]*.sql"))]


def prepare(path: Path, scripts: Sequence[str]) -> None:
    """Create or upgrade the queue. A file that is damaged, foreign or too new is left exactly as it is."""
    path.touch(mode=0o600) if not path.exists() else path.chmod(0o600)
    with read_only(path) as db:
        version = _version(db, path, len(scripts))
        if path.stat().st_size <= _CHECKED_WHOLE_UP_TO:
            verify(db)
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(_FULL_SYNC)
        if version == 0:
            db.execute("PRAGMA auto_vacuum = INCREMENTAL")
        db.execute("PRAGMA journal_mode = WAL")
        migrate(db, scripts)


def check_format(path: Path) -> None:
    """Raises what `prepare` would for a file that is foreign or too new."""
    with read_only(path) as db:
        _version(db, path, len(migrations()))


def migrate(db: sqlite3.Connection, scripts: Sequence[str]) -> None:
    """Run the scripts that a queue lacks. Each is one transaction, so one that is cut short leaves a whole format."""
    db.execute("PRAGMA secure_delete = ON")  # A table that is rebuilt must not leave keys behind.
    version = format_of(db)
    for number, script in enumerate(scripts[version:], version + 1):
        stamp = f"PRAGMA application_id = {_APPLICATION_ID}; PRAGMA user_version = {number};"
        db.executescript(f"BEGIN IMMEDIATE; {script}; {stamp} COMMIT;")


def format_of(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def configure(db: sqlite3.Connection) -> None:
    db.row_factory = sqlite3.Row
    db.execute("PRAGMA synchronous = FULL")  # With NORMAL, a power cut can take back an acknowledged write.
    db.execute(_FULL_SYNC)
    db.execute("PRAGMA secure_delete = ON")
    db.execute("PRAGMA temp_store = MEMORY")
    db.execute("PRAGMA cache_size = -512")  # KiB, for each of four connections. The system caches the file too.
    db.execute("PRAGMA busy_timeout = 100")  # Only a backup or an export can be in the way, and only of a vacuum.
    db.execute(f"PRAGMA journal_size_limit = {8 << 20}")


@contextmanager
def read_only(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, isolation_level=None)) as db:
            db.row_factory = sqlite3.Row
            yield db
    except sqlite3.DatabaseError as error:
        raise StoreError(damaged(path) if is_damage(error) else f"{path} cannot be read: {error}.") from None


def verify(db: sqlite3.Connection) -> None:
    if db.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok":
        error = sqlite3.DatabaseError()
        error.sqlite_errorcode = sqlite3.SQLITE_CORRUPT
        raise error


def is_damage(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def is_disk_fault(error: sqlite3.Error) -> bool:
    """Whether an error is the disk's, and not a mistake in the gate's own SQL."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _DISK_FAULTS


def damaged(path: Path) -> str:
    return f"{path} is damaged. {_KEPT} Restore a backup, or move it away to start with an empty queue."


def _version(db: sqlite3.Connection, path: Path, newest: int) -> int:
    version = format_of(db)
    if version > newest:
        raise StoreError(f"{path} is from a newer release (format {version}, not {newest}). {_KEPT} Upgrade hsgate.")
    empty = db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0] == 0
    if not empty and db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        advice = "Set HINDSIGHT_GATE_DATA to another folder. If it is hindsight-gate's, first flush that gate."
        raise StoreError(f"{path} is not an hsgate queue. {_KEPT} {advice}")
    return version
