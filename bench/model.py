"""People's chat and the model's work on a real llama.cpp server, behind real Hindsight.

LLAMA_SERVER=PROGRAM GGUF=FILE [LLAMA_FLAGS="-t 1 -b 4"] python -m bench model
"""

import json
import os
import random
import re
import shlex
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import mean, median

from bench import model_overhead
from bench.common import hsgate, scratch, table
from bench.day import WORDS, sentence, shapes
from bench.model_shim import shim
from testkit.bank import Bank
from testkit.processes import client, free_port, wait_for
from testkit.rig import OWN_DEFAULTS, Rig

RETAINS = 6
SLOTS = ["-np", "4", "-c", "32768"]
ALWAYS = [{"start": "00:00", "end": "24:00"}]
ADVISED = {"HINDSIGHT_API_LLM_STRICT_SCHEMA": "true", "HINDSIGHT_API_LLM_MAX_RETRIES": "3"}


@contextmanager
def llama_server():
    program, weights = (os.environ.get(name) or sys.exit(__doc__) for name in ("LLAMA_SERVER", "GGUF"))
    port, flags = free_port(), shlex.split(os.environ.get("LLAMA_FLAGS", "-t 1 -b 4"))
    command = [program, "-m", weights, "--host", "127.0.0.1", "--port", str(port), *SLOTS, *flags]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: client().get(f"http://127.0.0.1:{port}/health").is_success, 300, "llama-server")
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()


@dataclass
class Setup:
    rig: Rig
    shim: object
    llama: str
    folders: object

    @contextmanager
    def gate(self, *, proxy, **settings):
        """Its `model_url` is where people and Hindsight reach the model."""
        port = free_port()
        if proxy:
            settings["model"] = {"base_url": self.llama, "listen": f"127.0.0.1:{port}"}
        with hsgate(next(self.folders), self.rig.url, **settings) as gate:
            gate.model_url = f"http://127.0.0.1:{port}" if proxy else self.llama
            self.shim.url, self.shim.is_proxy = gate.model_url, proxy
            yield gate
        self.shim.url, self.shim.is_proxy = self.llama, False

    def directly(self, items):
        """Each is left to finish, as real turns are minutes apart."""
        bank = Bank(self.rig.http)
        for item in items:
            bank.retain(item).raise_for_status()
            self.settle(bank)

    def settle(self, bank):
        wait_for(lambda: time.sleep(1) or not self.shim.running, 3600)  # Asking Hindsight all the time would slow it.
        bank.on(self.rig).settle(3600)

    def through(self, items, *, proxy):
        with self.gate(proxy=proxy) as gate:
            bank = Bank(gate.http)
            for item in items:
                bank.retain(item).raise_for_status()
            gate.admin("flush")
            wait_for(lambda: time.sleep(1) or not gate.admin("tally")["flushing"], 3600)
            self.settle(bank)
            assert not gate.admin("tally")["writes"]

    def work_for(self, send, items, seed):
        """The seconds in which the server had a call, and the tokens that it evaluated and generated."""
        self.shim.calls.clear()
        send([item | {"content": reworded(item["content"], seed)} for item in items])
        seconds = busy_until = 0
        for call in sorted(self.shim.calls, key=lambda call: call["start"]):
            seconds += max(call["end"] - max(call["start"], busy_until), 0)
            busy_until = max(busy_until, call["end"])
        return seconds, *(sum(call[key] for call in self.shim.calls) for key in ("prompt_n", "predicted_n"))


def reworded(text, seed):
    """With other words of the same lengths, so that no run finds an earlier one's text in the server's cache."""
    chance, others = random.Random(seed), {}
    for length in sorted(set(map(len, WORDS))):
        words = [word for word in WORDS if len(word) == length]
        others |= dict(zip(words, chance.sample(words, len(words)), strict=True))
    return re.sub(r"\w+", lambda word: others.get(word[0], word[0]), text)


def model_work(setup):
    traffic = {name: items[:RETAINS] for name, items in shapes().items()}
    ways = {
        "direct": setup.directly,
        "with the proxy": lambda items: setup.through(items, proxy=True),
        "the queue alone": lambda items: setup.through(items, proxy=False),
    }
    direct = {}
    for seed, (way, send) in enumerate(ways.items()):
        for name, items in traffic.items():
            seconds, evaluated, generated = setup.work_for(send, items, seed)
            ratio = direct.setdefault(name, seconds) / seconds
            yield name, way, f"{evaluated:,}", f"{generated:,}", f"{seconds:.1f}", f"{ratio:.2f}"


