"""What the model is asked to do, and when, on real Hindsight with the stand-in model."""

import random
import time

from bench.common import baseline, hsgate, scratch, table, window
from bench.day import day, final_documents, sentence
from testkit.bank import Bank
from testkit.processes import wait_for
from testkit.rig import OWN_DEFAULTS, Rig

CONSOLIDATING = "hsgate with `drain.consolidate`"
GATES = {
    "baseline": baseline,
    "hsgate": hsgate,
    CONSOLIDATING: lambda *args, **settings: hsgate(*args, drain={"consolidate": True}, **settings),
}


def new_banks(rig, automatic):
    banks = {name: Bank(rig.http) for name in ("assistant", "coding", "notes")}
    for bank in banks.values():
        bank.consolidates_by_itself(automatic)
    rig.control(reset=True)
    return banks


def settle(banks):
    for bank in banks.values():
        bank.settle(600)


def model_calls(rig, folder, mode):
    banks = new_banks(rig, automatic=mode not in ("floor", CONSOLIDATING))
    if mode in GATES:
        with GATES[mode](folder, rig.url) as gate:
            for name, item in day():
                banks[name].on(gate).retain(item).raise_for_status()
            gate.http.post("/admin/flush")
            wait_for(lambda: gate.metric("queue_depth") == 0, 600)
            if mode != "baseline":
                gate.flush()
    else:
        for name, item in final_documents(day()) if mode == "floor" else day():
            banks[name].retain(item).raise_for_status()
            banks[name].settle()  # Real turns are minutes apart.
        for bank in banks.values() if mode == "floor" else ():
            bank.call("POST", "/consolidate", json={}).raise_for_status()
    settle(banks)
    return len(rig.calls())


def overrun(rig, folder, mode):
    """The share of the model's time that falls outside a one-minute window with too much queued for it."""
    banks, chance = new_banks(rig, automatic=mode != CONSOLIDATING), random.Random(2)
    minute, start, end = window(70, 1)
    with GATES[mode](folder, rig.url, windows=[minute]) as gate:
        for number in range(60):
            text = "\n".join(sentence(chance, 300) for _ in range(chance.choice([1, 10, 30, 80])))
            banks["notes"].on(gate).submit(f"d{number}", text)
        time.sleep(end + 15 - time.time())
        left = gate.metric("queue_depth")
        assert left, "the backlog fitted"
    settle(banks)
    total = sum(call["end"] - call["start"] for call in rig.calls())
    inside = sum(max(min(call["end"], end) - max(call["start"], start), 0) for call in rig.calls())
    return (total - inside) / total, total, 60 - left


def seconds_of_work(rig, bank, began):
    """Until the last model call ended."""
    bank.on(rig).settle(1800)
    return max(call["end"] for call in rig.calls()) - began


def flushed(rig, folder, items):
    """From a cold start: the gate has learnt nothing."""
    with hsgate(folder, rig.url) as gate:
        bank = Bank(gate.http)
        for item in items:
            bank.retain(item).raise_for_status()
        rig.control(reset=True)
        began = time.time()
        gate.admin("flush")
        wait_for(lambda: time.sleep(0.5) or not gate.admin("tally")["flushing"], 1800)
        assert not gate.admin("tally")["writes"]
    return seconds_of_work(rig, bank, began)


def in_one_request(rig, items):
    bank, began = Bank(rig.http), time.time()
    rig.control(reset=True)
    bank.retain(*items).raise_for_status()
    while time.sleep(1) or any(call["end"] is None or call["end"] > time.time() - 1 for call in rig.calls()):
        pass  # Asking Hindsight all the time would slow it.
    return seconds_of_work(rig, bank, began)


def burst(rig, folder, count, model):
    chance = random.Random(count)
    notes = [{"document_id": f"Note {number}.md", "content": sentence(chance, 300)} for number in range(count)]
    rig.control(serial=model == "in turn", delay=0.5, seconds_per_char=0)
    direct, through = in_one_request(rig, notes), flushed(rig, folder, notes)
    return count, model, f"{direct:.1f}", f"{through:.1f}", f"{through / direct:.2f}"


def main():
    with Rig(env=OWN_DEFAULTS) as rig, scratch() as folder:
        folders = (folder / str(number) for number in range(99))
        calls = {mode: model_calls(rig, next(folders), mode) for mode in ("direct", *GATES, "floor")}
        table(
            f"Model calls for {len(day())} retains to {len(final_documents(day()))} documents",
            ["Sent", "Model calls", "÷ floor"],
            [(mode, count, f"{count / calls['floor']:.2f}") for mode, count in calls.items()],
        )

        rig.control(serial=True, delay=0.2, seconds_per_char=2e-5)
        shares = {mode: overrun(rig, next(folders), mode) for mode in GATES}
        table(
            "A one-minute window with more backlog than fits",
            ["Gate", "Model time outside it", "Model seconds", "Documents delivered"],
            [(mode, f"{share:.1%}", f"{total:.1f}", f"{done:.0f}") for mode, (share, total, done) in shares.items()],
        )
        table(
            "A burst of notes through the gate, against one direct request",
            ["Notes", "The model serves calls", "Direct, s", "hsgate, s", "Ratio"],
            (burst(rig, next(folders), count, model) for count in (24, 200) for model in ("side by side", "in turn")),
        )
