"""A seeded day of clients and faults against the real gate.

    python -m tests.support.simulation FIRST_SEED COUNT

The faults are then healed, and the promise is checked: every document holds what its acknowledged
writes add up to, less those that the operator can see set aside.
"""

import itertools
import json
import random
import re
import sys
import uuid
from collections import defaultdict
from dataclasses import dataclass

from twisted.internet.defer import Deferred, fail, succeed
from twisted.internet.error import ConnectionLost
from twisted.internet.task import deferLater
from twisted.logger import LogLevel, globalLogPublisher

from tests.support.fake_hindsight import join
from tests.support.harness import HOUR, Harness, Response

DOCUMENTS = [("b", "chat"), ("b", "Vault/My note.md"), ("b", "json"), ("c", "chat")]
WINDOWS = [{"start": f"{hour}:00", "end": f"{hour}:30"} for hour in range(24)]
WORD = re.compile(r"turn-\d+")
DRAIN = {
    "op_deadline_seconds": 200,
    "op_poll_interval_seconds": 20,
    "poll_interval_seconds": 120,
    "retry_backoff_seconds": 30,
    "max_attempts": 3,
    "max_append_tokens": 12,
    "quiet_seconds": 0,
}


@dataclass
class Step:
    kind: str
    text: str = ""


