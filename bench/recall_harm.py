"""What queued recall costs an agent and what it gives, on real Hindsight with real embeddings.

PROMPTS is the path of a JSON file with `facts`, each a long-term `fact` and a `question` that it answers, and
`long_prompts` and `fillers`, which nothing that is queued bears on, and `in_other_words`, each with what is `told`
and a `question`. The day's chat is LOCOMO's first conversation, beside seven coding sessions that are made from
Python's own source, and small talk in ten languages. Hindsight embeds with all-MiniLM-L6-v2, and has no reranker.
"""

import ast
import importlib
import inspect
import json
import re
import time
from itertools import cycle, product
from statistics import mean

import yaml

from bench import recall_corrections
from bench.common import HERE, hsgate, scratch, table, wait_until_embedded
from bench.recall_corrections import CASES as NEW_CASES
from bench.recall_corrections import recall, tuned_and_kept_aside
from testkit.bank import Bank
from testkit.processes import wait_for
from testkit.rig import REAL_EMBEDDINGS, Rig

CASES = yaml.safe_load((HERE / "recall_cases.yaml").read_text())
MODULES = ["argparse", "logging.handlers", "http.client", "smtplib", "tarfile", "configparser", "asyncio.base_events"]


def other_facts():
    for (number, person), statement in product(enumerate(CASES["people"]), CASES["statements"]):
        before, choices, after = re.split(r"[{}]", statement)
        yield f"The user's {person} {before}{choices.split(', ')[number % 5]}{after}"


def coding_turns(module):
    """A session about a module of Python's: a question on each function, a look at its source, and its docstring."""
    source = inspect.getsource(importlib.import_module(module))
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef) and (explanation := ast.get_docstring(node)):
            call = {"type": "tool_use", "name": "Read", "input": {"file_path": f"{module}.py", "offset": node.lineno}}
            output = {"type": "tool_result", "content": "\n".join(source.splitlines()[node.lineno - 1 :][:25])}
            yield [
                {"role": "user", "content": f"What does {node.name} do, and can we simplify it?"},
                {"role": "assistant", "content": [call]},
                {"role": "user", "content": [output]},
                {"role": "assistant", "content": " ".join(explanation.split())},
            ]


