"""A seeded day of writes and faults, in which status is compared with what the fakes have logged.

Each sentence that states a cause or a number must agree with this file's own record. And status must not be healthy
while a fault is in force and has been felt.
"""

import random
import re
from itertools import count

from twisted.internet.defer import Deferred

from tests.support.fake_model import MODEL, FakeModel
from tests.support.harness import HOUR, NOON, Harness
from tests.support.model_calls import ModelCalls

WINDOWS = [{"start": f"{hour}:10", "end": f"{hour}:25"} for hour in range(24)]
BUSY = {"url": "http://gpu/metrics", "metric": "load"}
FAULTS = ["nothing", "busy", "chat", "down", "hung", "model fails", "model off", "off", "asleep", "paused"]
NOTICED_WITHIN = 100
"""The gate looks at Hindsight every 30 s, and waits for its answer for a while."""
BACK_WITHIN = 11
"""The gate tries the model server every 2 s, and the answer to a call takes 8 s."""


class Truthfulness:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), count()
        self.fault = FAULTS[seed % len(FAULTS)]
        self.in_lulls = seed // len(FAULTS) % 2 == 1
        has_proxy = self.fault in ("chat", "model off") or (self.fault != "model fails" and self.random.random() < 0.3)
        drain = {"batch_seconds": 0, "op_poll_interval_seconds": 5, "idle_seconds": 60 if self.in_lulls else None}
        self.h = h = Harness(
            seed=seed,
            windows=[] if self.in_lulls else WINDOWS,
            busy=[BUSY] if self.fault == "busy" or self.random.random() < 0.2 else [],
            drain=drain | {"settle_seconds": 0},
            model=MODEL if has_proxy else None,
        )
        h.wire.pages[BUSY["url"]], h.hindsight.delay = "load 0", 10
        h.restart()
        self.model = FakeModel(h)
        self.calls = ModelCalls(self.model, 8, timeout=1800) if has_proxy else None
        self.accepted = {}
        """When each document's one write was acknowledged."""
        self.began = self.ended = None
        """When the fault did."""

    def run(self):
        h = self.h
        h.skip_to(NOON + 480)
        self.pass_time(self.random.choice([20, 200]))
        self.began, end_fault = h.now, self.inject()
        self.pass_time(self.random.choice([300, 1100]))
        end_fault()
        self.ended = h.now
        self.pass_time(200)
        h.run(NOON + HOUR + 590 - h.now, until=lambda: not (h.gate.drain.job or (self.calls and self.calls.unfinished)))
        h.skip_to(NOON + HOUR + 590)
        self.pass_time(900, writes=False)
        assert not self.queued(), "the queue never emptied"
        assert not (problems := h.admin("status")["problems"]), f"all is well, and status says {problems}"
        self.check_the_record()

    def pass_time(self, seconds, *, writes=True):
        until = self.h.now + seconds
        while self.h.now < until:
            if writes and not self.h.life.dead and self.random.random() < 0.4:
                name = f"note {next(self.numbers)}"
                if self.h.replace(name, "text").status == 200:
                    self.accepted[name] = self.h.now
            self.h.run(self.random.uniform(1, 60))
            if not self.h.life.dead:
                self.check()

    def inject(self):
        """Returns the function that ends the fault."""
        h = self.h

        def set_for_now(thing, **values):
            before = {name: getattr(thing, name) for name in values}
            vars(thing).update(values)
            return lambda: vars(thing).update(before)

        match self.fault:
            case "busy":
                return set_for_now(h.wire, pages=h.wire.pages | {BUSY["url"]: "load 7"})
            case "chat":
                self.model.chat(290)
            case "down":
                return set_for_now(h.wire, down=True)
            case "hung":
                return set_for_now(h.wire, meddle=lambda _, target, __: None if "/v1/chat" in target else Deferred())
            case "model fails":
                return set_for_now(h.hindsight, fail_on=" ", fail_status=503)
            case "model off":
                return set_for_now(self.model, state="off")
            case "off":
                h.life.dead = True
                return h.restart
            case "asleep":
                h.sleep_until(h.now + 200)
            case "paused":
                h.admin("pause")
                return lambda: h.admin("resume")
        return lambda: None

    def stored(self):
        return set(self.h.hindsight.banks.get("b", ()))

    def queued(self):
        return {name for (name,) in self.h.disk.db.execute("SELECT document FROM writes")}

    def in_force(self, *faults, grace=0):
        has_begun = self.fault in faults and self.began is not None
        return has_begun and (self.ended is None or self.h.now < self.ended + grace)

    def has_been_felt(self):
        h, now = self.h, self.h.now
        if self.in_force("down", "hung"):
            return now > self.began + NOTICED_WITHIN
        if self.in_force("model fails"):
            failed = [op.failed_at for op in h.hindsight.ops.values() if op.failed_at and op.failed_at > self.began]
            return any(now > at + 10 for at in failed)
        if self.in_force("model off"):
            return bool(self.model.refused)
        return self.in_force("paused") and bool(self.accepted.keys() - self.stored())

    def check(self):
        status, h = self.h.admin("status"), self.h
        is_chatting, unstored = "person" in self.model.running(), self.accepted.keys() - self.stored()
        said = " ".join([status["explanation"], *(each["text"] for each in (*status["problems"], *status["lines"]))])
        advice = " ".join(each["advice"] for each in status["problems"])
        hindsight_fails = self.in_force("down", "hung", grace=NOTICED_WITHIN)
        causes = {
            r"Hindsight (does not answer|is down)": hindsight_fails,
            "Hindsight failed": self.in_force("down", "hung", grace=2 * HOUR),
            "Hindsight's model failed": self.in_force("model fails", "model off", grace=2 * HOUR),
            "model server(, which)? is down": self.in_force("model off", grace=BACK_WITHIN),
            "Someone is using the model": is_chatting,
            "load is 7, so the GPU is busy": self.in_force("busy", grace=2 * HOUR),
            "is paused": self.in_force("paused"),
            "[Ww]indow": not self.in_lulls,
            "[Nn]o window is open": not 600 <= h.now % HOUR < 1500,
            "Nothing is waiting": not unstored,
            "Writes have waited|own code|stuck|set aside|refused": False,
            "will not finish in": 60 * (len(unstored) + 1) > min((1500 - h.now) % HOUR, 900),
        }
        for pattern, is_true in causes.items():
            assert is_true or not re.search(pattern, said), f"with {self.fault}, status says: {said}"
        assert status["problems"] or not self.has_been_felt(), f"with {self.fault}, status is healthy: {said}"
        assert not status["problems"] or self.in_force(*FAULTS[3:7], "off", "paused", grace=2 * HOUR), said
        assert "`hsgate resume`" not in advice or self.in_force("paused"), advice
        if self.has_been_felt():
            assert not status["done_at"], f"with {self.fault}, status promises an end: {said}"
        if is_chatting and unstored and (self.in_lulls or status["in_window"]) and not status["running"]:
            assert (status["state"], status["next_at"]) == ("giving_way", None), f"in a chat, status says: {said}"
        self.check_numbers(said, unstored)

    def check_numbers(self, said, unstored):
        """The gate learns of a delivery at its next poll, so one write may be stored and still counted as waiting."""
        found = re.search(r"(\d+) writes? to (\d+) documents? (?:is|are) waiting", said)
        waiting = int(found[1]) if found else 0
        assert 0 <= waiting - len(unstored) <= 1, f"{len(unstored)} are not stored, and status says: {said}"
        found = re.search(r"(\d+) writes? ha(?:s|ve) been delivered", said)
        assert (int(found[1]) if found else 0) == len(self.accepted) - waiting, said

    def check_the_record(self):
        h = self.h
        history = h.admin("history")
        assert sum(period["delivered"] for period in history["periods"]) == len(self.accepted) == len(self.stored())
        for period in history["periods"]:
            assert not period["last_error"] or self.fault in FAULTS[3:8], f"with {self.fault}: {period['text']}"
        for write in h.admin("writes?ended=true&limit=1000")["items"]:
            assert write["fate"].endswith(("gave 1 fact.", "then had 1 fact.")), write["fate"]
            assert 0 <= self.accepted[write["document"]] - write["accepted_at"] <= 3, write["text"]
        if self.calls and self.fault not in ("off", "asleep", "hung"):  # Those lose or blur some seconds.
            for point in history["chart"]["points"]:
                for key, is_a_person in (("people_seconds", True), ("memory_seconds", False)):
                    logged = self.seconds_logged(point["at"], point["at"] + 300, is_a_person)
                    assert abs(point[key] - logged) < 0.1, f"the model has logged {logged} {key}, and not {point}"

    def seconds_logged(self, start, end, is_a_person):
        own = (each for each in self.model.streams if (each.name == "person") == is_a_person)
        seconds = 0
        for stream in sorted(own, key=lambda each: each.began):
            seconds += max(min(stream.ended, end) - max(stream.began, start), 0)
            start = max(start, stream.ended)
        return seconds
