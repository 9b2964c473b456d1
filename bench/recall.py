"""What queued recall finds, what it harms, and what it costs.

LOCOMO is the path of a list of conversations. Each has `sessions`, which are lists of turns with `id`, `speaker` and
`text`, and `questions`, each with its `question` and the ids of its `evidence`. `recall_harm.py` explains PROMPTS.
A part is skipped if it lacks its file.
"""

import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from statistics import mean, median

import wordfreq

from bench import recall_harm, recall_languages
from bench.common import Stopwatch, hsgate, scratch, table, wait_until_embedded
from bench.scale import fill
from testkit.bank import Bank
from testkit.processes import resident_mb
from testkit.rig import Rig


def as_json(turns):
    return json.dumps([{"role": turn["speaker"], "content": turn["text"]} for turn in turns])


def as_lines(turns):
    return "\n".join(f"{turn['speaker']}: {turn['text']}" for turn in turns)


def as_json_lines(turns):
    return "\n".join(json.dumps({"role": turn["speaker"], "content": turn["text"]}) for turn in turns)


SHAPES = {
    "JSON, an append for each turn": lambda sessions: [("chat", as_json([turn])) for each in sessions for turn in each],
    "JSON, an append for each session": lambda sessions: [("chat", as_json(each)) for each in sessions],
    "JSON Lines, one retain": lambda sessions: [("chat", "\n".join(map(as_json_lines, sessions)))],
    "Plain lines, a document for each session": lambda sessions: [
        (f"s{n}", as_lines(it)) for n, it in enumerate(sessions)
    ],
}


def evidence_found(gate, conversations, shape):
    """The share of each question's evidence turns that its passages hold whole, averaged over the questions."""
    shares = []
    for conversation in conversations:
        bank = Bank(gate.http)
        for document, text in shape(conversation["sessions"]):
            bank.append(document, text)
        wait_until_embedded(gate)
        said = {turn["id"]: turn["text"] for session in conversation["sessions"] for turn in session}
        for asked in conversation["questions"]:
            answer = bank.call("POST", "/memories/recall", json={"query": asked["question"], "max_tokens": 1024}).json()
            shown = "\n".join(result["text"] for result in answer["results"])
            lines = [said[turn].split("\n") for turn in asked["evidence"] if turn in said]
            shares += [mean(all(line.strip() in shown for line in turn) for turn in lines)] if lines else []
    return f"{mean(shares):.1%}", len(shares)


def prose(seed):
    """Sentences of English words, each as common as it is in general."""
    chance, frequencies = random.Random(seed), wordfreq.get_frequency_dict("en", "small")
    vocabulary, weights = list(frequencies), list(accumulate(frequencies.values()))

    def words(count):
        chosen = chance.choices(vocabulary, cum_weights=weights, k=count)
        return ". ".join(" ".join(chosen[at : at + 14]) for at in range(0, count, 14))

    return words


def cost(rig, folder, documents):
    """Against a second gate with nothing queued, in turns. The bank has one stored fact."""
    words, path = prose(0), "/v1/default/banks/bank-0/memories"
    texts = [words(1800) for _ in range(min(documents, 2000))]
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
                question = {"query": words(length) + "?", "max_tokens": 1024}
                times.append([watch(f"{path}/recall", question) for watch in watches])
            alone, queued = map(median, zip(*times, strict=True))
            return f"{(queued - alone) * 1e3:.1f}"

        first = watches[1](f"{path}/recall", {"query": words(8)})
        wait_until_embedded(gate)
        row = [f"{documents / 100:,.0f}", added(8), added(8, retaining=True), added(70), f"{first:.1f}"]
        time.sleep(1)
        return [*row, f"{resident_mb(gate.process.pid, 'VmHWM'):.0f}"]


