"""A seeded day of clients and faults against the real gate.

    python -m tests.support.simulation FIRST_SEED COUNT

The gate runs from HTTP to SQL on a fake clock. Its fake Hindsight has the real one's permits, worker slots and
timeouts. Two callers write, read, delete, chat, reflect, and change keys and settings, over REST and MCP. Meanwhile
the gate is killed, replies are lost, the disk fills, the clock moves, and Hindsight fails, restarts, skips and doubles
work. A seed also draws windows or lulls, a quiet time, a model server, and whether long texts go in slices.
Each error that a client gets must be explained by a fault that was injected while it waited.
`test_simulation.py` plants bugs, each of which must be caught.

The faults then end, and the promise is checked: every document holds the text and the facts that its
acknowledged writes add up to, less those that the operator can see set aside. Last, the operator retries those and
restores a backup, which must bring back nothing that was deleted, and store no secret.

Each seed also runs `truthfulness.py`, which checks what status says.
"""

import gc
import itertools
import json
import multiprocessing
import random
import re
import sys
import uuid
from collections import defaultdict
from dataclasses import dataclass
from math import inf
from urllib.parse import quote

import numpy as np
from twisted.internet.defer import Deferred, fail, succeed
from twisted.internet.error import ConnectionLost
from twisted.internet.task import deferLater
from twisted.logger import LogLevel, globalLogPublisher

from hsgate.queue.lifecycle import DELETED
from hsgate.queue.rows import AWAITING_KEY
from testkit.bank import SECRET, defense
from tests.support.fake_hindsight import chunks_of, join
from tests.support.fake_llama_cpp import FakeLlamaCpp
from tests.support.fake_model import MODEL, FakeModel
from tests.support.harness import EMPTY_RETAIN, HOUR, TOKEN, Harness, Response
from tests.support.model_calls import ModelCalls
from tests.support.truthfulness import Truthfulness

STOP_SECONDS = 32
DOCUMENTS = [("b", "chat"), ("b", "Vault/My note.md"), ("b", "json"), ("c", "chat"), ("c", "notes")]
WINDOWS = [{"start": f"{hour}:00", "end": f"{hour}:30"} for hour in range(24)]
WORD = re.compile(r"turn-\d+")
NUMBERED_SECRET = re.compile(rf"-(\d+)\.x* {SECRET}")
UPSETS = ["down", "model down", "cancel", "vanish", "twice", "skip", "retry", "restart", "lose a chunk", "lose a chunk"]
UPSETS += ["restart the API"]
LEFT_OUT = f"""SELECT seq, 1 FROM receipts WHERE status IN ('failed', 'cancelled')
               AND seq NOT IN (SELECT seq FROM writes WHERE {AWAITING_KEY})"""
QUICK_MODEL = {"weight": 19, "chunks": 1, "seconds": 1}
DRAIN = {
    "op_deadline_seconds": 200,
    "op_poll_interval_seconds": 20,
    "poll_interval_seconds": 120,
    "retry_backoff_seconds": 30,
    "max_attempts": 3,
    "batch_seconds": 300,
}
IDLE_SECONDS, QUIET_SECONDS, BRIEF_QUIET_SECONDS = 60, 30, 2
OVERDUE_SECONDS = 1800


@dataclass
class Step:
    kind: str
    texts: tuple = ()
    tags: tuple = ()
    seq: int | None = None


class ByChance:
    """An embedder that costs nothing, so that indexes are kept up in the background."""

    is_multilingual, baseline = True, 0

    def embed(self, text):
        return np.eye(4, dtype=np.float32)[len(text) % 4]


