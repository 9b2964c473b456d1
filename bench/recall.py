"""What queued recall finds, and what it costs. Set LOCOMO to the path of a LoCoMo file for the first part.

The file is a list of conversations. Each has `sessions`, which are lists of turns with `id`, `speaker` and `text`,
and `questions`, each with its `question` and the ids of its `evidence`.
"""

import json
import os
import random
import time
from itertools import accumulate
from pathlib import Path
from statistics import mean, median

from bench.common import Stopwatch, hsgate, scratch, table
from bench.scale import fill
from testkit.bank import Bank
from testkit.processes import resident_mb
from testkit.rig import Rig

SHAPES = {
    "An append for each turn": lambda sessions: [[turn] for session in sessions for turn in session],
    "An append for each session": lambda sessions: sessions,
    "One retain": lambda sessions: [[turn for session in sessions for turn in session]],
}


def evidence_found(gate, conversations, shape):
    """The share of each question's evidence turns that its passages hold whole, averaged over the questions."""
    shares = []
    for conversation in conversations:
        bank = Bank(gate.http)
        for turns in shape(conversation["sessions"]):
            bank.append("chat", json.dumps([{"role": turn["speaker"], "content": turn["text"]} for turn in turns]))
        said = {turn["id"]: turn["text"] for session in conversation["sessions"] for turn in session}
        for asked in conversation["questions"]:
            answer = bank.call("POST", "/memories/recall", json={"query": asked["question"], "max_tokens": 1024}).json()
            shown = "\n".join(result["text"] for result in answer["results"])
            lines = [said[turn].split("\n") for turn in asked["evidence"] if turn in said]
            shares += [mean(all(line.strip() in shown for line in turn) for turn in lines)] if lines else []
    return f"{mean(shares):.1%}", len(shares)


def zipf_words(seed):
    """Words as common and as rare as those of prose, less the hundred commonest, which a query leaves out."""
    chance, vocabulary = random.Random(seed), [f"w{number:x}q" for number in range(30_000)]
    weights = list(accumulate(1 / (rank + 100) for rank in range(len(vocabulary))))
    return lambda count: " ".join(chance.choices(vocabulary, cum_weights=weights, k=count))


def cost(rig, folder, documents):
    """Against a second gate with nothing queued, in turns. The bank has one stored fact."""
    words, path = zipf_words(0), "/v1/default/banks/bank-0/memories"
    texts = [words(1430) for _ in range(min(documents, 2000))]
    gate, empty = hsgate(folder / f"{documents}", rig.url), hsgate(folder / f"{documents}-empty", rig.url)
    fill(gate, [(f"d{number}", texts[number % len(texts)], "replace") for number in range(documents)], banks=1)
    with gate, empty:
        watches = [Stopwatch(empty), Stopwatch(gate)]

        def added(length, *, retaining=False):
            times = []
            for _ in range(200):
                if retaining:
                    watches[1](
                        path, {"items": [{"content": words(30), "document_id": "chat", "update_mode": "append"}]}
                    )
                question = {"query": words(length), "max_tokens": 1024}
                times.append([watch(f"{path}/recall", question) for watch in watches])
            alone, queued = map(median, zip(*times, strict=True))
            return f"{(queued - alone) * 1e3:.1f}"

        first = watches[1](f"{path}/recall", {"query": words(5)})
        row = [f"{documents / 100:,.0f}", added(5), added(5, retaining=True), added(70), f"{first:.1f}"]
        time.sleep(1)
        return [*row, f"{resident_mb(gate.process.pid, 'VmHWM'):.0f}"]


def main():
    with Rig() as rig, scratch() as folder:
        if path := os.environ.get("LOCOMO"):
            conversations = json.loads(Path(path).read_text())
            with hsgate(folder / "locomo", rig.url) as gate:
                rows = [(name, *evidence_found(gate, conversations, shape)) for name, shape in SHAPES.items()]
            table("LoCoMo's evidence turns found in 1,024 tokens", ["Queued as", "Found", "Questions"], rows)
        bank = Bank(rig.http, "bank-0")
        bank.outcome(bank.submit("d", "Alice keeps bees"))
        table(
            "Added to recall's p50, ms",
            ["Queued, MB", "5 words", "After each retain", "70 words", "The first recall, s", "Peak memory, MB"],
            [cost(rig, folder, documents) for documents in (100, 100_000)],
        )
