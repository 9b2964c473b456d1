"""What the model is asked to do, and when, on real Hindsight with the stand-in model."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

from bench.common import HERE, baseline, hsgate, percentile, scratch, table, window
from bench.day import day, final_documents, sentence
from testkit.bank import Bank
from testkit.processes import client, wait_for
from testkit.rig import OWN_DEFAULTS, Rig

CONSOLIDATING = "hsgate with `drain.consolidate`"
GATES = {
    "baseline": baseline,
    "hsgate": hsgate,
    CONSOLIDATING: lambda *args, **settings: hsgate(*args, drain={"consolidate": True}, **settings),
}
MODELS = {
    "side by side": {"serial": False, "delay": 2, "seconds_per_char": 2e-5},
    "in turn": {"serial": True, "delay": 0.2, "seconds_per_char": 2e-5},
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


def model_work(rig, folder, mode):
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
    return len(rig.calls()), sum(call["prompt_chars"] for call in rig.calls())


def waits(rig, folder, mode, seconds=60):
    """A person chats while the day's retains arrive, squeezed into that many seconds."""
    banks, chance, model = new_banks(rig, automatic=True), random.Random(1), client(rig.model_url)
    traffic = [] if mode == "no memory traffic" else day()

    def remember(server):
        for name, item in traffic:
            banks[name].on(server).retain(item).raise_for_status()
            time.sleep(seconds / len(traffic))

    with GATES[mode](folder, rig.url) if mode in GATES else nullcontext(rig) as server, ThreadPoolExecutor() as threads:
        remembering, taken, end = threads.submit(remember, server), [], time.monotonic() + seconds
        while (began := time.monotonic()) < end:
            model.post("/v1/chat/completions", json={"messages": [{"content": "hello"}]}).raise_for_status()
            taken.append(time.monotonic() - began)
            time.sleep(chance.uniform(0, 0.2))
        remembering.result()
    settle(banks)
    return percentile(taken, 0.5), percentile(taken, 0.99)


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


def chart(work):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 2.4), layout="constrained")
    axes = figure.subplots()
    ratios = {mode.replace("`", ""): chars / work["floor"][1] for mode, (_, chars) in work.items()}
    colours = ["#2b8a57" if mode.startswith("hsgate") else "#98a1ae" for mode in ratios]
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color=colours), fmt="%.2f", padding=3)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Prompt characters for one day, as a multiple of the floor")
    figure.savefig(HERE.parent / "docs/model-work.png", dpi=120)


def main():
    with Rig(env=OWN_DEFAULTS) as rig, scratch() as folder:
        folders = (folder / str(number) for number in range(99))
        work = {mode: model_work(rig, next(folders), mode) for mode in ("direct", *GATES, "floor")}
        chart(work)
        for name, model in MODELS.items():
            rig.control(**model)
            work[f"hsgate, with a model that serves calls {name}"] = model_work(rig, next(folders), "hsgate")
        calls, chars = work["floor"]
        table(
            f"Model work for {len(day())} retains to {len(final_documents(day()))} documents",
            ["Sent", "Model calls", "÷ floor", "Prompt characters", "÷ floor"],
            [(mode, n, f"{n / calls:.2f}", f"{size:,}", f"{size / chars:.2f}") for mode, (n, size) in work.items()],
        )

        rig.control(**MODELS["in turn"])
        taken = {
            mode: waits(rig, next(folders), mode) for mode in ("no memory traffic", "direct", "baseline", "hsgate")
        }
        p50, p99 = taken["no memory traffic"]
        table(
            "A person's wait for the model, outside the window",
            ["Memory traffic", "p50, ms", "ratio", "p99, ms", "ratio"],
            [
                (mode, f"{a * 1e3:.0f}", f"{a / p50:.2f}", f"{b * 1e3:.0f}", f"{b / p99:.2f}")
                for mode, (a, b) in taken.items()
            ],
        )

        shares = {mode: overrun(rig, next(folders), mode) for mode in GATES}
        rig.control(**MODELS["side by side"])
        shares["hsgate, with calls side by side"] = overrun(rig, next(folders), "hsgate")
        table(
            "A one-minute window with more backlog than fits",
            ["Gate", "Model time outside it", "Model seconds", "Documents delivered"],
            [(mode, f"{share:.1%}", f"{total:.1f}", f"{done:.0f}") for mode, (share, total, done) in shares.items()],
        )