class Simulation:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.h = h = Harness(seed=seed, windows=WINDOWS, drain=DRAIN | {"consolidate": seed % 3 == 0})
        self.history = defaultdict(list)
        self.numbers = itertools.count()
        self.faulty = True
        self.crash_in = None
        self.paused = False
        self.flushed = False
        self.violations = []
        h.wire.meddle = self.meddle
        h.disk.before = h.disk.after = self.maybe_crash
        h.hindsight.fail_on = "POISON"
        h.hindsight.consolidation_delay = 10

    def run(self):
        actions = {
            self.write: 14,
            self.wait: 10,
            self.read: 3,
            self.delete: 1,
            self.operate: 3,
            self.plan_crash: 4,
            self.upset_hindsight: 4,
            self.upset_machine: 1,
        }
        for action in self.random.choices(list(actions), list(actions.values()), k=36):
            action()
            self.revive()
        self.heal()
        self.check()

    # Faults.

    def maybe_crash(self):
        if self.crash_in is not None:
            self.crash_in -= 1
            if self.crash_in < 0:
                self.h.life.dead, self.crash_in = True, None

    def plan_crash(self):
        self.crash_in = self.random.randrange(40)

    def revive(self):
        while self.h.life.dead:
            self.h.restart()

    def meddle(self, method, target, deliver):
        h = self.h
        submit = method == "POST" and target.endswith("/memories")
        if submit:
            self.check_allowed()
            h.hindsight.delay = self.random.choice([0, 0, 15, 15, 50, 500]) if self.faulty else 0
        self.maybe_crash()
        if not self.faulty or self.random.random() > (0.35 if submit else 0.05):
            return None
        fault = self.random.choice(["lost request", "lost reply", "late reply", "late request", "503", "bad gateway"])
        if fault == "503":
            return succeed(Response(503, {"detail": "busy"}, {"retry-after": ["7"]}))
        if fault == "late request" and submit:
            h.clock.callLater(self.random.uniform(1, 25), deliver)
            return Deferred()
        if fault.endswith("request"):
            return fail(ConnectionLost())
        response = deliver()
        if fault == "late reply":
            return deferLater(h.clock, self.random.choice([5, 45]), lambda: response)
        return succeed(Response(502, b"<html>")) if fault == "bad gateway" else fail(ConnectionLost())

    def upset_hindsight(self):
        h, hindsight = self.h, self.h.hindsight
        running = [op for op in hindsight.ops.values() if op.body and op.status == "pending"]
        ended = [op for op in hindsight.ops.values() if op.body and op.status != "pending"]
        match self.random.choice(["down", "model down", "cancel", "vanish", "twice", "fix", "fix"]):
            case "down":
                h.wire.down = True
            case "model down":
                hindsight.fail_on, hindsight.fail_status = " ", 503
            case "cancel" if running:
                running[-1].cancelled = True
            case "vanish" if ended:
                ended[-1].forgotten = True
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
            case "back":
                self.h.skew -= self.random.uniform(60, HOUR)

    # Clients and the operator.

    def write(self):
        bank, document = self.random.choice(DOCUMENTS)
        word = f"{'POISON' if self.random.random() < 0.06 else 'turn'}-{next(self.numbers)}."
        word += "x" * self.random.choice([0, 0, 0, 0, 60, 3000])
        text = json.dumps([{"said": word}], separators=(",", ":")) if document == "json" else word
        kind = "append" if self.random.random() < 0.8 else "replace"
        envelope = {"operation_id": str(uuid.UUID(int=self.random.getrandbits(128)))}
        answer = None
        while (
            answer is None or self.random.random() < 0.1
        ):  # A client replays until it is answered, and sometimes after.
            self.revive()
            answer = self.h.replace(document, text, bank, envelope=envelope, update_mode=kind)
            if answer and answer.status != 200:
                assert answer.status == 503, answer
                break
        stored = self.h.disk.db.execute("SELECT 1 FROM receipts WHERE id = ?", (envelope["operation_id"],)).fetchone()
        if answer.status == 200 or stored:  # A refused replay does not take back its original.
            self.history[bank, document].append(Step(kind, text))

    def delete(self):
        bank, document = self.random.choice(DOCUMENTS)
        answer = self.h.document("DELETE", document, bank=bank)
        if answer is None or answer.status >= 500:  # Half done, for all that the client knows, so it tries again.
            self.calmly(lambda: self.h.document("DELETE", document, bank=bank))
        self.history[bank, document].append(Step("delete"))

    def calmly(self, ask):
        was = self.faulty, self.crash_in, self.h.wire.down
        self.faulty, self.crash_in, self.h.wire.down = False, None, False
        self.revive()
        answer = ask()
        assert answer.status < 500, answer
        self.faulty, self.crash_in, self.h.wire.down = was

    def read(self):
        bank, document = self.random.choice(DOCUMENTS)
        answer = self.h.document("GET", document, bank=bank)
        if answer and answer.status in (200, 404) and not self.doubled:
            shown = answer.json().get("original_text")
            assert shown in self.possible_texts(bank, document), f"{bank}/{document} was shown as {shown!r}"

    def operate(self):
        verb = self.random.choice(["flush", "flush", "pause", "resume", "resume"])
        if verb != "pause":  # Permissions count from the asking, and a pause from its answer.
            self.flushed |= verb == "flush"
            self.paused &= verb != "resume"
        answer = self.h.ask("POST", f"/admin/{verb}")
        if verb == "pause" and answer and answer.status == 200:
            self.paused, self.flushed = True, False

    def wait(self):
        self.h.run(self.random.choice([1, 25, 25, 90, 400]), until=lambda: self.h.life.dead)

    # Checks.

    def check_allowed(self):
        flushing = self.flushed and self.h.gate.scheduler.controls.flushes
        in_window = self.h.life.seconds() % HOUR < HOUR / 2
        if not (flushing or (in_window and not self.paused)):  # Raised here, it would pass for a network fault.
            self.violations.append("a submit went out when the policy forbade it")

    @property
    def doubled(self):
        """Whether Hindsight has run an append twice, which shows until the gate has repaired it."""
        texts = (doc["original_text"] for bank in self.h.hindsight.banks.values() for doc in bank.values())
        return any(len(words := WORD.findall(text)) > len(set(words)) for text in texts)

    def possible_texts(self, bank, document):
        rows = self.h.disk.db.execute(
            "SELECT body FROM writes JOIN bodies USING (seq) WHERE state = 'set_aside' AND bank = ? AND document = ?",
            (bank, document),
        )
        set_aside = {json.loads(body)["items"][0]["content"] for (body,) in rows}
        steps = self.history[bank, document]
        # A replace that was set aside had already superseded whichever writes before it were still waiting.
        texts, before_each = {None}, [{None}]
        for step in steps:
            if step.text in set_aside:
                texts = set().union(*before_each) if step.kind == "replace" else texts
            elif step.kind == "append":
                texts = {join([text, step.text]) if text else step.text for text in texts}
            else:
                texts = {step.text or None}
                before_each = [] if step.kind == "delete" else before_each
            before_each.append(texts)
        return texts

    def heal(self):
        h = self.h
        self.faulty, self.crash_in, self.flushed = False, None, True
        self.fix_hindsight()
        h.disk.fix()
        self.revive()
        h.run(30)
        h.skip_to(h.now + 600)
        for _ in range(60):
            h.flush()
            if not h.disk.db.execute("SELECT 1 FROM writes WHERE state NOT LIKE '%set_aside'").fetchone():
                return
            h.skip_to(h.now + 300)
        raise AssertionError("the queue never emptied")

    def check(self):
        for bank, document in DOCUMENTS:
            text, possible = self.h.text(document, bank), self.possible_texts(bank, document)
            assert text in possible, f"{bank}/{document} holds {text!r}, not one of {possible}"
        for write in self.h.set_aside():
            assert "POISON" in write["content"]["items"][0]["content"], f"set aside for nothing: {write}"
        for table in ("documents", "banks", "operations", "runs"):
            assert not self.h.disk.db.execute(f"SELECT 1 FROM {table}").fetchone(), f"rows are left in {table}"
        pending = self.h.disk.db.execute("SELECT count(*) FROM receipts WHERE status = 'pending'").fetchone()[0]
        assert pending == 0, "a receipt is pending for ever"


def simulate(seed):
    errors = []

    def observe(event):
        if event["log_level"] >= LogLevel.error and "queue_error" not in event.get("line", ""):
            errors.append(event.get("line") or event)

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


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    failures = 0
    for seed in range(first, first + count):
        try:
            simulate(seed)
        except AssertionError as failure:
            failures += 1
            print(str(failure)[:600], flush=True)
    print(f"{count - failures} passed, {failures} failed")
    sys.exit(bool(failures))
