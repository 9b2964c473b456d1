"""Turn a file upload into writes. Each is a replace of its document, with the file's bytes kept beside it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from hsgate.core.parsing import LONGEST_ID, Retain
from hsgate.core.schema import Many, date_of
from hsgate.core.text import clean
from hsgate.core.times import iso
from hsgate.core.writes import Kind, Mode, NewWrite

# Hindsight's defaults. Its operator may have raised them, so it is the judge of anything beyond.
_MOST_FILES, _MOST_BYTES = 10, 100 << 20
_PARSERS = {"markitdown", "iris", "llama_parse"}


@dataclass(frozen=True, slots=True)
class File:
    name: str
    media_type: str | None
    size: int


class _Entry(BaseModel):
    document_id: str | None = None
    context: str | None = None
    metadata: dict[str, Any] | None = None
    tags: Many[str] | None = None
    timestamp: str | None = None
    parser: str | Many[str] | None = None
    strategy: str | None = None


class _Options(BaseModel):
    parser: str | Many[str] | None = None
    files_metadata: Many[_Entry] | None = None
    # Hindsight refuses these here.
    document_id: None = None
    context: None = None
    metadata: None = None
    tags: None = None
    timestamp: None = None
    strategy: None = None
    update_mode: None = None


def parse_upload(options: str, files: Sequence[File], now: float, new_id: Callable[[], str]) -> Retain | list[str]:
    """Its writes or, if only Hindsight can say whether it is valid, the documents that it would replace."""
    try:
        request = _Options.model_validate_json(options)
    except ValidationError:
        return []
    entries = request.files_metadata or [_Entry()] * len(files)
    if len(entries) != len(files):
        return []
    entries = [
        entry if entry.parser is not None else entry.model_copy(update={"parser": request.parser}) for entry in entries
    ]
    usual = 0 < len(files) <= _MOST_FILES and sum(file.size for file in files) <= _MOST_BYTES
    if not (usual and all(map(_is_usual, entries))):
        return [entry.document_id for entry in entries if entry.document_id]

    writes = []
    for entry, file in zip(entries, files, strict=True):
        receipt, document = new_id(), entry.document_id or f"file_{new_id()}"
        item = entry.model_dump(exclude_none=True) | {"document_id": document, "timestamp": entry.timestamp or iso(now)}
        described = {"id": receipt, "name": clean(file.name), "media_type": file.media_type, "size": file.size}
        body = to_json({"items": [item | {"content": ""}], "file": described})
        writes.append(NewWrite(receipt, document, Kind.UPLOAD, Mode.REPLACE, entry.tags or [], body, file.size))
    return Retain(writes, items_count=1, asynchronous=True, chosen_id=None, digest=None)


def _is_usual(entry: _Entry) -> bool:
    parsers = [entry.parser] if isinstance(entry.parser, str) else entry.parser
    name = entry.document_id or ""
    return (
        (parsers is None or (bool(parsers) and set(parsers) <= _PARSERS))
        and (not entry.timestamp or entry.timestamp == "unset" or date_of(entry.timestamp) not in (None, "unset"))
        and len(name) <= LONGEST_ID
        and clean(name) == name
    )
