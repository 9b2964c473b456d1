"""Turn a retain or an upload into writes, or refuse it as Hindsight would.

Once a write is acknowledged the gate holds the only copy, so this is the last moment at which
its sender can be told that something is wrong.
"""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from io import BytesIO
from itertools import islice
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from hsgate.errors import GateError
from hsgate.queue.model import CHOSE_THE_ID, Json, Kind, Mode, NewWrite, object_in, tags_of
from hsgate.queue.schema import AttachmentBlock, Many, RetainRequest, date_of
from hsgate.queue.text import clean, text_of
from hsgate.times import iso

_JSON_TYPE = re.compile(r"\s*application/([^;]*\+)?json\s*(;|$)", re.IGNORECASE)
_JSON_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[,\[{]', re.DOTALL)
_MOST_JSON_TOKENS = 1_000_000
LARGE_BODY = 256 << 10
"""A body of more bytes than this is parsed in a thread."""
LONGEST_ID = 4096  # It has to fit in a URL. PostgreSQL stops indexing ids sooner than this.
_METADATA_DEPTH = 4
_UNREADABLE = "There was an error parsing the body"

# Hindsight's defaults. Its operator may have raised them, so it is the judge of anything beyond.
_MOST_FILES, _MOST_BYTES = 10, 100 << 20
_PARSERS = {"markitdown", "iris", "llama_parse"}

# Wider than what Hindsight takes for a secret: a long token, groups of digits, a password in a URL, a key file.
_MAY_BE_SECRET = re.compile(r"[\w+/=.:@$-]{15}|\d{3}[ -]?\d{2}[ -]?\d{2}|:[^\s:/@]{1,15}@|PRIVATE KEY", re.ASCII)


@dataclass(frozen=True, slots=True)
class ParseRules:
    """The gate's limits, and what the Hindsight behind it can take."""

    max_depth: int
    max_items: int
    max_bytes: int
    shared_ids: bool = True
    """Whether Hindsight takes several items with one id."""
    content_blocks: bool = True


@dataclass(frozen=True, slots=True)
class Retain:
    writes: list[NewWrite]
    items_count: int
    asynchronous: bool
    chosen_id: str | None
    """The caller's own operation id, which makes sending the request again harmless."""
    digest: str | None
    """The digest of a synchronous request with such an id. Hindsight ignores that id, so only a copy is a replay."""

    def strategies_that_may_meet_a_secret(self) -> set[str | None]:
        items = (item for write in self.writes for item in json.loads(write.body)["items"])
        return {item.get("strategy") for item in items if may_hold_secret(text_of(item["content"]))}

    @property
    def receipts(self) -> list[str]:
        return list(dict.fromkeys(write.receipt for write in self.writes))


def parse_retain(body: bytes, content_type: str, rules: ParseRules, now: float, new_id: Callable[[], str]) -> Retain:
    text = _decode(body, content_type)
    del body  # A large body's forms are freed one by one, so that at most two are in memory at once.
    raw = _load(text, rules)
    may_need_digest = raw.get("operation_id") and raw.get("async") is not True
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest() if may_need_digest else None
    del text
    request = _validate(raw, rules)
    envelope = _cleaned({key: value for key, value in raw.items() if key not in ("async", "operation_id")}, 1, rules)

    by_strategy: dict[str | None, list[Json]] = {}
    for item, sent, parsed in zip(envelope["items"], raw["items"], request.items, strict=True):
        if parsed.timestamp is None:
            item["timestamp"] = datetime.fromtimestamp(now, UTC).isoformat()
        elif item["timestamp"] != sent["timestamp"]:  # Any character may part the date from the time.
            item["timestamp"] = parsed.timestamp.isoformat()
        if isinstance(item.get("tags"), str):
            item["tags"] = _cleaned(parsed.tags, 1, rules)
        if parsed.update_mode == "append" and not item.get("document_id"):
            raise GateError(400, "update_mode='append' requires a document_id")
        by_strategy.setdefault(parsed.strategy, []).append(item)
    if request.asynchronous and request.operation_id and len(by_strategy) != 1:
        raise GateError(400, "operation_id requires all retain items to resolve to a single strategy")

    writes: list[NewWrite] = []
    beside_items = {key: value for key, value in envelope.items() if key != "items"}
    receipt, room = request.operation_id or new_id(), 2 * rules.max_bytes
    for items in by_strategy.values():
        named = {item.get("document_id") for item in items} - {None, ""}
        for document, kind, own in _by_document(items, rules, new_id):
            if kind is Kind.MULTI_ITEM and named and (request.asynchronous or not rules.shared_ids):
                raise GateError(400, f"Batch contains duplicate document_ids: {[document]}. Give each item its own.")
            mode = next((Mode(item["update_mode"]) for item in own if item.get("update_mode")), Mode.REPLACE)
            part = {"items": [_content_first(item) for item in own]} | beside_items
            if kind is Kind.MULTI_ITEM and not named:
                part[CHOSE_THE_ID] = True
            writes.append(
                NewWrite(receipt, document, kind, mode, tags_of(part), _as_json(part), has_own_id=document in named)
            )
            if (room := room - len(writes[-1].body)) < 0:
                raise GateError(413, "The fields beside `items` are too large to be kept with each document. Split it.")
        if request.asynchronous and len(by_strategy) > 1:
            receipt = new_id()

    digest = None if request.asynchronous else digest
    return Retain(writes, len(request.items), request.asynchronous, request.operation_id, digest)


def _by_document(items: list[Json], rules: ParseRules, new_id: Callable[[], str]) -> list[tuple[str, Kind, list[Json]]]:
    """Items grouped by document. The gate picks the UUID of an item with no id, so that it can be read and resent."""
    # Items that all lack an id are one document. A release that takes no shared id gets a document for each.
    shared = new_id() if rules.shared_ids and not any(item.get("document_id") for item in items) else None
    documents: dict[str, list[Json]] = {}
    for item in items:
        item["document_id"] = item.get("document_id") or shared or new_id()
        documents.setdefault(item["document_id"], []).append(item)
    return [(name, Kind.MULTI_ITEM if len(own) > 1 else Kind.RETAIN, own) for name, own in documents.items()]


def _content_first(item: Json) -> Json:
    """The item with its content first, so that the bodies of a growing document begin alike, whatever else changes."""
    return {"content": item["content"], "document_id": item["document_id"]} | item


def _as_json(part: Json) -> bytes:
    """A write's body. A large text is encoded in pieces, since `to_json` holds two copies of what it returns."""
    first, *others = part["items"]
    if not isinstance(text := first["content"], str) or len(text) <= LARGE_BODY:
        return to_json(part)
    before, after = to_json(part | {"items": [first | {"content": ""}, *others]}).split(b'""', 1)
    body = BytesIO()
    body.write(before + b'"')
    body.writelines(to_json(text[at : at + LARGE_BODY])[1:-1] for at in range(0, len(text), LARGE_BODY))
    body.write(b'"' + after)
    return body.getvalue()


def _decode(body: bytes, content_type: str) -> str:
    if not body:
        raise _invalid("missing", "Field required")
    if _has_too_many_values(body):
        raise GateError(413, f"A retain may hold {_MOST_JSON_TOKENS} JSON strings, commas and brackets. Split it.")
    if not _JSON_TYPE.match(content_type):
        raise _not_an_object()
    try:
        return body.decode(json.detect_encoding(body), "surrogatepass")  # As `json.loads` does, and so Hindsight.
    except ValueError:
        raise GateError(400, _UNREADABLE) from None


def _load(text: str, rules: ParseRules) -> Json:
    try:
        raw = json.loads(text)
    except json.JSONDecodeError as error:
        raise _invalid("json_invalid", f"JSON decode error: {error.msg}", error.pos) from None
    except RecursionError:
        raise _too_deep(rules) from None
    except ValueError:
        raise GateError(400, _UNREADABLE) from None
    if not isinstance(raw, dict):
        raise _not_an_object()
    if isinstance(raw.get("items"), list) and len(raw["items"]) > rules.max_items:
        raise GateError(413, f"A retain may hold {rules.max_items} items (limits.retain_items). Split it.")
    return raw


def object_within_limits(body: bytes, max_depth: int) -> Json:
    """The JSON object in a body. It is empty if there is none, or if it has too many values or levels."""
    value = {} if _has_too_many_values(body) else object_in(body)
    level: list[Any] = [value]
    for _ in range(max_depth):
        inside = (each for outer in level for each in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [each for each in inside if isinstance(each, list | dict)]):
            return value
    return {}


def _has_too_many_values(body: bytes) -> bool:
    """Whether a body has more values than is safe to parse. Tiny values take forty times their size in memory."""
    if len(body) <= _MOST_JSON_TOKENS or sum(map(body.count, (b",", b"[", b"{"))) <= _MOST_JSON_TOKENS // 3:
        return False  # Each of those marks brings at most two strings with it.
    return next(islice(_JSON_TOKEN.finditer(body), _MOST_JSON_TOKENS, None), None) is not None


def _validate(raw: Json, rules: ParseRules) -> RetainRequest:
    try:
        request = RetainRequest.model_validate(raw, from_attributes=True)  # As FastAPI does.
    except ValidationError as error:
        problems = error.errors(include_url=False, include_context=False, include_input=False)
        raise GateError(422, [{**problem, "loc": ["body", *problem["loc"]]} for problem in problems]) from None
    for index, item in enumerate(request.items):
        if len(item.document_id or "") > LONGEST_ID:
            raise _invalid("string_too_long", f"An id may have {LONGEST_ID} characters", "items", index, "document_id")
        if isinstance(item.content, str):
            continue
        if not rules.content_blocks:
            raise _invalid("string_type", "Input should be a valid string", "items", index, "content")
        if any(isinstance(block, AttachmentBlock) and not block.source.decodes for block in item.content):
            raise GateError(400, f"items[{index}].content: an attachment's data is empty or not valid base64")
    return request


def _cleaned(value: Any, depth: int, rules: ParseRules) -> Any:
    if isinstance(value, str):
        return clean(value)
    if not isinstance(value, list | dict):
        return value
    if depth > rules.max_depth:
        raise _too_deep(rules)
    if isinstance(value, list):
        return [_cleaned(element, depth + 1, rules) for element in value]
    # Only metadata's keys are the user's text. Cleaning a field's name could turn it into a known, unchecked one.
    return {
        clean(key): _cleaned(element, depth + 1, rules)
        for key, element in value.items()
        if depth == _METADATA_DEPTH or clean(key) == key
    }


def _not_an_object() -> GateError:
    return _invalid("model_attributes_type", "Input should be a JSON object, sent as application/json")


def _too_deep(rules: ParseRules) -> GateError:
    return _invalid("too_deep", f"JSON may nest {rules.max_depth} levels deep (limits.json_depth)")


def _invalid(kind: str, message: str, *location: str | int) -> GateError:
    return GateError(422, [{"type": kind, "loc": ["body", *location], "msg": message}])


@dataclass(frozen=True, slots=True)
class File:
    name: str
    media_type: str | None
    size: int


class _FileEntry(BaseModel):
    document_id: str | None = None
    context: str | None = None
    metadata: dict[str, Any] | None = None
    tags: Many[str] | None = None
    timestamp: str | None = None
    parser: str | Many[str] | None = None
    strategy: str | None = None


class _Options(BaseModel):
    parser: str | Many[str] | None = None
    files_metadata: Many[_FileEntry] | None = None
    # Hindsight refuses these here.
    document_id: None = None
    context: None = None
    metadata: None = None
    tags: None = None
    timestamp: None = None
    strategy: None = None
    update_mode: None = None


def parse_upload(options: str, files: Sequence[File], now: float, new_id: Callable[[], str]) -> Retain | list[str]:
    """An upload's writes or, if only Hindsight can say whether it is valid, the documents that it would replace."""
    try:
        request = _Options.model_validate_json(options)
    except ValidationError:
        return []
    entries = request.files_metadata or [_FileEntry()] * len(files)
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
        tags, has_own_id = entry.tags or [], bool(entry.document_id)
        writes.append(NewWrite(receipt, document, Kind.UPLOAD, Mode.REPLACE, tags, body, file.size, has_own_id))
    return Retain(writes, items_count=1, asynchronous=True, chosen_id=None, digest=None)


def _is_usual(entry: _FileEntry) -> bool:
    parsers = [entry.parser] if isinstance(entry.parser, str) else entry.parser
    name = entry.document_id or ""
    return (
        (parsers is None or (bool(parsers) and set(parsers) <= _PARSERS))
        and (not entry.timestamp or entry.timestamp == "unset" or date_of(entry.timestamp) not in (None, "unset"))
        and len(name) <= LONGEST_ID
        and clean(name) == name
    )


def may_hold_secret(text: str) -> bool:
    return _MAY_BE_SECRET.search(text) is not None