class Simulation:
    def __init__(self, seed):
        self.random, drawn = random.Random(seed), random.Random(f"set-up {seed}")
        in_lulls, self.has_slices = drawn.random() < 0.3, seed % 5 >= 2 and drawn.random() < 0.4
        self.uses_mcp = drawn.random() < 0.5
        self.h = h = Harness(
            keys={"first", "second"},
            seed=seed,
            windows=[] if in_lulls else WINDOWS,
            embedder=ByChance() if seed % 4 == 1 else None,
            model=MODEL | {"parallel": 2 if seed % 2 else None} if seed % 5 == 3 else None,
            drain=DRAIN
            | {
                "idle_seconds": IDLE_SECONDS if in_lulls else None,
                "quiet_seconds": drawn.choice([0, QUIET_SECONDS]),
                "settle_seconds": 30 * (seed % 2),
                "consolidate": seed % 3 == 0,
                "max_append_tokens": 12 if seed % 5 < 2 else 1000,
            },
        )
        self.history = defaultdict(list)
        self.receipts = []
        self.keys = {"first": "first", "second": "second"}
        """Each client's present key."""
        self.rotates, self.may_redact, self.redacts = seed % 3 == 1, seed % 4 == 2, False
        h.hindsight.has_worker = self.gate_sees_restarts = seed % 7 != 0
        self.shown_settings = set()
        """Each life of the gate's, with a key for which it has been shown the second bank's settings."""
        self.taken_blindly = set()
        """The secrets that it queued before that, and whose protections it therefore cannot know."""
        self.session = ""
        self.uploaded = set()
        self.uploads = {}
        self.numbers = itertools.count()
        self.faulty = True
        self.faults = self.late_until = 0
        self.read_failed_at = self.port_closed_at = -inf
        self.crash_in = None
        self.paused = self.may_be_paused = False
        self.flushed = False
        self.violations = []
        self.people = []
        """Each chat and recall that the gate has been shown, as its life, its kind, its start and its end."""
        self.restarts = []
        """The moments at which the gate was found dead, and restarted."""
        self.upset_up_to = 0
        """The number of the newest write that may have met a fault."""
        self.let_through_at = []
        """When the gate has logged that it lets a call run beside a person."""
        self.logged = {}
        """The ledger's lines in the log, by their entry numbers. None after a restore, which uses numbers again."""
        h.wire.meddle, h.wire.meddles_with_empty_retains = self.meddle, True
        h.disk.before = h.disk.after = self.maybe_crash
        h.hindsight.fail_on = "POISON"
        if self.has_slices:
            h.hindsight.oversized_chars = 4 * h.settings.drain.max_append_tokens
        h.hindsight.consolidation_delay = 10
        h.hindsight.slow_start = 500 * (seed % 2)
        h.hindsight.straggle = self.random.choice([0, 5, 100])
        if seed % 4:  # As if it had learnt that the model is quick, so that it sends batches from the start.
            h.disk.db.execute("INSERT INTO meta VALUES ('retain_forecast', ?)", [json.dumps(QUICK_MODEL)])
            h.restart()
        h.hindsight.retry_backoff = self.random.choice([10, 60])
        is_llama_cpp = h.settings.model and drawn.random() < 0.5
        self.model = FakeLlamaCpp(h, overhead=0.2) if is_llama_cpp else FakeModel(h)
        self.calls = None
        if h.settings.model:
            permits, provider = self.random.choice([1, 2, 32]), self.random.choice(["openai", "openai", "ollama"])
            provider = "openai" if is_llama_cpp else provider
            seconds, timeout = self.random.uniform(1, 20), drawn.choice([120, 1800])
            self.calls = ModelCalls(self.model, seconds, permits=permits, provider=provider, timeout=timeout)

    def run(self):
        actions = {
            self.write: 14,
            self.upload: 1,
            self.retain_over_mcp: 3 * self.uses_mcp,
            self.save_a_session: 1,
            self.wait: 10,
            self.read: 3,
            self.delete: 2,
            self.patch: 1,
            self.cancel: 1,
            self.operate: 3,
            self.plan_crash: 4,
            self.upset_hindsight: 4,
            self.upset_machine: 1,
            self.chat: 8 * bool(self.calls),
            self.reflect: 3 * bool(self.calls),
            self.interrupt_work: 3 * bool(self.calls),
            self.grow_a_note: 3 * self.has_slices,
            self.rotate: 3 * self.rotates,
            self.give_new_keys: 2 * self.rotates,
            self.change_settings: 5 * self.may_redact,
        }
        backs_up_at = self.random.randrange(36)
        for number, action in enumerate(self.random.choices(list(actions), list(actions.values()), k=36)):
            faults, was_upset = self.faults, self.is_upset()
            action()
            if was_upset or self.is_upset() or self.faults != faults:
                self.note_upset()
            self.revive()
            self.check_facts()
            if number == backs_up_at:
                backup = self.h.back_up()
        self.end_faults()
        self.check()
        self.check_restore_and_retry(backup)

    # Faults.

    def is_upset(self):
        """Whether a fault that lasts is in force."""
        h, hindsight = self.h, self.h.hindsight
        return h.wire.down or h.disk.full or h.life.dead or hindsight.fail_on != "POISON" or hindsight.delay > 50

    def note_upset(self):
        self.upset_up_to = self.h.disk.db.execute("SELECT coalesce(max(seq), 0) FROM writes").fetchone()[0]

    def maybe_crash(self):
        if self.crash_in is not None:
            self.crash_in -= 1
            if self.crash_in < 0 and not self.is_on_last_attempt():
                self.h.life.dead, self.crash_in = True, None

    def is_on_last_attempt(self):
        """An upload or a synchronous request spends an attempt each time that it is cut off, so the last is spared."""
        query = "SELECT seq, body FROM writes JOIN bodies USING (seq) WHERE kind != 'retain' AND attempts = ?"
        found = self.h.disk.db.execute(query, (DRAIN["max_attempts"] - 1,))
        return any("POISON" not in f"{body}{self.uploads.get(seq)}" for seq, body in found)

    def plan_crash(self):
        self.crash_in = self.random.randrange(40)

    def revive(self):
        while self.h.life.dead:
            self.restarts.append(self.h.now)
            self.h.restart()

    def meddle(self, method, target, deliver):
        h = self.h
        submit = method == "POST" and target.endswith(("/memories", "/files/retain"))
        submit &= h.wire.last_body != EMPTY_RETAIN
        if submit:
            self.check_allowed()
            h.hindsight.delay = self.random.choice([0, 0, 15, 15, 50, 500]) if self.faulty else 0
        self.maybe_crash()
        if not self.faulty or self.random.random() > (0.35 if submit else 0.05):
            if method == "GET" and target.endswith("/c/config"):
                self.shown_settings.add((h.life, h.wire.requests[-1][2]["authorization"].removeprefix("Bearer ")))
            return None
        self.faults += 1  # If one hides the bank's settings from a recall, the queue is rightly left out of it.
        fault = self.random.choice(["lost request", "lost reply", "late reply", "late request", "503", "bad gateway"])
        if fault == "503":
            return succeed(Response(503, {"detail": "busy"}, {"retry-after": ["7"]}))
        if submit and self.is_on_last_attempt():
            return None
        if fault == "late request" and submit:
            h.clock.callLater(self.random.uniform(1, 25), deliver)
            return Deferred()
        if fault.endswith("request"):
            return fail(ConnectionLost())
        response = deliver()
        if fault == "late reply":
            self.late_until = max(self.late_until, h.now + (seconds := self.random.choice([5, 45])))
            return deferLater(h.clock, seconds, lambda: response)
        return succeed(Response(502, b"<html>")) if fault == "bad gateway" else fail(ConnectionLost())

    def upset_hindsight(self):
        h, hindsight = self.h, self.h.hindsight
        running = [op for op in hindsight.ops.values() if op.body and op.status == "pending"]
        ended = [op for op in hindsight.ops.values() if op.body and op.status != "pending"]
        self.faults += 1
        match self.random.choice([*UPSETS, "fix", "fix"]):
            case "down":
                self.port_closed_at = self.port_closed_at if h.wire.down else h.now
                h.wire.down = True
            case "model down":
                hindsight.fail_on, hindsight.fail_status = " ", 503
            case "cancel" if running:
                running[-1].cancelled = True
            case "vanish" if ended:
                ended[-1].forgotten = True
            case "retry":  # As its control plane offers, for whatever it lists as failed.
                for op in hindsight.ops.values():
                    if op.body and not (op.forgotten or op.child_deleted) and op.status == "failed":
                        hindsight.retry(op)
            case "restart":
                hindsight.restart_as_another_worker()
            case "restart the API":
                hindsight.restart_only_the_api()
                self.gate_sees_restarts = False
            case "skip":
                hindsight.skips_next = True
            case "lose a chunk":
                hindsight.loses_a_chunk = True
            case "twice":
                hindsight.runs_twice = True
            case _:
                self.fix_hindsight()

    def fix_hindsight(self):
        self.h.wire.down = self.h.hindsight.runs_twice = False
        self.h.hindsight.fail_on, self.h.hindsight.fail_status = "POISON", 400

    def upset_machine(self):
        match self.random.choice(["full", "fix", "forward", "back"]):
            case "full":
                self.h.disk.fill()
            case "fix":
                self.h.disk.fix()
            case "forward":
                self.h.skew += self.random.uniform(60, 3 * HOUR)
            case "back" if not self.rotates:  # A retry compares the gate's clock with Hindsight's.
                self.h.skew -= self.random.uniform(60, HOUR)
        self.calmly(lambda: self.h.run(8))  # A step is taken for time that passed if the gate dies before it notices.

    # Clients and the operator.

    def key(self, bank):
        """Two keys of one tenant share the second bank."""
        return self.keys[self.random.choice(["first", "second"]) if bank == "c" else "first"]

    def rotate(self):
        client = self.random.choice(["first", "first", "second"])
        self.keys[client] = f"{client} {next(self.numbers)}"
        self.h.hindsight.keys = set(self.keys.values())
        self.faults += 1

    def successor_of(self, key):
        return self.keys[key.removeprefix("Bearer ").split()[0]]

    def give_new_keys(self):
        for seq, headers in self.h.disk.db.execute(f"SELECT seq, headers FROM writes WHERE {AWAITING_KEY}").fetchall():
            retry = {"write": seq, "key": self.successor_of(json.loads(headers)[0][1])}
            self.h.ask("POST", "/admin/retry", retry, {"Authorization": TOKEN})
            self.revive()

    def change_settings(self):
        """Secrets are sent only while the bank redacts them, so none may ever be seen."""
        redacts = self.random.random() < 0.6
        updates = {"memory_defense": defense("redact") if redacts else None}
        if self.insist("PATCH", "/config", {"updates": updates}, bank="c", key=self.key("c")).status == 200:
            self.redacts = redacts

    def upload(self):
        """With no id of its own to replay under, a client that got no answer cannot know, so the queue is asked."""
        (bank, document), db = self.random.choice(DOCUMENTS), self.h.disk.db
        item, newest = self.item(document, "replace"), "SELECT coalesce(max(seq), 0) FROM receipts"
        self.uploaded.update(WORD.findall(item["content"]))
        before = db.execute(newest).fetchone()[0]
        self.h.skew += 0.001  # The gate knows an upload by its time of arrival, and a real clock moves.
        answer = self.h.upload(document, item["content"], bank, self.key(bank), tags=item["tags"])
        if (seq := db.execute(newest).fetchone()[0]) > before:
            self.uploads[seq] = item["content"]
            self.history[bank, document].append(Step("replace", [item["content"]], item["tags"], seq))
        assert seq > before or not answer or answer.status in (404, 503), answer

    def retain_over_mcp(self):
        """As for an upload, a client that got no answer cannot know."""
        (bank, document), db = self.random.choice(DOCUMENTS), self.h.disk.db
        item = self.item(document, self.random.choice(["append", "append", "replace"]), may_be_long=True)
        newest = "SELECT coalesce(max(seq), 0) FROM receipts"
        before, faults, was_upset = db.execute(newest).fetchone()[0], self.faults, self.is_upset()
        self.h.skew += 0.001
        answer = self.h.tool("retain", item, bank, self.key(bank))
        if (seq := db.execute(newest).fetchone()[0]) > before:
            self.history[bank, document].append(Step(item["update_mode"], [item["content"]], item["tags"], seq))
        elif answer and answer.status == 200:
            assert answer.json().get("status") == "error", f"a retain over MCP was not queued: {answer}"
            is_guarded = b"Read it again" in answer.body and self.h.now <= self.read_failed_at + 15
            assert is_guarded or was_upset or self.is_upset() or faults != self.faults, f"with no fault, {answer}"

    def item(self, document, mode, may_be_long=False):
        """A sliced text that fails is stored all the same, so where there are slices, no text is bad."""
        is_bad = self.random.random() < 0.06 and not self.has_slices
        word = f"It is {'POISON' if is_bad else 'turn'}-{next(self.numbers)}."
        word += "x" * self.random.choice([0, 0, 0, 0, 60, 3000, *[9000] * 2 * (self.has_slices and may_be_long)])
        text = json.dumps([{"said": word}], separators=(",", ":")) if document == "json" else word
        return {"content": text, "document_id": document, "update_mode": mode, "tags": [self.random.choice("xyz")]}

    def save_a_session(self):
        for _ in range(self.random.randrange(2, 7)):
            self.write(("c", "notes"))

    def grow_a_note(self):
        """A short note is delivered, and then goes on at length."""
        place = self.random.choice(DOCUMENTS)
        self.send(place, "one", self.item(place[1], "replace"))
        self.calmly(self.flush)
        long = self.item(place[1], "append")
        self.send(place, "one", long | {"content": long["content"].replace(".", "." + "x" * 9000)})

    def write(self, place=None):
        bank, document = place or self.random.choice(DOCUMENTS)
        mode = "append" if self.random.random() < 0.7 else "replace"
        if place:  # A session that grows, and is saved whole.
            mode = "replace"
        shape = self.random.choices(["one", "several documents", "same id", "no id"], [12, 2, 1, 1])[0]
        first = self.item(document, mode, may_be_long=shape == "one")
        if place:
            first["content"] = self.session = self.session + first["content"]
        if bank == "c" and self.redacts:
            first["content"] += f" {SECRET}{' POISON' * (self.random.random() < 0.3 and not self.has_slices)}"
            self.h.skew += 0.001  # The gate knows a redacted write by its time of arrival.
        self.send((bank, document), shape, first)

    def send(self, place, shape, first):
        (bank, document), mode = place, first["update_mode"]
        writes = {
            "one": [[first]],
            "several documents": [[first], [self.item("other", "append")]] if bank == "b" else [[first]],
            "same id": [[first, self.item(document, mode) | {"tags": first["tags"]}]],
            "no id": [[self.item(None, None) | {"tags": []} for _ in range(2)]],
        }[shape]
        chosen = str(uuid.UUID(int=self.random.getrandbits(128)))
        body = {"items": sum(writes, []), "async": shape != "same id", "operation_id": chosen}  # noqa: RUF017
        answer, key = None, self.key(bank)
        while answer is None or self.random.random() < 0.1:  # A client replays until it is answered, and beyond.
            self.revive()
            answer = self.h.bank("POST", "/memories", body, bank, key)
            if answer and answer.status == 200 and (self.h.life, key) not in self.shown_settings:
                self.taken_blindly.update(NUMBERED_SECRET.findall(first["content"]))
            if answer and answer.status != 200:
                assert answer.status == 503, answer
                break
        seqs = [seq for (seq,) in self.h.disk.db.execute("SELECT seq FROM receipts WHERE id = ? ORDER BY 1", (chosen,))]
        assert seqs or answer.status != 200  # A refused replay does not take back its original.
        for items, seq in zip(writes, seqs, strict=False):
            texts = [item["content"].replace(SECRET, "[REDACTED:aws_access_key]") for item in items]
            step = Step(items[0]["update_mode"] or "replace", texts, items[0]["tags"], seq)
            self.history[bank, items[0]["document_id"] or seq].append(step)
        self.receipts.append((bank, chosen, key))

    def insist(self, *request, **options):
        """After a failure the client cannot know how far it got, so it tries again."""
        answer = self.h.bank(*request, **options)
        for _ in range(60):
            if answer and answer.status < 500:
                return answer
            if answer and b"queued write" in answer.body:  # Another key's must go first.
                self.calmly(self.flush)
            answer = self.calmly(lambda: self.h.bank(*request, **options))
        raise AssertionError(f"{request[:2]} was refused for ever: {answer}")

    def delete(self):
        bank, document = self.random.choice(DOCUMENTS)
        path = self.random.choice([f"/documents/{quote(document)}"] * 4 + ["/memories", ""])
        self.insist("DELETE", path, bank=bank, key=self.key(bank))
        self.redacts &= (bank, path) != ("c", "")
        for key in [key for key in self.history if key == (bank, document) or (key[0] == bank and "doc" not in path)]:
            del self.history[key]

    def patch(self):
        (bank, document), tags = self.random.choice(DOCUMENTS), [self.random.choice("pq")]
        path, key = f"/documents/{quote(document)}", self.key(bank)
        answer = self.insist("PATCH", path, {"tags": tags}, bank=bank, key=key)
        assert answer.status == (404 if self.expected(bank, document)[0] is None else 200), (
            "a patch found the wrong thing"
        )
        self.history[bank, document].append(Step("patch", tags=tags))

    def cancel(self):
        if self.receipts:
            bank, chosen, key = self.random.choice(self.receipts[-3:])
            self.insist("DELETE", f"/operations/{chosen}", bank=bank, key=self.successor_of(key))

    def flush(self):
        self.flushed = True
        self.fix_hindsight()
        self.give_new_keys()
        self.release()
        self.h.flush()
        self.h.run(100)

    def release(self):
        """As status advises. Workers are left alone while they have something to do that may yet end."""
        restarts = not self.h.hindsight.is_at_work() or self.random.random() < 0.3
        if restarts:
            self.h.hindsight.restart_as_another_worker()
        self.h.admin("release", workers_restarted=restarts or self.gate_sees_restarts)  # That may be wrong.

    def calmly(self, act):
        was = self.faulty, self.crash_in, self.h.wire.down, self.h.disk.full
        self.faulty, self.crash_in, self.h.wire.down = False, None, False
        self.h.disk.fix()
        self.revive()
        result = act()
        self.faulty, self.crash_in, self.h.wire.down, full = was
        if self.h.wire.down:
            self.port_closed_at = self.h.now
        if full:
            self.h.disk.fill()
        return result

    def oldest_write(self):
        return self.h.disk.db.execute("SELECT min(seq) FROM writes WHERE state != 'set_aside'").fetchone()[0] or inf

    def ask_for(self, route, bank, document, key, over_mcp):
        tool, method, path, arguments = {
            "document": ("get_document", "GET", f"/documents/{quote(document)}", {"document_id": document}),
            "listing": ("list_documents", "GET", "/documents", {}),
            "recall": ("recall", "POST", "/memories/recall", {"query": "turn", "max_tokens": 100_000}),
        }[route]
        if over_mcp:
            return self.h.tool(tool, arguments, bank, key)
        return self.h.bank(method, path, arguments if method == "POST" else None, bank, key)

    def check_refusal(self, route, answer, oldest_write):
        """With no fault meanwhile, a read fails only if it needs queued writes first, which something holds."""
        assert route == "document" and b"queued write" in answer.body, f"with no fault, a read got {answer}"
        has_bad_text = "POISON" in str([*self.history.values()])
        is_explained = (
            self.may_be_paused if b"paused" in answer.body else has_bad_text or oldest_write <= self.upset_up_to
        )
        assert is_explained, f"with no fault, a read got {answer}"

    def read(self):
        bank, document = self.random.choice(DOCUMENTS)
        route, key = self.random.choice(["document", "document", "listing", "recall"]), self.key(bank)
        before, faults, was_upset = self.expected(bank, document)[0], self.faults, self.is_upset()
        oldest, life, began = self.oldest_write(), self.h.life, self.h.now
        answer = self.ask_for(route, bank, document, key, over_mcp=self.uses_mcp and self.random.random() < 0.5)
        if route == "recall" and answer:
            self.people.append((life, "recall", began, self.h.now))
        if not answer or answer.status not in (200, 404):
            self.read_failed_at = self.h.now
            if not (was_upset or self.is_upset() or faults != self.faults or began < self.late_until):
                self.check_refusal(route, answer, oldest)
            return
        assert SECRET.encode() not in answer.body, "a secret was shown"
        texts = {before, self.expected(bank, document)[0]}  # A write may be set aside during the read.
        if route == "document":
            shown = answer.json().get("original_text")
            assert shown in texts, f"{bank}/{document} was shown as {shown!r}, not as one of {texts}"
        elif route == "listing":
            listed = [row["id"] for row in answer.json().get("items", ())].count(document)
            allowed = {text is not None for text in texts}
            if "other-key" in answer.headers.get("x-hindsight-gate-omitted", ""):
                allowed = {0, 1}
            assert listed in allowed, f"{bank}/{document} was listed {listed} times"
        else:
            steps = [step for (its, _), steps in self.history.items() if its == bank for step in steps]
            deleted = set(WORD.findall(answer.body.decode())) - set(WORD.findall(f"{steps}{self.undeletable(bank)}"))
            assert not deleted, f"{deleted} were recalled after their deletion"
            kept = set.intersection(*(set(WORD.findall(text or "")) for text in texts)) - self.uploaded
            is_all_its_own = bank == "b" and key == "first"
            missed = kept - set(WORD.findall(answer.body.decode())) if is_all_its_own and faults == self.faults else ()
            assert not missed or answer.status == 404, f"{missed} were in neither the queue nor Hindsight"

    def undeletable(self, bank):
        """The texts that have landed after their deletion, where the key that could delete them again is refused."""
        writes = self.h.disk.db.execute("SELECT document, state, headers FROM writes WHERE bank = ?", (bank,))
        return [
            self.h.text(document, bank)
            for document, state, headers in writes
            if state in DELETED and json.loads(headers)[0][1].removeprefix("Bearer ") not in self.h.hindsight.keys
        ]

    def interrupt_work(self):
        """Another client retains around the gate, just before a chat and a reflect."""
        body = {"items": [{"content": f"Note {next(self.numbers)}.", "document_id": "note"}], "async": True}
        key = {"authorization": self.key("b")}
        self.h.hindsight.handle("POST", "/v1/default/banks/around/memories", key, json.dumps(body))
        self.chat(self.random.choice([20, 150]))
        self.reflect()

    def chat(self, seconds=None):
        h = self.h
        h.run(self.random.uniform(0, 20), until=lambda: h.life.dead or set(self.model.running()) - {"person"})
        if h.gate.running and not h.life.dead:
            self.model.chat(seconds := seconds or self.random.choice([5, 5, 30, 300, 1000]))
            self.people.append((h.life, "chat", h.now, h.now + seconds))
            met = [name for name in self.model.running() if name != "person"]
            excuses = [at for at in self.let_through_at if h.now <= at + 2 * self.calls.longest_call]
            hindsight_is_stopping = h.now <= self.port_closed_at + STOP_SECONDS  # Its calls then have priority.
            assert hindsight_is_stopping or len(met) <= len(excuses), "a person met a background call"
            h.run(self.random.choice([0, 10, 150]), until=lambda: h.life.dead)

    def reflect(self):
        def timed():
            began = max(self.h.now, self.late_until)  # After a start, it may need a reply about a bank that is late.
            answer = self.h.bank("POST", "/reflect", {"query": "Who?"}, key=self.key("b"))
            assert answer.status == 200, f"with no fault, a reflect got {answer}"
            return self.h.now - began

        # Its two calls take a second each. As with no gate, each waits for the calls that asked for a permit before it.
        before, seconds = self.calls.ahead_of_reflects, self.calmly(timed)
        calls_before_it = 2 + self.calls.ahead_of_reflects - before
        assert seconds <= 2 * (1 + 6) + calls_before_it * self.calls.longest_call, f"a reflect took {seconds:.0f} s"

    def operate(self):
        verb = self.random.choice(["flush", "flush", "release", "pause", "resume", "resume"])
        if verb != "pause":  # Permissions count from the asking, and a pause from its answer.
            self.flushed |= verb == "flush"
            self.paused &= verb != "resume"
        answer = self.h.ask("POST", f"/admin/{verb}", headers={"Authorization": TOKEN})
        is_done = answer and answer.status == 200
        self.may_be_paused = verb == "pause" or (self.may_be_paused and not (verb == "resume" and is_done))
        if verb == "pause" and is_done:
            self.paused, self.flushed = True, False

    def wait(self):
        self.h.run(self.random.choice([1, 25, 25, 90, 400]), until=lambda: self.h.life.dead)

    # Checks.

    def check_allowed(self):
        h, job = self.h, self.h.gate.drain.job
        flushing = self.flushed and h.gate.scheduler.controls.flushes
        chosen_at = h.now - (h.gate.drain.clock.seconds() - job.started)
        drain, in_window = h.settings.drain, h.settings.windows and h.life.wall() % HOUR < HOUR / 2
        # Where an abort is cheap, the quiet time is brief. Constant recalls hold the drain only every other period.
        quiet = min(drain.quiet_seconds, BRIEF_QUIET_SECONDS if isinstance(self.model, FakeLlamaCpp) else inf)
        has_waited_long = h.gate.drain.clock.seconds() - job.work.first_at >= OVERDUE_SECONDS
        is_overdue = has_waited_long and self.has_chatted_for_long()
        in_window = in_window and (is_overdue or not self.saw_somebody(chosen_at, quiet, "chat"))
        in_window = in_window and not (self.saw_somebody(chosen_at, quiet, "recall") and self.has_few_recalls())
        kinds = ["chat"] * (not is_overdue) + ["recall"] * self.has_few_recalls()
        in_lull = drain.idle_seconds and not self.saw_somebody(chosen_at, drain.idle_seconds, *kinds)
        if not (flushing or ((in_window or in_lull or job.work.urgent) and not self.paused)):
            self.violations.append(
                "a submit went out when the policy forbade it"
            )  # If raised, it would pass for a fault.

    def saw_somebody(self, moment, within, *kinds):
        seen = [(start, end) for life, kind, start, end in self.people if life is self.h.life and kind in kinds]
        return any(start < moment - 0.01 < end + within - 0.02 for start, end in seen)

    def has_few_recalls(self):
        recalls = [end - start + IDLE_SECONDS for _, kind, start, end in self.people if kind == "recall"]
        return sum(recalls) < 10 * self.h.settings.drain.quiet_seconds and not self.calls

    def has_chatted_for_long(self):
        chats = [(start, min(end, self.h.now)) for _, kind, start, end in self.people if kind == "chat"]
        return bool(chats) and max(end for _, end in chats) - chats[0][0] >= OVERDUE_SECONDS - 60

    def expected(self, bank, document):
        """Its text and tags, had Hindsight been sent directly all but the writes that were cancelled or failed."""
        left_out = dict(self.h.disk.db.execute(LEFT_OUT))
        text = tags = None
        for step in self.history[bank, document]:
            if step.kind == "patch":
                tags = step.tags
            elif step.seq not in left_out:
                parts = [text, *step.texts] if text and step.kind == "append" else step.texts
                text, tags = join(parts) if step.kind == "append" else "\n".join(parts), step.tags
        return text, text and tags

    def end_faults(self):
        h = self.h
        self.faulty, self.crash_in, self.flushed = False, None, True
        self.fix_hindsight()
        h.disk.fix()
        self.revive()
        h.run(30)
        pass_time = h.run if self.calls else lambda seconds: h.skip_to(h.now + seconds)
        pass_time(600)
        for _ in range(60):
            self.give_new_keys()
            self.release()
            h.flush()
            if not h.disk.db.execute("SELECT 1 FROM writes WHERE state != 'set_aside'").fetchone():
                return
            pass_time(300)
        raise AssertionError("the queue never emptied")

    def check_model_calls(self):
        for bank, key in itertools.product("bc", self.keys.values()):
            self.h.bank("GET", "/config", bank=bank, key=key)  # After a restart, the gate needs to see a key accepted.
        self.h.run(40)
        self.h.flush()
        assert self.h.run(2 * HOUR, until=lambda: not self.calls.unfinished), "a model call never ended"
        for name, status, at in self.calls.failures:  # Only the gate's own stop may fail a call.
            assert any(abs(at - restart) < 130 for restart in self.restarts), f"a {name} call failed with {status}"
        for name, at in self.calls.held_past_their_timeout:
            is_excused = any(abs(at - restart) < self.calls.timeout + 10 for restart in self.restarts)
            assert is_excused, f"a {name} call was held past its timeout"
        failed = set(+self.h.hindsight.failed_consolidation) - {"around"}  # The gate never hears of that bank.
        assert not failed, f"facts are marked as failed in {failed}"

    def check_facts(self, set_aside_too=False):
        """A document of which the gate holds no write has each of its facts once."""
        query = "SELECT bank, document FROM writes WHERE NOT (? AND state = 'set_aside')"
        held = set(map(tuple, self.h.disk.db.execute(query, (set_aside_too,))))
        for bank, documents in self.h.hindsight.banks.items():
            for name, each in documents.items():
                chunks = chunks_of(each["original_text"])
                is_whole = (self.h.hindsight.chunks(bank, name), each["memory_unit_count"]) == (chunks, len(chunks))
                assert is_whole or (bank, name) in held, f"{bank}/{name} lacks a fact, or has one twice"

    def check_ledger(self):
        lines = [dict(re.findall(r"(\w+)=(\w+)", line)) for line in self.logged.values()]
        delivered = sum(int(line.get("writes", 0)) for line in lines if line["event"] == "operation")
        set_aside = sum(int(line.get("set_aside" if line["event"] == "operation" else "writes", 0)) for line in lines)
        periods = self.h.admin("history")["periods"]
        in_history = [sum(period[key] for period in periods) for key in ("delivered", "set_aside")]
        assert in_history == [delivered, set_aside], f"the history has {in_history}, the log {[delivered, set_aside]}"
        assert self.h.admin("status")["savings"]["writes"] == delivered, "the totals differ from the log"

    def check(self):
        self.check_ledger()
        self.check_facts(set_aside_too=True)
        if self.calls:
            self.check_model_calls()
        for bank in ("b", "c"):
            stored = self.h.hindsight.banks.get(bank, {})
            unnamed = [(each["original_text"], []) for name, each in stored.items() if len(name) == 36]
            for name in {name for its, name in self.history if its == bank} | {n for n in stored if len(n) != 36}:
                expected = self.expected(bank, name)
                if isinstance(name, int) and expected in unnamed:
                    unnamed.remove(expected)
                    continue
                found = (stored[name]["original_text"], stored[name]["tags"]) if name in stored else (None, None)
                assert found == expected, f"{bank}/{name} holds {found}, not {expected}"
            assert not unnamed, f"{bank} also holds {unnamed}"
        for write in self.h.set_aside():
            is_bad = "POISON" in str([write["content"], self.uploads.get(write["write"])])
            # If a fault hides a change of settings from the gate, a write keeps the last protections that it saw.
            assert is_bad or (write["weaker_protections"] and self.may_redact), f"set aside: {write}"
        for table in ("documents", "banks", "operations WHERE state != 'ended'", "runs"):
            assert not self.h.disk.db.execute(f"SELECT 1 FROM {table}").fetchone(), f"rows are left in {table}"
        pending = self.h.disk.db.execute("SELECT count(*) FROM receipts WHERE status = 'pending'").fetchone()[0]
        assert pending == 0, "a receipt is pending for ever"

    def check_restore_and_retry(self, backup):
        h, self.logged, self.paused = self.h, None, False
        h.hindsight.configs.pop("c", None)  # Its protections go, around the gate.
        h.hindsight.fail_on = None
        h.admin("retry")
        h.flush()
        h.restore(backup)
        h.admin("resume")
        self.end_faults()
        for bank, documents in h.hindsight.banks.items():
            steps = [steps for (its, _), steps in self.history.items() if its == bank]
            deleted = set(WORD.findall(str(documents))) - set(WORD.findall(str(steps)))
            assert not deleted, f"{deleted} came back with a restore"
        stored = str(h.hindsight.banks)
        excused = [each for each in NUMBERED_SECRET.findall(stored) if each in self.taken_blindly]
        assert stored.count(SECRET) == len(excused), "a secret was stored"


