"""A working day with the settings for lulls: the real gate on a simulated clock, and then briefly on real Hindsight."""

import random
import time
from dataclasses import dataclass
from statistics import median

from bench.common import hsgate, percentile, scratch, table
from bench.day import sentence
from hsgate.config.settings import DrainSettings
from hsgate.times import epoch
from testkit.bank import Bank
from testkit.processes import client, free_port, wait_for
from testkit.rig import OWN_DEFAULTS, Rig
from tests.support.fake_hindsight import CHUNK_CHARS
from tests.support.fake_model import MODEL, FakeModel
from tests.support.harness import HOUR, NOON, Harness
from tests.support.model_calls import ModelCalls

DAY = 24 * HOUR
DAYS = 5
IDLE_SECONDS, SETTLE_SECONDS = 60, DrainSettings().settle_seconds
SECONDS_A_CALL, SECONDS_A_CHUNK = 2, 12
"""Of extraction. A consolidation takes half as long as the extraction before it."""


@dataclass(frozen=True)
class Turn:
    at: float
    document: str
    text: str
    calls: list
    """Seconds of each of the person's model calls. A coding agent makes several."""
    replaces: bool


def working_day(chance, morning, name):
    """Conversations from 08:00 to 23:00. One turn in twenty comes after a break of 5 to 20 minutes."""
    at = morning + chance.uniform(0, 1200)
    for number in range(99):
        is_coding, turns = chance.random() < 0.5, []
        for _ in range(chance.randrange(8, 40) if is_coding else chance.randrange(2, 15)):
            calls = [chance.uniform(3, 20) for _ in range(chance.randrange(1, 6) if is_coding else 1)]
            text = sentence(chance, chance.randrange(400, 2500) if is_coding else chance.randrange(200, 900))
            turns.append(Turn(at, f"{name} {number}", text, calls, is_coding))
            at += sum(calls) + (chance.uniform(300, 1200) if chance.random() < 0.05 else chance.uniform(15, 150))
        if at > morning + 15 * HOUR:
            return
        yield from turns
        at += chance.choice([0, 0, 600, 1800, 3600]) * chance.random()


