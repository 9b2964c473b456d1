"""A client of one bank, on Hindsight or through the gate."""

import json
import random
import uuid
from urllib.parse import quote

from testkit.processes import wait_for

SECRET = "AKIAIOSFODNN7EXAMPLE"  # From AWS's documentation.


def defense(action):
    return {"enabled": True, "rules": [{"on": "sensitive_data", "action": action}]}


def prose(size, seed=0):
    words = random.Random(seed)
    return "\n".join(" ".join(f"w{words.randrange(1000, 9999)}" for _ in range(12)) + "." for _ in range(size // 73))


def conversation(said):
    return json.dumps([{"role": "user", "content": said}])


def append_conversations(bank, *tags):
    """To one document in one retain, which only a synchronous request allows."""
    items = [{"content": conversation(tag), "document_id": "d", "update_mode": "append", "tags": [tag]} for tag in tags]
    bank.retain(*items, **{"async": False}).raise_for_status()


def true_status(polled):
    """A poll's status, with `pending` for a write that the gate reports as completed while it is still queued."""
    return "pending" if (polled.get("result_metadata") or {}).get("queued") else polled["status"]


class Bank:
    def __init__(self, http, name=None, key=None):
        self.http, self.name = http, name or f"bank-{uuid.uuid4().hex[:8]}"
        self.headers = {"Authorization": key} if key else {}

    def on(self, server):
        return Bank(server.http, self.name, self.headers.get("Authorization"))

    def call(self, method, rest="", **options):
        options["headers"] = self.headers | options.get("headers", {})
        return self.http.request(method, f"/v1/default/banks/{self.name}{rest}", **options)

    def retain(self, *items, **envelope):
        return self.call("POST", "/memories", json={"items": items, "async": True} | envelope)

    def submit(self, document, text, **item):
        return self.retain({"content": text, "document_id": document, **item}).raise_for_status().json()["operation_id"]

    def append(self, document, text, **item):
        return self.submit(document, text, update_mode="append", **item)

    def upload(self, content, name="note.txt", **entry):
        options = {"request": json.dumps({"files_metadata": [entry]})}
        return self.call("POST", "/files/retain", data=options, files={"files": (name, content, "text/plain")})

    def operation(self, operation_id):
        return self.call("GET", f"/operations/{operation_id}").json()

    def status_of(self, operation_id):
        return true_status(self.operation(operation_id))

    def outcome(self, operation_id):
        wait_for(lambda: self.status_of(operation_id) not in ("pending", "processing"))
        return self.status_of(operation_id)

    def document(self, method, name, **options):
        return self.call(method, f"/documents/{quote(name)}", **options)

    def text(self, name):
        return self.document("GET", name).json().get("original_text")

    def ids(self):
        return {row["id"] for row in self.call("GET", "/documents").json()["items"]}

    def facts(self, name):
        return self.call("GET", "/memories/list", params={"document_id": name, "limit": 1000}).json()["items"]

    def chunks(self, name):
        found = self.call("GET", f"/documents/{quote(name)}/chunks", params={"limit": 1000}).json()
        return [chunk["chunk_text"] for chunk in found["items"]]

    def operations(self):
        return self.call("GET", "/operations", params={"limit": 100}).json()["operations"]

    def settle(self, seconds=60):
        """One listing shows one moment. Asking for each status in turn can miss work that hands on to the next."""

        def busy(**query):
            listed = self.call("GET", "/operations", params=query).json().get("operations", ())
            return any(operation["status"] in ("pending", "processing") for operation in listed)

        wait_for(lambda: not (busy(limit=20) or busy(status="pending") or busy(status="processing")), seconds)

    def configure(self, **updates):
        self.call("PUT", json={}).raise_for_status()
        self.call("PATCH", "/config", json={"updates": updates}).raise_for_status()

    def consolidates_by_itself(self, does):
        self.configure(enable_auto_consolidation=does)
