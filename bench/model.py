"""People's chat on a real model server, while the queue drains to real Hindsight."""

import json
import random
import sys
import time
from contextlib import suppress
from statistics import mean, median

import httpx

from bench import model_overhead
from bench.common import table
from bench.day import sentence
from bench.model_rig import model_rig, text
from testkit.model_servers import MODEL, llama_server
from testkit.processes import client, wait_for

ALWAYS = [{"start": "00:00", "end": "24:00"}]
GAPS = (3, 8)
LONGEST_TURN = 45
"""The seconds after which a turn is cut. One that has had no token by then counts with that wait, and no speed."""
WAYS = {
    "The proxy": (30, True, ()),
    "The proxy, with a cache for each slot": (20, True, ("-np", "4", "-c", "32768")),
    "The queue alone": (3, False, ()),
}
"""For each, the number of turns, whether the proxy is on, and the server's flags."""
HEADS = ["Idle first token, s", "Tokens a second", "First token: median; worst"]
HEADS += ["Calls aborted", "Calls finished", "Model time wasted"]


def turn(url, chance):
    """A person's seconds to the first token, and their tokens a second after it."""
    messages = [{"role": "system", "content": "You are a helpful assistant."}]
    messages.append({"role": "user", "content": sentence(chance, 80)})
    body, times = {"model": MODEL, "messages": messages, "stream": True, "max_tokens": 64, "ignore_eos": True}, []
    with client(url, timeout=LONGEST_TURN) as http, suppress(httpx.ReadTimeout):
        began = time.perf_counter()
        with http.stream("POST", "/v1/chat/completions", json=body) as reply:
            for line in reply.raise_for_status().iter_lines():
                if line.startswith("data: {") and json.loads(line[6:])["choices"][0]["delta"].get("content"):
                    times.append(time.perf_counter())
                if time.perf_counter() > began + LONGEST_TURN:
                    break
    wait = times[0] - began if times else LONGEST_TURN
    return wait, (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else 0


def chat(url, turns, gaps):
    """Each run has words of its own, so that none finds its prompts in the server's cache."""
    chance, taken = random.Random(f"{turns} {gaps}"), []
    for _ in range(turns):
        time.sleep(chance.uniform(*gaps))
        taken.append(turn(url, chance))
    return taken


def idle_chat(url):
    """Measure this before any memory work: what that leaves in the server's slots can itself slow a person."""
    turn(url, random.Random(0))
    idle = chat(url, 10, (0.5, 1))
    first, speed = median(each[0] for each in idle), mean(each[1] for each in idle)
    print(f"Idle, the first token takes {first:.3f} s, at {speed:.0f} tokens a second.", file=sys.stderr)
    return first, speed


def model_totals(gate):
    jobs = (gate.admin("status")["model"] or {}).get("jobs", {}).values()
    return [sum(job[key] for job in jobs) for key in ("calls", "aborts", "wasted_seconds", "seconds")]


def chat_while_draining(rig, server, turns, *, proxy, **settings):
    """The turns, and how far the proxy's totals have grown meanwhile. The backlog outlasts them."""
    chance, bank = random.Random(2), rig.used_bank()
    notes = [{"content": text(chance, chance.choice([30, 150])), "document_id": str(n)} for n in range(200)]
    with rig.gate(server, proxy=proxy, windows=ALWAYS, **settings) as gate:
        rig.shim.url, rig.shim.calls = gate.memory_url, []
        bank.on(gate).retain(*notes)
        wait_for(lambda: time.sleep(1) or rig.shim.calls, 600)  # The instructions are cached.
        before, taken = model_totals(gate), chat(gate.chat_url, turns, GAPS)
        grown = [after - earlier for after, earlier in zip(model_totals(gate), before, strict=True)]
        assert gate.admin("tally")["writes"]
        gate.admin("pause")
        rig.shim.url = None
        bank.call("DELETE").raise_for_status()
    return taken, grown


def measure(rig, url, turns, *, proxy, **settings):
    """One row, under `HEADS`."""
    first, speed = idle_chat(url)
    taken, (calls, aborts, wasted, seconds) = chat_while_draining(rig, url, turns, proxy=proxy, **settings)
    waits = [each[0] / first for each in taken]
    ratios = f"{mean(each[1] for each in taken) / speed:.2f}", f"{median(waits):.1f}; {max(waits):.1f}"
    totals = (f"{aborts:.0f}", calls, f"{wasted / seconds:.1%} of {seconds:.0f} s") if proxy else [""] * 3
    return f"{first:.2f}", *ratios, *totals


def peoples_chat(rig):
    for name, (turns, proxy, flags) in WAYS.items():
        with llama_server(*flags) as server:
            yield name, *measure(rig, server.url, turns, proxy=proxy)


def main():
    with model_rig() as rig:
        table("A person's chat while the queue drains, ÷ idle", ["Through", *HEADS], peoples_chat(rig))
    model_overhead.main()