def day(conversation, told):
    """Each document's turns. What is `told` is said in passing, all through the chat."""
    documents = {f"session-{number}": list(coding_turns(module)) for number, module in enumerate(MODULES)}
    chat = [
        [{"role": role, "content": turn["text"]}]
        for role, turn in zip(cycle(["user", "assistant"]), (t for each in conversation["sessions"] for t in each))
    ]
    asides = [*told, *CASES["small_talk"]]
    for number, text in enumerate(asides):
        chat.insert(number * len(chat) // len(asides), [{"role": "user", "content": text}])
    return documents | {"chat": chat}


def store(bank, facts):
    bank.configure(retain_extraction_mode="chunks", enable_auto_consolidation=False)  # Each text becomes its own fact.
    items = [{"content": fact, "document_id": f"fact-{number}"} for number, fact in enumerate(facts)]
    for start in range(0, len(items), 40):
        bank.retain(*items[start : start + 40], **{"async": False}).raise_for_status()


def queue(bank, documents):
    for name, turns in documents.items():
        for turn in turns:
            bank.append(name, json.dumps(turn, ensure_ascii=False), context="conversation")


def found(bank, cases, first=None):
    return sum(any(text in result["text"] for result in recall(bank, query)[:first]) for text, query in cases)


def in_long_prompts(long_prompts):
    """Half are the goal of a template, and half an aside in the middle of another request."""
    for number, ((told, aside), prompt) in enumerate(zip(CASES["topics"], cycle(long_prompts))):
        first, _, rest = prompt.partition(". ")
        yield told, CASES["template"].format(aside) if number % 2 else f"{first}. {aside} {rest}"


def measure(direct, gated, prompts):
    facts = [(each["fact"], each["question"]) for each in prompts["facts"]]
    unrelated = [question for _, question in facts] + prompts["long_prompts"] + prompts["fillers"] + CASES["unrelated"]
    topics = list(in_long_prompts(prompts["long_prompts"]))

    def against_direct(first):
        through, alone = found(gated, facts, first), found(direct, facts, first)
        return f"{through / alone:.2f}", f"{through} and {alone} of {len(facts)}"

    def share(hits):
        return f"{mean(hits):.0%}", f"{sum(hits)} of {len(hits)}"

    added = [sum(len(result["text"]) for result in recall(gated, each) if "queued" in result) for each in unrelated]
    return [
        ("The right long-term fact is first, ÷ direct", *against_direct(1)),
        ("It is in the first three, ÷ direct", *against_direct(3)),
        ("Unrelated prompts that get any passage", *share(list(map(bool, added)))),
        ("Characters added to an unrelated prompt, on average", f"{mean(added):.0f}", len(added)),
        ("Facts told today that are in the first three", *share([found(gated, [case], 3) for case in CASES["today"]])),
        ("Today's topic inside a long prompt is found", *share([found(gated, [case]) for case in topics])),
    ]


def seconds_until_found_by_meaning(bank):
    began = time.perf_counter()
    bank.submit("last", told := "I am learning to sail a dinghy.")
    wait_for(lambda: found(bank, [(told, "Do I go boating?")]))
    seconds = time.perf_counter() - began
    bank.document("DELETE", "last").raise_for_status()
    return f"{seconds:.1f}"


def in_other_words(bank, gate, cases):
    """They are told after the rest of the day, and deleted again."""
    queue(bank, {"told": [[{"role": "user", "content": told}] for told, _ in cases]})
    wait_until_embedded(gate)
    hits = [found(bank, [case], 3) for case in cases]
    bank.document("DELETE", "told").raise_for_status()
    return f"{mean(hits):.0%}", f"{sum(hits)} of {len(hits)}"


def in_another_language(bank, gate, language, cases):
    queue(bank, {"told": [[{"role": "user", "content": told}] for told, _ in cases]})
    wait_until_embedded(gate)
    hits = [found(bank, [case], 3) for case in cases]
    bank.document("DELETE", "told").raise_for_status()
    return language, *tuned_and_kept_aside([hits])


def main(prompts, conversation):
    with Rig(env=REAL_EMBEDDINGS, extras=["local-onnx"]) as rig, scratch() as folder, hsgate(folder, rig.url) as gate:
        direct = Bank(rig.http)
        long_term = [*(each["fact"] for each in prompts["facts"]), *other_facts()]
        store(direct, long_term)
        documents = day(conversation, [told for told, _ in CASES["today"] + CASES["topics"]])
        queue(direct.on(gate), documents)
        title = f"{len(long_term)} facts stored, and {len(json.dumps(documents)) / 1000:.0f} KB queued"
        wait_until_embedded(gate)
        gated, of_prompts = direct.on(gate), [(each["told"], each["question"]) for each in prompts["in_other_words"]]
        rows = [
            *measure(direct, gated, prompts),
            ("Told in other words, and in the first three", *in_other_words(gated, gate, of_prompts)),
            ("The same, on harder cases", *in_other_words(gated, gate, CASES["in_other_words"])),
            ("Seconds from a retain until it is found by meaning", seconds_until_found_by_meaning(gated), 1),
        ]
        table(title, ["Measure", "Result", "Cases"], rows)
        heads = ["Tuned on", "Kept aside"]
        rows = [in_another_language(gated, gate, *each) for each in NEW_CASES["nearly_the_same_words"].items()]
        table("Told today in nearly the same words, and in the first three", ["Language", *heads], rows)
        table("A correction comes with what it corrects", ["Told", *heads], recall_corrections.measure(direct, gate))