def simulate(seed):
    errors = []

    def observe(event):
        if (entry := re.search(r" entry=(\d+)$", event.get("line", ""))) and simulation.logged is not None:
            assert simulation.logged.setdefault(entry[1], event["line"]) == event["line"]
        if "event=model_call_let_through" in event.get("line", ""):
            simulation.let_through_at.append(simulation.h.now)
        if event["log_level"] >= LogLevel.error and "queue_error" not in event.get("line", ""):
            errors.append(event.get("line") or event)

    gc.collect()  # An earlier gate's coroutines may log errors as they are collected.
    simulation = Simulation(seed)
    globalLogPublisher.addObserver(observe)
    try:
        simulation.run()
        assert not errors, errors
        assert not simulation.violations, simulation.violations
    except AssertionError as error:
        raise AssertionError(f"seed {seed}: {error}") from error
    finally:
        globalLogPublisher.removeObserver(observe)


def failure_of(seed):
    try:
        simulate(seed)
        Truthfulness(seed).run()
    except Exception as error:
        return f"seed {seed}: {error!r}"[:700]
    return None


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    failures = 0
    gc.freeze()  # Full collections would otherwise go through all that has been imported.
    with multiprocessing.Pool() as pool:
        for failure in filter(None, pool.imap_unordered(failure_of, range(first, first + count), 10)):
            failures += 1
            print(failure, flush=True)
    print(f"{count - failures} passed, {failures} failed")
    sys.exit(bool(failures))
