"""The model's work for each shape of traffic, directly and through the gate, on a real llama.cpp server.

Each bank starts with 52 facts and their observations. The manual's figures are for one layer of SmolLM2-135M, with
which a run takes a quarter of an hour:

    llama-quantize --prune-layers $(seq -s, 1 29) --override-kv llama.context_length=int:32768 IN OUT COPY
"""

import json
import random

from bench.common import table
from bench.model_rig import model_rig, text
from testkit.model_servers import llama_server


def shapes(seed):
    chance = random.Random(seed)

    def turn():
        return [{"role": role, "content": text(chance, chance.randrange(10, 50))} for role in ("user", "assistant")]

    def appends(count):
        return [{"document_id": "chat", "update_mode": "append", "content": json.dumps(turn())} for _ in range(count)]

    def notes(count):
        return [{"document_id": f"note-{n}", "content": text(chance, 30)} for n in range(count)]

    session = [f"{said['role']}: {said['content']}" for _ in range(6) for said in turn()]
    return {
        "Eight notes": notes(8),
        "Six appends": appends(6),
        "Six growing replaces": [{"document_id": "s", "content": "\n".join(session[:n])} for n in range(2, 13, 2)],
        "Four notes with different tags": [note | {"tags": [note["document_id"]]} for note in notes(4)],
        "One note": notes(1),
        "One document of three chunks": [
            {"document_id": "long", "content": "\n\n".join(text(chance, 50) for _ in range(20))}
        ],
        "Twenty appends": appends(20),
    }


def seconds_of(calls):
    """For how long the server had a call."""
    seconds = busy_until = 0
    for call in sorted(calls, key=lambda call: call["start"]):
        seconds += max(call["end"] - max(call["start"], busy_until), 0)
        busy_until = max(busy_until, call["end"])
    return seconds


def model_work(rig):
    """Each way has a server of its own, which has Hindsight's instructions cached, and none of the texts."""
    with (
        llama_server() as own,
        llama_server() as behind_the_proxy,
        rig.gate(behind_the_proxy.url, proxy=True) as gate,
    ):
        ways = [lambda *work: rig.directly(own.url, *work), lambda *work: rig.through(gate, *work)]
        for send in ways:
            send(rig.used_bank(1), [{"content": "The server now has Hindsight's instructions in its cache."}])
        for seed, name in enumerate(shapes(0)):
            runs = [send(rig.used_bank(), shapes(seed)[name]) for send in ways]
            tokens = ["; ".join(f"{sum(c[key] for c in run):,}" for run in runs) for key in ("evaluated", "generated")]
            direct, ours = map(seconds_of, runs)
            consolidating = seconds_of([call for call in runs[0] if call["kind"] == "consolidation"])
            yield name, *tokens, f"{consolidating / direct:.0%}", f"{direct:.1f}; {ours:.1f}", f"{direct / ours:.2f}"


def main():
    with model_rig() as rig:
        heads = ["Traffic", "Tokens evaluated", "Generated", "Consolidation, directly", "Seconds", "Direct ÷ gate"]
        table("The model's work: directly; through the gate", heads, model_work(rig))