def heavy_texts():
    words, size = prose(1), 20_000_000
    turn = json.dumps({"role": "user", "content": words(40)})
    turns = ", ".join(json.dumps({"role": "user", "content": words(40)}) for _ in range(size // len(turn)))
    return {
        "20 MB of JSON: turns": f"[{turns}]",
        "20 MB of JSON: numbers": json.dumps([number / 7 for number in range(size // 19)]),
        "20 MB of JSON: tiny records": json.dumps([{"n": number} for number in range(size // 15)]),
        "7 MB of Chinese": "".join(random.Random(0).choices(wordfreq.top_n_list("zh", 20_000), k=1_400_000)),
    }


def beside_indexing(rig, folder, name, text):
    """One bank's first recall, while another bank is written to, read and recalled in a loop."""
    with hsgate(folder, rig.url) as gate, ThreadPoolExecutor(1) as pool:
        heavy, watch, path = Bank(gate.http), Stopwatch(gate), "/v1/default/banks/bank-0"
        requests = [
            (f"{path}/memories", {"items": [{"content": "Bob keeps wasps", "document_id": "note"}]}),
            (f"{path}/documents/note", None),
            (f"{path}/memories/recall", {"query": "Who keeps wasps?"}),
        ]
        for request in requests:
            watch(*request)
        heavy.submit("heavy", text)
        recalling = pool.submit(Stopwatch(gate), f"/v1/default/banks/{heavy.name}/memories/recall", {"query": "garden"})
        slowest = 0
        while not recalling.done():
            slowest = max(slowest, *(watch(*request) for request in requests))
        return (
            name,
            f"{recalling.result():.1f}",
            f"{slowest * 1e3:.0f}",
            f"{resident_mb(gate.process.pid, 'VmHWM'):.0f}",
        )


def after_a_start(rig, folder, banks):
    """Seconds for the first recall, directly and through a gate that has just started; then for a query of 8 MB."""
    path, question = "/v1/default/banks/bank-0/memories/recall", {"query": "Who keeps wasps?"}
    with hsgate(folder, rig.url) as gate:
        for number in range(banks):
            Bank(gate.http, f"bank-{number}").submit("note", "Bob keeps wasps")
        row = [banks, f"{Stopwatch(rig)(path, question):.2f}"]
        for pause in (0, 2):
            gate.stop()
            gate.start()
            time.sleep(pause)
            row.append(f"{(watch := Stopwatch(gate))(path, question):.2f}")
            assert b"Bob keeps wasps" in watch.content
        for server in (rig, gate):
            began = time.perf_counter()
            server.http.post(path, json={"query": "bees " * 1_600_000})
            row.append(f"{time.perf_counter() - began:.2f}")
        return row


def main():
    conversations, prompts = (
        json.loads(Path(path).read_text()) if (path := os.environ.get(name)) else None for name in ("LOCOMO", "PROMPTS")
    )
    if conversations and prompts:
        recall_harm.main(prompts, conversations[0])
    with Rig() as rig, scratch() as folder:
        if conversations:
            with hsgate(folder / "locomo", rig.url) as gate:
                rows = [(name, *evidence_found(gate, conversations, shape)) for name, shape in SHAPES.items()]
            table("LoCoMo's evidence turns found in 1,024 tokens", ["Queued as", "Found", "Questions"], rows)
        recall_languages.main(rig, folder)
        bank = Bank(rig.http, "bank-0")
        bank.outcome(bank.submit("d", "Alice keeps bees"))
        table(
            "Added to recall's p50, ms",
            ["Queued, MB", "8 words", "After each retain", "70 words", "The first recall, s", "Peak memory, MB"],
            [cost(rig, folder, documents) for documents in (100, 100_000)],
        )
        table(
            "The first recall after a start, s",
            ["Banks queued", "Direct", "At once", "After 2 s", "A query of 8 MB: direct", "Through the gate"],
            [after_a_start(rig, folder / "start", 300)],
        )
        table(
            "Indexing one large write",
            ["Text", "Its bank's recall, s", "Another bank's slowest request, ms", "Peak memory, MB"],
            [beside_indexing(rig, folder / name, name, text) for name, text in heavy_texts().items()],
        )
