"""Seeded windows with one cause of delay or none, to check that status tells the truth.

Whenever a write has outlived a window, the verdict is not healthy, and names the cause that was injected. With none, it
is always healthy.
"""

import random
from itertools import count

from twisted.internet.defer import Deferred

from tests.support.fake_model import MODEL, FakeModel
from tests.support.harness import HOUR, NOON, Harness, answer_with
from tests.support.model_calls import ModelCalls

WINDOW = 300
WINDOWS = [{"start": f"{hour}:10", "end": f"{hour}:15"} for hour in (12, 13, 14)]
BUSY = {"url": "http://gpu/metrics", "metric": "load"}
HINDSIGHT_FAILS = "Hindsight was failing"
CAUSES = {
    "nothing": None,
    "busy": "a busy signal showed the GPU in use",
    "chat": "people were using the model",
    "down": HINDSIGHT_FAILS,
    "hung": HINDSIGHT_FAILS,
    "retry_after": HINDSIGHT_FAILS,
    "model_fails": "the model was failing",
    "off": "the gate was stopped or the machine was asleep",
    "asleep": "the gate was stopped or the machine was asleep",
    "paused": "the drain was paused",
    "backlog": "there was more work than time",
}


class Nights:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), count()
        self.cause = list(CAUSES)[seed % len(CAUSES)]
        has_proxy = self.cause == "chat" or (self.cause != "model_fails" and self.random.random() < 0.3)
        busy = [BUSY] if self.cause == "busy" or self.random.random() < 0.2 else []
        drain = {"batch_seconds": 0, "op_poll_interval_seconds": 5}
        self.h = h = Harness(seed=seed, windows=WINDOWS, busy=busy, drain=drain, model=MODEL if has_proxy else None)
        h.wire.pages[BUSY["url"]], h.hindsight.delay = "load 0", 10
        h.restart()
        self.model = FakeModel(h)
        if has_proxy:
            ModelCalls(self.model, 2)

    def run(self):
        h = self.h
        for opening in (NOON + 600 + hour * HOUR for hour in range(self.random.randrange(1, 3))):
            h.skip_to(opening - 120)
            for _ in range(40 if self.cause == "backlog" else self.random.randrange(1, 4)):
                h.replace(f"note {next(self.numbers)}", "text")
            h.run(110)
            end_fault = self.inject(opening)
            h.run(max(opening + WINDOW + self.random.choice([1, 40]) - h.now, 0))
            end_fault()
            h.run(70)
            self.check()
            if self.random.random() < 0.5:
                h.restart()
                h.run(5)
                self.check()
        for _ in range(3):
            h.flush()
            h.run(120)
        self.check()
        assert not self.oldest(), "the queue never emptied"

    def inject(self, opening):
        """Returns the function that ends the fault."""
        h, hindsight = self.h, self.h.hindsight

        def set_for_now(thing, **values):
            before = {name: getattr(thing, name) for name in values}
            vars(thing).update(values)
            return lambda: vars(thing).update(before)

        match self.cause:
            case "busy":
                return set_for_now(h.wire, pages=h.wire.pages | {BUSY["url"]: "load 1"})
            case "chat":
                self.model.chat(WINDOW + 20)
            case "down":
                return set_for_now(h.wire, down=True)
            case "hung":
                return set_for_now(h.wire, meddle=lambda *_: Deferred())
            case "retry_after":
                h.on_next("POST", "/memories", answer_with(503, {"detail": "busy"}, {"retry-after": ["900"]}))
            case "model_fails":
                return set_for_now(hindsight, fail_on=" ", fail_status=503)
            case "off":
                h.run(self.random.choice([0, 15]))
                h.life.dead = True
                return h.restart
            case "asleep":
                h.sleep_until(opening + WINDOW + 60)
            case "paused":
                h.admin("pause", seconds=WINDOW + 20)
        return lambda: None

    def oldest(self):
        return self.h.disk.db.execute("SELECT min(accepted_at) FROM writes").fetchone()[0]

    def check(self):
        status = self.h.admin("status")
        if self.oldest() is None:
            late = [each for each in status["problems"] if each["code"] != "unconsolidated" or self.cause == "nothing"]
            assert not late, f"with {self.cause} and an empty queue, status says {late}"
            return
        assert self.cause != "nothing", "a write was left for no reason"
        said = [each["text"] for each in status["problems"] if each["text"].startswith("Writes have waited")]
        assert said and CAUSES[self.cause] in said[0], f"with {self.cause}, status says {status['problems']}"
        window = next(each for each in self.h.admin("history")["periods"] if each["kind"] == "window")
        assert window["failed"] and CAUSES[self.cause] in window["text"], f"with {self.cause}, {window['text']}"
        lengths = [window["until"] - window["started_at"], sum(window["time"].values())]
        assert all(abs(length - WINDOW) < 0.01 for length in lengths), f"the window's times add up to {lengths}"
