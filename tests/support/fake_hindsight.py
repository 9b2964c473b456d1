"""Hindsight 1.2 in memory. It shares no code with the gate, and `tests/contract.py` holds it to the real one."""

import hashlib
import json
import re
import uuid
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email import message_from_bytes
from email.policy import HTTP
from urllib.parse import parse_qs, unquote

CHUNK_CHARS, OVERSIZED_CHARS = 3000, 45_000
TOOLS = ("retain", "recall", "get_document", "list_documents", "delete_document")
SECRET = re.compile(r"AKIA[0-9A-Z]{16}")


class Refused(Exception):
    pass


@dataclass(eq=False)
class Op:
    id: str
    bank: str
    kind: str
    created: float
    due: float
    body: dict | None = None
    status: str = "pending"
    """Its child's, which does the work: `pending` while it runs or is parked."""
    cancelled: bool = False
    """The parent alone."""
    child_cancelled_at: float | None = None
    child_deleted: bool = False
    upload: dict | None = None
    ended: float | None = None
    retries: int = 0
    retry_at: float | None = None
    retried_at: float = 0
    failed_at: float = 0
    forgotten: bool = False
    error: str | None = None
    documents: list = field(default_factory=list)
    facts: int | None = None
    failed_calls: dict = field(default_factory=dict)
    """The status of each document's call that has failed in the model proxy."""
    needs_a_slot: bool = False
    skips: set = field(default_factory=set)
    """Documents that changed as it began."""


def join(parts):
    try:
        parsed = [json.loads(part) for part in parts]
    except ValueError:
        return "\n".join(parts)
    if len(parts) > 1 and all(isinstance(p, list) and all(isinstance(turn, dict) for turn in p) for p in parsed):
        return json.dumps([turn for part in parsed for turn in part], ensure_ascii=False)
    return "\n".join(parts)


def chunks_of(text):
    text = text if len(text) <= CHUNK_CHARS else text.strip()
    return dict(enumerate(text[start : start + CHUNK_CHARS] for start in range(0, len(text), CHUNK_CHARS)))


def facts_in(text):
    """One for each chunk."""
    return len(chunks_of(text))


def _call_error(status):
    return f"Fact extraction failed: {f'Error code: {status}' if status else 'Connection error.'}"


def stamp(moment):
    return datetime.fromtimestamp(moment, UTC).isoformat()