def extraction_calls(before, after):
    """Their seconds. Hindsight extracts the chunks that have changed, and so the last one of the earlier text again."""
    starts = range(before // CHUNK_CHARS * CHUNK_CHARS, after, CHUNK_CHARS)
    return [SECONDS_A_CALL + SECONDS_A_CHUNK * min((after - start) / CHUNK_CHARS, 1) for start in starts]


def in_lulls(start):
    """A simulated gate and its model server."""
    drain = {"idle_seconds": IDLE_SECONDS, "settle_seconds": SETTLE_SECONDS, "op_poll_interval_seconds": 5}
    h = Harness(start=start, windows=[], drain=drain, model=MODEL | {"parallel": 1})  # As on a CPU.
    model, extractions = FakeModel(h), []

    class TimedCalls(ModelCalls):
        def seconds_to_extract(self, item):
            before = len(h.text(item["document_id"]) or "")
            calls = extraction_calls(before, len(item["content"]) + (before if item.get("update_mode") else 0))
            extractions.extend(calls)
            return calls

        def seconds_to_consolidate(self):
            calls, extractions[:] = [seconds / 2 for seconds in extractions], []
            return calls

    TimedCalls(model)
    return h, model


def restless_day(longest_pause):
    """An agent calls the model for 24 hours, and retains a turn every five minutes, to a new document every hour.

    It is taken to lose all the time for which a background call runs beside one of its own.
    """
    (h, model), chance, backlogs, retained_at = in_lulls(NOON), random.Random(3), [], -DAY
    while h.now < NOON + DAY:
        model.chat(seconds := chance.uniform(3, 20))
        h.run(seconds + chance.uniform(0, longest_pause))
        if h.now > retained_at + 300:
            h.append(f"hour {(h.now - NOON) // HOUR}", sentence(chance, chance.randrange(400, 2500)))
            oldest, retained_at = h.admin("status")["oldest_write_at"], h.now
            backlogs.append((h.now - oldest) / 60)
    own = [each for each in model.streams if each.name == "person"]
    others = [each for each in model.streams if each.name != "person"]
    lost = sum(max(min(a.ended, b.ended) - max(a.began, b.began), 0) for a in own for b in others)
    halves = backlogs[: len(backlogs) // 2], backlogs[len(backlogs) // 2 :]
    return *(f"{max(half):.0f}" for half in halves), f"{lost / DAY:.1%}"


def simulated():
    morning, chance = NOON - 4 * HOUR, random.Random(1)
    (h, model), texts, last_turns, met = in_lulls(morning), {}, {}, []

    for day in range(DAYS):
        for turn in working_day(chance, morning + day * DAY, day):
            h.run(turn.at - h.now)
            h.bank("POST", "/memories/recall", {"query": "anything"})
            for seconds in turn.calls:
                model.chat(seconds)
                met.append(model.running() != ["person"])
                h.run(seconds)
            whole = texts[turn.document] = "\n".join([*filter(None, [texts.get(turn.document)]), turn.text])
            h.replace(turn.document, whole) if turn.replaces else h.append(turn.document, turn.text)
            last_turns[turn.document] = h.now
        h.run(morning + day * DAY + 15 * HOUR - h.now)
        h.sleep_until(morning + (day + 1) * DAY)
    h.run(HOUR)

    stored = h.hindsight.banks["b"]
    assert {name: document["original_text"] for name, document in stored.items()} == texts
    waits = [(epoch(stored[name]["updated_at"]) - at) / 60 for name, at in last_turns.items()]
    floor = 1.5 * sum(sum(extraction_calls(0, len(text))) for text in texts.values())
    work = sum(job["seconds"] for job in h.admin("status")["model"]["jobs"].values())
    return (
        len(texts),
        f"{median(waits):.1f}",
        f"{percentile(waits, 0.95):.1f}",
        f"{work / floor:.2f}",
        sum(met),
        len(met),
    )


def real(folder, faster=30):
    """The first three conversations of such a day, so many times faster. The model is the stand-in."""
    turns = [turn for turn in working_day(random.Random(2), 0, "day") if turn.document in ("day 0", "day 1", "day 2")]
    rig, address = Rig(env=OWN_DEFAULTS), f"127.0.0.1:{free_port()}"
    model = {"base_url": rig.model_url, "listen": address}
    rig.env["HINDSIGHT_API_LLM_BASE_URL"] = f"http://{address}/hindsight/v1"
    rig.env["HINDSIGHT_API_LLM_TIMEOUT"] = "1800"
    seconds = {"idle": IDLE_SECONDS, "settle": SETTLE_SECONDS, "quiet": 30, "poll_interval": 5, "spacing": 1}
    drain = {f"{name}_seconds": value / faster for name, value in seconds.items()}
    with hsgate(folder, rig.url, windows=[], drain=drain, model=model) as gate, rig:
        bank, people, texts, last_turns = Bank(gate.http), client(f"http://{address}"), {}, {}
        rig.control(delay=10 / faster, reset=True)
        began = time.time() - turns[0].at / faster
        for turn in turns:
            time.sleep(max(began + turn.at / faster - time.time(), 0))
            for _ in turn.calls:
                people.post("/v1/chat/completions", json={"messages": [{"content": "hello"}]}).raise_for_status()
            whole = texts[turn.document] = "\n".join([*filter(None, [texts.get(turn.document)]), turn.text])
            bank.submit(turn.document, whole) if turn.replaces else bank.append(turn.document, turn.text)
            last_turns[turn.document] = time.time()
        direct = bank.on(rig)
        wait_for(lambda: all(direct.text(name) == text for name, text in texts.items()))
        wait_for(lambda: gate.admin("status")["state"] == "idle")
        stored = {name: epoch(direct.document("GET", name).json()["updated_at"]) for name in texts}
        waits, calls = [(stored[name] - at) * faster / 60 for name, at in last_turns.items()], rig.calls()
        rig.control(reset=True)
        gate.configure(windows=[{"start": "00:00", "end": "24:00"}])
        gate.reload()
        for name, text in texts.items():
            (once := Bank(rig.http)).outcome(once.submit(name, text))
            once.settle()
        floor = len(rig.calls())
    background = [call for call in calls if call["kind"] != "chat"]
    chats = [call for call in calls if call["kind"] == "chat"]
    finished = [call for call in background if not call["aborted"]]
    met = sum(any(call["start"] < chat["start"] < call["end"] - 0.02 for call in finished) for chat in chats)
    return len(texts), f"{median(waits):.1f}", f"{max(waits):.1f}", f"{len(background) / floor:.2f}", met, len(chats)


def main():
    heads = ["Run", "Conversations", "Minutes to facts, median", "95th percentile", "Model work ÷ once each"]
    with scratch() as folder:
        runs = {f"{DAYS} simulated days": simulated, "Real Hindsight, 30 times faster": lambda: real(folder)}
        rows = ((name, *run()) for name, run in runs.items())
        table("Facts in the lulls", [*heads, "Requests that met a call", "Of"], rows)
    heads = ["Pauses between its calls", "Oldest write, minutes: first 12 hours", "Last 12", "Its time lost"]
    table("An agent that never rests", heads, ((f"Up to {most} s", *restless_day(most)) for most in (0, 10, 45)))
