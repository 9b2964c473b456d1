"""One `key=value` line per event. Memory content and credentials are never passed here."""

import json
import re
import traceback
from typing import Any

from twisted.logger import Logger, LogLevel

_log = Logger(namespace="hsgate")
_BARE = re.compile(r"[\w./:+-]+", re.ASCII)


def info(event: str, **fields: object) -> None:
    _emit(LogLevel.info, event, fields)


def warn(event: str, **fields: object) -> None:
    _emit(LogLevel.warn, event, fields)


def crash(event: str, error: BaseException) -> None:
    """Log where an error happened, but not its message, which may quote content."""
    frames = traceback.extract_tb(error.__traceback__)[-5:]
    where = " < ".join(f"{frame.filename.rpartition('/')[2]}:{frame.lineno}" for frame in reversed(frames))
    _emit(LogLevel.error, event, {"error": getattr(error, "sqlite_errorname", type(error).__name__), "at": where})


def _emit(level: Any, event: str, fields: dict[str, object]) -> None:
    pairs = ((key, str(value)) for key, value in {"event": event, **fields}.items() if value is not None)
    line = " ".join(f"{key}={value if _BARE.fullmatch(value) else json.dumps(value)}" for key, value in pairs)
    _log.emit(level, "{line}", line=line)