class FakeHindsight:
    def __init__(self, now, keys=None):
        self.now = now
        self.keys = keys
        self.banks = {}
        self.created = {}
        self.configs = {}
        self.has_worker = True
        self.before_work = lambda op: None
        self.open_requests = {}
        """The number of POSTs that are being answered, by the last part of their path."""
        self.unconsolidated, self.failed_consolidation = Counter(), Counter()
        """How many facts of each bank wait for a consolidation, and how many are marked as having failed one."""
        self._without_observations = defaultdict(set)
        self.uses_batch_api = False
        self.aliases = {}
        self.ops = {}
        self.retains = []
        """Every retain that made work, as (time, bank, body)."""
        self.delay = 0
        self.seconds_per_byte = 0
        self.consolidation_delay = 0
        self.fail_on = None
        self.fail_status = 400
        self.extraction_errors = 0
        self.runs_twice = False
        self.healthy = True
        self.straggle = 0
        """Seconds by which the documents after a failing one outlive their operation."""
        self.slow_start = 0
        """Seconds for which a patch makes an operation skip its document. In Hindsight they are milliseconds."""
        self.skips_next = False
        """As if each document of the next operation were patched as it begins. Not a repair: that leaves no sign."""
        self.loses_a_chunk = False
        """The model fails once, late, on a sliced document or a batch's long one, whose text is by then stored."""
        self.oversized_chars = OVERSIZED_CHARS
        """A longer text goes in slices."""
        self._chunks = {}
        self.extracted = 0
        """How many chunks it has given to its model."""
        self.no_facts_in = "nothing to say"
        self.started = now() - 1
        self.max_retries, self.retry_backoff = 3, 60
        self.can_dry_run = True
        self.version = "1.2.0"
        self._running = []
        self._uploads = 0

    def text(self, bank, document):
        self.advance()
        return self.banks.get(bank, {}).get(document, {}).get("original_text")

    def chunks(self, bank, document):
        """By their numbers. A document that a test has put in place has them all."""
        stored = self.banks.get(bank, {}).get(document)
        return self._chunks.get((bank, document), chunks_of(stored["original_text"] or "")) if stored else {}

    def advance(self):
        while due := [op for op in self._running if op.due <= self.now()]:
            op = min(due, key=lambda op: op.due)
            self._running.remove(op)
            if op.kind == "file_convert_retain":
                self._convert(op)
                continue
            cut_off, op.failed_calls = op.failed_calls, {}
            if op.body:
                op.error = self._apply(op.bank, op.body, op.due, op.documents, op.skips, cut_off)
            elif op.kind == "consolidation" and not op.child_cancelled_at:
                op.error = self._consolidate(op.bank, cut_off)
            # A worker that dies leaves nothing running, so a batch's failure comes twice only with a retry that shows.
            if op.body and self.runs_twice and not (cut_off or (op.error and len(op.documents) > 1)):
                self._apply(op.bank, op.body, op.due, op.documents, op.skips)
            op.facts = sum(
                self.banks.get(op.bank, {}).get(name, {}).get("memory_unit_count", 0) for name in op.documents
            )
            op.status, op.failed_at = ("failed", op.due) if op.error else ("completed", op.failed_at)
            is_final = op.forgotten or op.child_cancelled_at or self._is_forbidden(op.error)
            if op.error and op.retries < self.max_retries and not is_final:
                op.status, op.retries, op.retry_at = "pending", op.retries + 1, op.due + self.retry_backoff
                op.due = op.retry_at + self.delay
                self._running.append(op)

    def _consolidate(self, bank, cut_off):
        """A consolidation whose model fails marks its facts, and completes. One that is forbidden fails instead."""
        error = _call_error(cut_off[None]) if cut_off else self._model_error("Existing observations")
        if self._is_forbidden(error):
            return error
        facts = self.unconsolidated.pop(bank, 0)
        self.failed_consolidation[bank] += facts if error else 0
        if not (error or self.failed_consolidation[bank]):
            self._without_observations[bank].clear()
        return None

    def _is_forbidden(self, error):
        return "code: 403" in (error or "") and self.version != "0.8.6"

    def start(self, bank, kind, seconds, body=None, op_id=None, at=None):
        at = self.now() if at is None else at
        op = Op(op_id or str(uuid.UUID(int=len(self.ops))), bank, kind, at, at + seconds, body)
        if body and self.skips_next:
            op.skips = {item.get("document_id") for item in body["items"]} - self._half_stored(bank)
            self.skips_next = False
        self.ops[op.id] = op
        self._running.append(op)
        self.before_work(op)
        return op

    def _half_stored(self, bank):
        """These are never skipped. The simulation's long texts are all one letter, so nothing would show the gap."""
        stored = self.banks.get(bank, {}).items()
        return {name for name, each in stored if 0 < each["memory_unit_count"] < facts_in(each["original_text"] or "")}

    def postdate(self, bank, document, seconds):
        self.banks[bank][document]["updated_at"] = stamp(self.now() + seconds)

    def restart_as_another_worker(self):
        """What it was running stays `processing` for good."""
        self.advance()
        self._running = [op for op in self._running if self._is_parked(op)]
        self.started = self.now() - 0.001  # A real one takes a while before it can take up work.

    def is_at_work(self):
        self.advance()
        return any(op.body for op in self._running)

    def restart_only_the_api(self):
        self.started = self.now() - 0.001

    def resume(self, running=True, **saved):
        op = self.ops[saved["id"]] = Op(**saved)
        if op.status == "pending" and running:
            self._running.append(op)

    def handle(self, method, target, headers, body):
        """Returns the status and the JSON value of the reply."""
        self.advance()
        raw_path, _, query = target.partition("?")
        path, query = unquote(raw_path), parse_qs(query)
        if path in ("/version", "/v1/version"):
            return 200, {"api_version": self.version, "features": {"worker": self.has_worker}}
        if path == "/health":
            return (200, {"status": "healthy"}) if self.healthy else (503, {"status": "unhealthy"})
        if path == "/metrics":
            gauge = (
                'hindsight_http_requests_in_progress_requests{{endpoint="/v1/default/banks/b/{}",method="POST"}} {}.0'
            )
            lines = [gauge.format(*each) for each in self.open_requests.items()]
            return 200, "\n".join([f"process_start_time_seconds {self.started}", *lines, ""]).encode()
        if path == "/v1/default/banks":
            return self._refusal(headers) or (200, {"banks": [self._describe_bank(bank) for bank in self.banks]})
        if path.startswith("/mcp/"):
            return self._mcp(path.split("/")[2], headers, json.loads(body))
        match = re.fullmatch(r"/v1/default/banks/([^/]+)(?:/(.*))?", path, re.DOTALL)
        if not match:
            return 404, {"detail": "Not Found"}
        if refusal := self._refusal(headers):
            return refusal
        bank, rest = self.aliases.get(match[1], match[1]), match[2] or ""
        area, _, name = rest.partition("/")
        try:
            if area == "documents" and name:
                return 200, self._document(method, bank, name, query, body)
            if rest == "files/retain":
                return 200, self._upload(bank, headers["content-type"], body)
            if area == "operations" and name:
                return 200, self._operation(method, bank, name)
            return 200, self._bank(method, bank, rest, query, json.loads(body) if body else {})
        except Refused as refusal:
            return refusal.args[0], {"detail": refusal.args[1]}

    def _mcp(self, bank, headers, message):
        """One bank's endpoint, with no sessions, and with the tools that the simulation calls."""
        if refusal := self._refusal(headers):
            return 401, {"error": refusal[1]["detail"]}
        result = {"tools": [{"name": name} for name in TOOLS]} if message["method"] == "tools/list" else {}
        if message["method"] == "tools/call":
            value = self._tool(self.aliases.get(bank, bank), message["params"]["name"], message["params"]["arguments"])
            content = [{"type": "text", "text": json.dumps(value)}]
            result = {"content": content, "structuredContent": value, "isError": False}
        return 200, {"jsonrpc": "2.0", "id": message.get("id"), "result": result}

    def _tool(self, bank, name, arguments):
        document, stored = arguments.get("document_id"), self.banks.get(bank, {})
        if name == "retain":
            reply = self._retain(bank, {"items": [{"context": "general"} | arguments], "async": True})
            return {"status": "accepted", "message": "Memory storage initiated", "operation_id": reply["operation_id"]}
        if name == "get_document":
            return stored.get(document) or {"error": f"Document '{document}' not found"}
        if name == "delete_document":
            deleted = int(stored.pop(document, None) is not None)
            return {"status": "deleted", "document_id": document, "document_deleted": deleted}
        if bank not in self.banks:
            return {"error": f"Bank '{bank}' not found"} | ({"results": []} if name == "recall" else {})
        return {"results": self._recall(bank, set())} if name == "recall" else self._list(bank, {})

    def _refusal(self, headers):
        if self.keys is not None and headers.get("authorization", "").removeprefix("Bearer ") not in self.keys:
            return 401, {"detail": "Authentication failed: Invalid API key"}
        return None

    def _describe_bank(self, bank):
        return {"bank_id": bank, "created_at": stamp(self.created.get(bank, 0))}

    def _bank(self, method, bank, rest, query, body):
        match method, rest:
            case "POST", "memories":
                return self._retain(bank, body)
            case "PUT", "":
                self.banks.setdefault(bank, {})
                return {"bank_id": bank}
            case "DELETE", "":
                if self.banks.pop(bank, None) is not None:
                    self.created[bank] = self.created.get(bank, 0) + 1  # The next of that name is another.
                for op in self.ops.values():
                    op.forgotten |= op.bank == bank
                    if op.bank == bank and self._is_parked(op):
                        self._running.remove(op)
                self.configs.pop(bank, None)
                self.unconsolidated[bank] = self.failed_consolidation[bank] = 0
                return {"success": True}
            case "DELETE", "memories":
                if "type" not in query:
                    self.banks.get(bank, {}).clear()
                return {"success": True}
        if bank not in self.banks:
            raise Refused(404, f"Bank '{bank}' not found")
        match method, rest:
            case "GET", "aliases":
                return {
                    "bank_id": bank,
                    "aliases": [{"alias": name} for name, its in self.aliases.items() if its == bank],
                }
            case "GET", "documents":
                return self._list(bank, query)
            case "GET", "stats":
                return {"bank_id": bank, "pending_operations": sum(op.bank == bank for op in self._running)}
            case "GET", "operations":
                ops = [op for op in reversed(self.ops.values()) if op.bank == bank and not op.forgotten]
                ops = [op for op in ops if op.kind in query.get("type", [op.kind])][int(query.get("offset", [0])[0]) :]
                shown = [self._describe(op) for op in ops]
                shown = [op for op in shown if op["status"] in query.get("status", [op["status"]])]
                return {"operations": shown[: int(query.get("limit", [20])[0])]}
            case "GET" | "PATCH", "config":
                self.configs.setdefault(bank, {}).update(body.get("updates", {}))
                config = {"enable_auto_consolidation": True, **self.configs[bank]}
                return {"bank_id": bank, "config": config, "overrides": self.configs[bank]}
            case "DELETE", "config":
                self.configs.pop(bank, None)
                return self._bank("GET", bank, rest, query, {})
            case "GET", "memories/list":
                if "document_id" in query:
                    (name,) = query["document_id"]
                    return {"items": [fact for fact in self._recall(bank, set()) if fact["id"] == name]}
                if "q" in query:
                    found = [
                        fact for fact in self._recall(bank, set()) if query["q"][0].lower() in fact["text"].lower()
                    ]
                    return {"items": found, "total": len(found)}
                counts = {"pending": self.unconsolidated, "failed": self.failed_consolidation}
                total = counts[query["consolidation_state"][0]][bank]
                return {"items": [{"id": name} for name in self._without_observations[bank] if total], "total": total}
            case "POST", "consolidation/recover":
                self.unconsolidated[bank] += self.failed_consolidation[bank]
                return {"retried_count": self.failed_consolidation.pop(bank, 0)}
            case "POST", "consolidate":
                return {"operation_id": self.start(bank, "consolidation", self.consolidation_delay).id}
            case "POST", "memories/recall":
                facts = self._recall(bank, set(body.get("tags") or ()))
                hidden = self._without_observations[bank] if body.get("types") == ["observation"] else ()
                return {"results": [fact for fact in facts if fact["id"] not in hidden]}
            case "POST", "memories/dry-run-extract" if self.can_dry_run:
                if error := self._model_error(body["content"]):
                    raise Refused(500, error)
                return {"facts": []}
            case "POST", "memories/dry-run-extract":
                raise Refused(404, "Dry-run extraction is disabled.")
        raise Refused(404, "Not Found")

    def _recall(self, bank, tags):
        """One fact for each document, whatever is asked. A filter lets untagged facts through."""
        facts = [
            {"id": name, "text": document["original_text"] or "", "document_id": name, "tags": document.get("tags", [])}
            for name, document in self.banks[bank].items()
        ]
        return [fact for fact in facts if not (tags and fact["tags"]) or tags & set(fact["tags"])]

    def _retain(self, bank, body):
        items, asynchronous = body["items"], body.get("async", False)
        reply = {"success": True, "bank_id": bank, "items_count": len(items), "async": asynchronous}
        if self.uses_batch_api and not asynchronous:
            raise Refused(400, "Batch API is enabled (HINDSIGHT_API_RETAIN_BATCH_ENABLED=true) but async=false.")
        if not items:
            return reply
        if any(isinstance(item["content"], str) and not item["content"].strip() for item in items):
            raise Refused(422, [{"msg": "content cannot be empty"}])
        appends = any(item.get("update_mode") == "append" for item in items)
        if appends and self.configs.get(bank, {}).get("store_document_text") is False:
            raise Refused(400, "update_mode='append' is not supported when document text storage is disabled")
        named = [item["document_id"] for item in items if item.get("document_id")]
        if asynchronous and len(set(named)) < len(named):
            raise Refused(400, "Batch contains duplicate document_ids")
        if asynchronous and (earlier := self.ops.get(body.get("operation_id"))) and not earlier.forgotten:
            if earlier.bank != bank:
                raise Refused(409, "operation_id is already in use")
            return reply | {"operation_id": earlier.id}
        self.banks.setdefault(bank, {})
        self.retains.append((self.now(), bank, body))
        if asynchronous:
            seconds = self.delay + self.seconds_per_byte * sum(len(item["content"]) for item in items)
            return reply | {
                "operation_id": self.start(bank, "batch_retain", seconds, body, body.get("operation_id")).id
            }
        if error := self._apply(bank, body, self.now(), []):
            raise Refused(422 if "Memory Defense" in error else 500, error)
        return reply

    def _upload(self, bank, media_type, body):
        form = message_from_bytes(f"Content-Type: {media_type}\r\n\r\n".encode() + body, policy=HTTP)
        parts = [part.get_payload(decode=True) for part in form.iter_parts()]
        if bank not in self.banks or form.defects or len(parts) != 2:
            raise Refused(422 if bank in self.banks else 404, f"Bank '{bank}' not found, or not one whole file")
        options, content = parts
        (item,) = json.loads(options).get("files_metadata") or [{}]
        self._uploads += 1  # No two are made in the same microsecond.
        op = self.start(bank, "file_convert_retain", self.delay / 2, at=self.now() + self._uploads * 1e-6)
        op.upload = {"document_id": f"file_{op.id}"} | item | {"content": content.decode()}
        op.due = self.now() + self.delay / 2
        return {"operation_ids": [op.id]}

    def _convert(self, op):
        op.status, op.error = ("completed", None) if op.upload["content"] else ("failed", "Failed to parse file")
        if not (op.error or op.forgotten):
            self.retains.append((op.due, op.bank, body := {"items": [op.upload]}))
            op.ended = max(op.due, op.created)
            self.start(op.bank, "retain", self.delay / 2, body, at=op.due).created = op.ended

    def _model_error(self, text):
        failing = self.fail_on and self.fail_on in f" {text}"
        return _call_error(self.fail_status) if failing else None

    def _fails_after_first_slice(self, text, item, error):
        first = text[: self.oversized_chars] + (item.get("context") or "")
        return error and error == self._model_error(text) and not self._model_error(first)

    def _apply(self, bank, body, at, made, skips=(), cut_off=()):
        documents, groups = self.banks.setdefault(bank, {}), {}
        shared_name = None if any(item.get("document_id") for item in body["items"]) else str(uuid.uuid4())
        for item in body["items"]:
            groups.setdefault(item.get("document_id") or shared_name or str(uuid.uuid4()), []).append(item)
        config, errors = self.configs.get(bank, {}), []
        skips = skips and skips - self._half_stored(bank)
        defense = {rule["action"] for rule in (config.get("memory_defense") or {}).get("rules", ())}
        for name, items in groups.items():
            made.append(name)
            if errors and self.straggle and not shared_name:
                self.start(bank, "batch_retain", self.straggle, body | {"items": items}, at=at).forgotten = True
                continue
            texts = [re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]", "", item["content"]) for item in items]
            old, appends = documents.get(name, {}), items[0].get("update_mode") == "append"
            if old and (name in skips or datetime.fromisoformat(old["updated_at"]).timestamp() > at + 0.001):
                continue
            error = self._model_error("\n".join([*texts, items[0].get("context") or ""]))
            if items[0].get("document_id") in cut_off:
                error = _call_error(cut_off[items[0].get("document_id")])
            if "block" in defense and all(map(SECRET.search, texts)):
                error = f"all {len(texts)} items blocked by Memory Defense policy"
            texts = [SECRET.sub("[REDACTED:aws_access_key]", text) if defense else text for text in texts]
            errors += [error] if error else []
            before = [old["original_text"]] if old.get("original_text") else []
            text = join(before + texts) if appends else "\n".join(texts)
            had, wanted = self.chunks(bank, name), chunks_of(text)
            is_sliced, first_slice = len(texts[0]) > self.oversized_chars, self.oversized_chars // CHUNK_CHARS
            shares_a_chunk = bool(had.items() & wanted.items())
            fails_late = is_sliced and self._fails_after_first_slice(text, items[0], error) and not shares_a_chunk
            if error and not (fails_late or (is_sliced and appends)):
                continue
            chunks, doubled = dict(wanted), 0
            if appends:
                lost = chunks_of(before[0]).keys() - had.keys() if before else ()
                chunks = {number: chunk for number, chunk in wanted.items() if number not in lost}
            elif error:
                chunks = {number: chunk for number, chunk in wanted.items() if number < first_slice}
            elif is_sliced and before == [text]:  # It takes this for a retry, and keeps overwritten chunks' facts.
                doubled = sum(wanted.get(number) != chunk for number, chunk in had.items())
            elif is_sliced and before and text.startswith(before[0]) and had and not shares_a_chunk:
                chunks = had | {number: chunk for number, chunk in wanted.items() if number >= first_slice}
            tags = {tag for item in items for tag in item.get("tags") or ()} | set(body.get("document_tags") or ())
            date = items[0].get("timestamp")
            is_stored_in_parts = len(groups) > 1 or (is_sliced and not (appends or shares_a_chunk))
            if self.loses_a_chunk and is_stored_in_parts and len(chunks) > 1 and not (error or self.runs_twice):
                self.loses_a_chunk = False
                chunks.popitem()
                errors.append("Fact extraction failed: Error code: 400")
            documents.pop(name, None)
            self.extracted += len(chunks.items() - had.items())
            self._chunks[bank, name] = {} if self.no_facts_in in text else chunks
            self.unconsolidated[bank] += self.no_facts_in not in text
            self._without_observations[bank].add(name)
            documents[name] = {
                "id": name,
                "bank_id": bank,
                "original_text": text if config.get("store_document_text", True) else None,
                "content_hash": hashlib.sha256(text.encode()).hexdigest(),
                "created_at": old.get("created_at", stamp(at)),
                "updated_at": stamp(at),
                "memory_unit_count": 0 if self.no_facts_in in text else len(chunks) + doubled,
                "tags": sorted(tags),
                "document_metadata": items[0].get("metadata") or None,
                "retain_params": {"event_date": date} if date not in (None, "unset") else None,
            }
        if errors:
            return errors[0]
        if config.get("enable_auto_consolidation", True):
            self.start(bank, "consolidation", self.consolidation_delay, at=at)
        return None

    def _document(self, method, bank, name, query, body):
        documents = self.banks.get(bank, {})
        if method == "GET" and name.endswith("/chunks") and (whose := name.removesuffix("/chunks")) in documents:
            chunks = [{"chunk_index": n, "chunk_text": text} for n, text in sorted(self.chunks(bank, whose).items())]
            limit, offset = int(query.get("limit", [100])[0]), int(query.get("offset", [0])[0])
            return {"items": chunks[offset : offset + limit], "total": len(chunks)}
        changes = json.loads(body) if method == "PATCH" else None
        if changes == {}:
            raise Refused(422, "At least one field must be provided")
        if name not in documents or (method == "GET" and name.endswith("/chunks")):
            raise Refused(404, "Document not found")
        if method == "GET":
            return documents[name]
        if changes:
            documents[name] |= changes | {"updated_at": stamp(self.now())}
            for op in self._running:
                if op.bank == bank and self.now() < op.created + self.slow_start:
                    op.skips.add(name)
        else:
            del documents[name]
        return {"success": True}

    def _list(self, bank, query):
        tags, search = set(query.get("tags", ())), query.get("q", [""])[0].lower()
        found = [
            {key: value for key, value in doc.items() if key != "original_text"}
            | {
                "text_length": len(doc["original_text"] or ""),
                "matched_fields": [
                    key for key in ("id", "original_text") if search and search in str(doc[key]).lower()
                ],
            }
            for doc in reversed(self.banks[bank].values())
            if (not tags or tags & set(doc["tags"])) and search in f"{doc['id']}\n{doc['original_text']}".lower()
        ]
        limit, offset = int(query.get("limit", [100])[0]), int(query.get("offset", [0])[0])
        return {"items": found[offset : offset + limit], "total": len(found), "limit": limit, "offset": offset}

    def _is_parked(self, op):
        return op in self._running and op.retry_at is not None and self.now() < op.retry_at

    def _operation(self, method, bank, path):
        name, _, verb = path.partition("/")
        op, child = self.ops.get(name.removesuffix("-child")), name.endswith("-child")
        alone = op and op.kind in ("retain", "file_convert_retain")  # An upload's steps have no parent.
        known = op and op.bank == bank and not op.forgotten and not (child and op.child_deleted)
        shown = known and (self._describe_child(op) if child else self._describe(op))
        if method == "GET":
            return shown or {"operation_id": name, "status": "not_found"}
        if not known:
            raise Refused(404, f"Operation {name} not found for bank {bank}")
        allowed = {"": ("pending", "processing"), "retry": ("failed", "cancelled")}
        if shown["status"] not in allowed.get(verb, ("failed", "cancelled", "completed")):
            raise Refused(409, f"Operation {name}: status is '{shown['status']}'")
        if verb == "retry":
            self.retry(op)
        elif verb == "delete":
            setattr(op, "child_deleted" if child else "forgotten", True)
        elif child or alone or not op.body:
            op.child_cancelled_at = self.now()
            if self._is_parked(op):
                self._running.remove(op)
        else:
            op.cancelled = True
        return {"success": True}

    def retry(self, op):
        if op.child_deleted or op.status == "completed":
            raise Refused(409, "no incomplete sub-batches to retry")
        op.cancelled, op.child_cancelled_at, op.retries, op.retry_at, op.error = False, None, 0, None, None
        op.retried_at = self.now()
        if op not in self._running:
            op.status, op.due = "pending", self.now() + self.delay
            self._running.append(op)

    def _describe_child(self, op):
        running = "pending" if self._is_parked(op) or op.needs_a_slot else "processing"
        taken_up_at = op.retry_at if op.retry_at and op.retry_at <= self.now() else 0
        return {
            "operation_id": f"{op.id}-child",
            "status": "cancelled" if op.child_cancelled_at else running if op.status == "pending" else op.status,
            "error_message": op.error,
            "next_retry_at": op.retry_at and stamp(op.retry_at),
            "retry_count": op.retries,
            "updated_at": stamp(op.child_cancelled_at or max(op.created, op.retried_at, op.failed_at, taken_up_at)),
            "result_metadata": {"document_ids": op.documents},
        }

    def _describe(self, op):
        if op.kind in ("retain", "file_convert_retain"):
            named = {"id": op.id, "operation_id": op.id, "task_type": op.kind, "created_at": stamp(op.created)}
            ended = {"completed_at": op.ended and stamp(op.ended)}
            return self._describe_child(op) | named | ended | {"result_metadata": op.upload}
        child = {key: self._describe_child(op)[key] for key in ("operation_id", "status", "error_message")}
        status = op.status if op.body else child["status"]
        return {
            "id": op.id,
            "operation_id": op.id,
            "task_type": op.kind,
            "status": "cancelled" if op.cancelled or op.child_cancelled_at else status,
            "created_at": stamp(op.created),
            "updated_at": stamp(op.created),
            "next_retry_at": None if op.body else op.retry_at and stamp(op.retry_at),
            "error_message": op.error if op.status == "failed" else None,
            "result_metadata": {"extraction_errors_count": self.extraction_errors, "unit_ids_count": op.facts},
            "child_operations": [] if op.child_deleted else [child] if op.body else None,
        }