def turn(url, chance):
    """A person's seconds to the first token, and their tokens a second after it."""
    messages = [{"role": "system", "content": "You are a helpful assistant."}]
    messages.append({"role": "user", "content": sentence(chance, 80)})
    body, times = {"messages": messages, "stream": True, "max_tokens": 64, "ignore_eos": True}, []
    with client(url, timeout=600) as http:
        began = time.perf_counter()
        with http.stream("POST", "/v1/chat/completions", json=body) as reply:
            for line in reply.raise_for_status().iter_lines():
                if line.startswith("data: {") and json.loads(line[6:])["choices"][0]["delta"].get("content"):
                    times.append(time.perf_counter())
    return times[0] - began, (len(times) - 1) / (times[-1] - times[0])


def chat(url, turns, gaps):
    """Each run has words of its own, so that none finds its prompts in the server's cache."""
    chance, taken = random.Random(f"{turns} {gaps}"), []
    for _ in range(turns):
        time.sleep(chance.uniform(*gaps))
        taken.append(turn(url, chance))
    return taken


def chat_while_draining(setup, turns, gaps, *, proxy, **drain):
    """Also the proxy's totals. There is more backlog than the chat leaves time for."""
    chance = random.Random(2)
    with setup.gate(proxy=proxy, windows=ALWAYS, drain=drain) as gate:
        bank = Bank(gate.http)
        bank.retain(
            *({"content": sentence(chance, chance.choice([300, 1200]))} | {"document_id": str(n)} for n in range(200))
        )
        time.sleep(0 if proxy else 15)  # The first operation has one document.
        taken = chat(gate.model_url, turns, gaps)
        jobs = (gate.admin("status")["model"] or {}).get("jobs", {}).values()
        assert gate.admin("tally")["writes"]
        gate.admin("pause")
        bank.on(setup.rig).call("DELETE").raise_for_status()
        wait_for(lambda: time.sleep(1) or not setup.shim.running, 3600)
    setup.settle(bank)
    return taken, {key: sum(job[key] for job in jobs) for key in ("aborts", "wasted_seconds", "seconds")}


def idle_chat(url):
    """Measure this before any memory work: what that leaves in the server's slots can itself slow a person."""
    turn(url, random.Random(0))
    idle = chat(url, 10, (0.5, 1))
    first, speed = median(each[0] for each in idle), mean(each[1] for each in idle)
    print(f"Idle, the first token takes {first:.3f} s, at {speed:.0f} tokens a second.", file=sys.stderr)
    return first, speed


def peoples_chat(setup, first, speed):
    runs = {
        "The proxy, turns 3 to 8 s apart, `quiet_seconds: 1`": (12, (3, 8), {"proxy": True, "quiet_seconds": 1}),
        "The proxy, turns 20 to 120 s apart": (10, (20, 120), {"proxy": True}),
        "The queue alone, turns 3 to 8 s apart": (10, (3, 8), {"proxy": False}),
    }
    for name, (turns, gaps, options) in runs.items():
        taken, totals = chat_while_draining(setup, turns, gaps, **options)
        waits = [each[0] / first for each in taken]
        wasted = (
            f"{totals['wasted_seconds'] / totals['seconds']:.1%} of {totals['seconds']:.0f} s"
            if totals["seconds"]
            else ""
        )
        ratios = (mean(each[1] for each in taken) / speed, median(waits), max(waits))
        yield name, *(f"{ratio:.2f}" for ratio in ratios), f"{totals['aborts']:.0f} of {turns}", wasted


def main():
    with llama_server() as llama, shim(llama) as between, scratch() as folder:
        env = OWN_DEFAULTS | ADVISED | {"HINDSIGHT_API_LLM_BASE_URL": f"{between.address}/v1"}
        with Rig(env=env) as rig:
            setup = Setup(rig, between, llama, (folder / str(number) for number in range(99)))
            idle = idle_chat(llama)
            setup.directly([{"content": "The server now has Hindsight's instructions in its cache."}])
            table(
                f"The model's work for {RETAINS} retains",
                ["Traffic", "Sent", "Tokens evaluated", "Generated", "Model seconds", "Direct ÷ this"],
                model_work(setup),
            )
            table(
                "A person's chat while the queue drains, ÷ idle",
                ["Through", "Tokens a second", "First token, median", "Worst", "Turns that aborted a call", "Wasted"],
                peoples_chat(setup, *idle),
            )
    model_overhead.main()
