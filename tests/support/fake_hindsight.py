"""Hindsight 1.2 in memory. It shares no code with the gate, and `tests/contract.py` holds it to the real one."""

import hashlib
import json
import re
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from urllib.parse import parse_qs, unquote

OVERSIZED_CHARS = 45_000


class Refused(Exception):
    pass


@dataclass
class Op:
    id: str
    bank: str
    kind: str
    created: float
    due: float
    body: dict | None = None
    status: str = "pending"
    cancelled: bool = False
    forgotten: bool = False
    error: str | None = None
    documents: list = field(default_factory=list)


def join(parts):
    try:
        parsed = [json.loads(part) for part in parts]
    except ValueError:
        return "\n".join(parts)
    if len(parts) > 1 and all(isinstance(p, list) and all(isinstance(turn, dict) for turn in p) for p in parsed):
        return json.dumps([turn for part in parsed for turn in part], ensure_ascii=False)
    return "\n".join(parts)


def stamp(moment):
    return datetime.fromtimestamp(moment, UTC).isoformat()


class FakeHindsight:
    def __init__(self, now, keys=None):
        self.now = now
        self.keys = keys
        self.banks = {}
        self.configs = {}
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
        self.can_dry_run = True
        self.version = "1.2.0"
        self._running = []

    def text(self, bank, document):
        self.advance()
        return self.banks.get(bank, {}).get(document, {}).get("original_text")

    def advance(self):
        while due := [op for op in self._running if op.due <= self.now()]:
            op = min(due, key=lambda op: op.due)
            self._running.remove(op)
            op.error = self._apply(op.bank, op.body, op.due, op.documents) if op.body else None
            if op.body and self.runs_twice:
                self._apply(op.bank, op.body, op.due, op.documents)
            op.status = "failed" if op.error else "completed"

    def start(self, bank, kind, seconds, body=None, op_id=None, at=None):
        at = self.now() if at is None else at
        op = Op(op_id or str(uuid.UUID(int=len(self.ops))), bank, kind, at, at + seconds, body)
        self.ops[op.id] = op
        self._running.append(op)
        return op

    def resume(self, **saved):
        op = self.ops[saved["id"]] = Op(**saved)
        if op.status == "pending":
            self._running.append(op)

    def handle(self, method, target, headers, body):
        """Returns the status and the JSON value of the reply."""
        self.advance()
        raw_path, _, query = target.partition("?")
        path, query = unquote(raw_path), parse_qs(query)
        if path == "/version":
            return 200, {"api_version": self.version, "features": {}}
        match = re.fullmatch(r"/v1/default/banks/([^/]+)(?:/(.*))?", path, re.DOTALL)
        if not match:
            return 404, {"detail": "Not Found"}
        if self.keys is not None and headers.get("authorization", "").removeprefix("Bearer ") not in self.keys:
            return 401, {"detail": "Authentication failed: Invalid API key"}
        bank, rest = self.aliases.get(match[1], match[1]), match[2] or ""
        area, _, name = rest.partition("/")
        try:
            if area == "documents" and name:
                return 200, self._document(method, bank, name, body)
            if area == "operations" and name:
                return 200, self._operation(method, bank, name)
            return 200, self._bank(method, bank, rest, query, json.loads(body) if body else {})
        except Refused as refusal:
            return refusal.args[0], {"detail": refusal.args[1]}

    def _bank(self, method, bank, rest, query, body):
        match method, rest:
            case "POST", "memories":
                return self._retain(bank, body)
            case "PUT", "":
                self.banks.setdefault(bank, {})
                return {"bank_id": bank}
            case "DELETE", "":
                self.banks.pop(bank, None)
                for op in self.ops.values():
                    op.forgotten |= op.bank == bank
                return {"success": True}
            case "DELETE", "memories":
                if "type" not in query:
                    self.banks.get(bank, {}).clear()
                return {"success": True}
        if bank not in self.banks:
            raise Refused(404, f"Bank '{bank}' not found")
        match method, rest:
            case "GET", "aliases":
                return {"bank_id": bank, "aliases": []}
            case "GET", "documents":
                return self._list(bank, query)
            case "GET", "stats":
                return {"bank_id": bank, "pending_operations": sum(op.bank == bank for op in self._running)}
            case "GET", "operations":
                ops = [op for op in reversed(self.ops.values()) if op.bank == bank and not op.forgotten]
                return {"operations": [self._describe(op) for op in ops[: int(query.get("limit", [20])[0])]]}
            case "GET" | "PATCH", "config":
                self.configs.setdefault(bank, {}).update(body.get("updates", {}))
                return {"config": {"enable_auto_consolidation": True, **self.configs[bank]}}
            case "POST", "consolidate":
                return {"operation_id": self.start(bank, "consolidation", self.consolidation_delay).id}
            case "POST", "memories/recall":
                return {"results": [{"text": doc["original_text"]} for doc in self.banks[bank].values()]}
            case "POST", "memories/dry-run-extract" if self.can_dry_run:
                if error := self._model_error(body["content"]):
                    raise Refused(500, error)
                return {"facts": []}
        raise Refused(404, "Not Found")

    def _retain(self, bank, body):
        items, asynchronous = body["items"], body.get("async", False)
        reply = {"success": True, "bank_id": bank, "items_count": len(items), "async": asynchronous}
        if any(isinstance(item["content"], str) and not item["content"].strip() for item in items):
            raise Refused(422, [{"msg": "content cannot be empty"}])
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
            raise Refused(500, error)
        return reply

    def _model_error(self, text):
        failing = self.fail_on and self.fail_on in f" {text}"
        return f"Fact extraction failed: Error code: {self.fail_status}" if failing else None

    def _apply(self, bank, body, at, made):
        documents, groups = self.banks.setdefault(bank, {}), {}
        shared_name = None if any(item.get("document_id") for item in body["items"]) else str(uuid.uuid4())
        for item in body["items"]:
            groups.setdefault(item.get("document_id") or shared_name or str(uuid.uuid4()), []).append(item)
        for name, items in groups.items():
            made.append(name)
            texts = [re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]", "", item["content"]) for item in items]
            old, appends = documents.get(name, {}), items[0].get("update_mode") == "append"
            error = self._model_error("\n".join(texts))
            if error and not (appends and len(texts[0]) > OVERSIZED_CHARS):
                return error
            before = [old["original_text"]] if old.get("original_text") else []
            text = join(before + texts) if appends else "\n".join(texts)
            tags = {tag for item in items for tag in item.get("tags") or ()} | set(body.get("document_tags") or ())
            documents.pop(name, None)
            documents[name] = {
                "id": name,
                "bank_id": bank,
                "original_text": text,
                "content_hash": hashlib.sha256(text.encode()).hexdigest(),
                "created_at": old.get("created_at", stamp(at)),
                "updated_at": stamp(at),
                "memory_unit_count": 1,
                "tags": sorted(tags),
                "document_metadata": items[0].get("metadata") or None,
            }
            if error:
                return error
        if self.configs.get(bank, {}).get("enable_auto_consolidation", True):
            self.start(bank, "consolidation", self.consolidation_delay, at=at)
        return None

    def _document(self, method, bank, name, body):
        documents = self.banks.get(bank, {})
        changes = json.loads(body) if method == "PATCH" else None
        if changes == {}:
            raise Refused(422, "At least one field must be provided")
        if name not in documents or (method == "GET" and name.endswith("/chunks")):
            raise Refused(404, "Document not found")
        if method == "GET":
            return documents[name]
        if changes:
            documents[name] |= changes
        else:
            del documents[name]
        return {"success": True}

    def _list(self, bank, query):
        tags, search = set(query.get("tags", ())), query.get("q", [""])[0].lower()
        found = [
            {key: value for key, value in doc.items() if key != "original_text"}
            for doc in reversed(self.banks[bank].values())
            if (not tags or tags & set(doc["tags"])) and search in f"{doc['id']}\n{doc['original_text']}".lower()
        ]
        limit, offset = int(query.get("limit", [100])[0]), int(query.get("offset", [0])[0])
        return {"items": found[offset : offset + limit], "total": len(found), "limit": limit, "offset": offset}

    def _operation(self, method, bank, name):
        op = self.ops.get(name.removesuffix("-child"))
        known = op and op.bank == bank and not op.forgotten
        if method == "GET":
            if known and name.endswith("-child"):
                return {"status": op.status, "result_metadata": {"document_ids": op.documents}}
            return self._describe(op) if known else {"operation_id": name, "status": "not_found"}
        if not known:
            raise Refused(404, f"Operation {name} not found for bank {bank}")
        if op.status != "pending":
            raise Refused(409, f"Operation {name} cannot be cancelled")
        op.cancelled = True
        return {"success": True}

    def _describe(self, op):
        child = {"operation_id": f"{op.id}-child", "status": "processing" if op.status == "pending" else op.status}
        return {
            "id": op.id,
            "operation_id": op.id,
            "task_type": op.kind,
            "status": "cancelled" if op.cancelled else op.status,
            "created_at": stamp(op.created),
            "error_message": op.error,
            "result_metadata": {"extraction_errors_count": self.extraction_errors},
            "child_operations": [child] if op.body else None,
        }
