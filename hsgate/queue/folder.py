"""The data folder, and the small files that live beside the queue."""

import fcntl
import os
import secrets
import shutil
import stat
import time
from contextlib import suppress
from pathlib import Path

from hsgate.queue.file import StoreError

_RESERVE_BYTES = 8 << 20
_LOCK_WAIT_SECONDS = 1  # `is_claimed` holds the lock for a moment, which must not stop a gate that is starting.


class Folder:
    """The data folder. The gate locks it at its start.

    The command line finds the running gate's address and token there.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.queue = path / "queue.db"
        self.token = path / "admin.token"
        self.address = path / "address"
        self.delete_log = path / "deletes.log"
        self.models = path / "models"
        self._config = path / "config"
        self._reserve = path / "reserve"
        self._lock = path / "queue.lock"

    def claim(self) -> None:
        """Make the folder private, and this process its only gate for as long as it lives, as a daemon too."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self._is_shared():  # Either way, each file is private.
            self.path.chmod(0o700)
        lock, deadline = os.open(self._lock, os.O_CREAT | os.O_RDWR, 0o600), time.monotonic() + _LOCK_WAIT_SECONDS
        while not _try_lock(lock, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise StoreError(
                    f"Another gate is using {self.queue}. Stop it, or give this one a HINDSIGHT_GATE_DATA of its own."
                )
            time.sleep(0.02)
        if shutil.disk_usage(self.path).free < _RESERVE_BYTES // 8:  # Even opening the queue takes room.
            self.spend_reserve(1 / 8)

    def is_claimed(self) -> bool:
        """Whether a gate is running."""
        with suppress(FileNotFoundError), self._lock.open() as lock:
            return not _try_lock(lock.fileno(), fcntl.LOCK_SH)
        return False

    def note_start(self, address: str, config: Path | None) -> None:
        """Leave the gate's address and config for the command line to find."""
        for file, text in ((self.address, address), (self._config, config or "")):
            file.touch(mode=0o600)
            file.write_text(f"{text}\n")

    def last_config(self) -> Path | None:
        """The file that the gate was last started with."""
        name = self._config.read_text().removesuffix("\n") if self._config.exists() else ""
        return Path(name) if name else None

    def admin_token(self) -> str:
        self.token.touch(mode=0o600)
        if not self.token.read_text().strip():
            self.token.write_text(secrets.token_urlsafe(32) + "\n")
        return self.token.read_text().strip()

    def hold_reserve(self) -> bool:
        """Fill the reserve file, as far as the disk allows. Returns whether the file has its full size.

        The drain has to write before it can delete, and borrows this when the disk is full.
        """
        try:
            self._reserve.touch(mode=0o600)
            with self._reserve.open("ab", buffering=0) as file:
                while (missing := _RESERVE_BYTES - file.tell()) > 0:
                    file.write(os.urandom(min(missing, 1 << 18)))  # Zeros would compress to nothing.
        except OSError:
            return False
        return True

    def spend_reserve(self, share: float) -> None:
        """Shrink the reserve file by `share`, so that the drain has room on a full disk."""
        with suppress(FileNotFoundError):
            os.truncate(self._reserve, int(self._reserve.stat().st_size * (1 - share)))

    def _is_shared(self) -> bool:
        """Whether others use the folder. Closing one such as /tmp or /var/lib to them would break the machine."""
        status, own = self.path.stat(), (self.models, self.path / "lost+found")
        has_folders = any(entry.is_dir() and entry not in own for entry in self.path.iterdir())
        return has_folders or bool(status.st_mode & stat.S_ISVTX) or status.st_uid != os.geteuid()


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
