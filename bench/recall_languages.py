"""Recall of queued text in other languages. MULTILINGUAL_MODEL names a folder to use instead of fetching that model."""

import os

from bench.common import hsgate, table, wait_until_embedded
from bench.recall_corrections import CASES, recall, tuned_and_kept_aside, turns
from hsgate.recall.model_files import MULTILINGUAL
from testkit.bank import Bank
from testkit.processes import resident_mb, wait_for


def bank_for(gate, language):
    """A bank in which every case of that language is queued, each as a conversation."""
    bank = Bank(gate.http)
    cases = [case for kind in ("nearly_the_same_words", "in_other_words") for case in CASES[kind].get(language, ())]
    for number, (told, _) in enumerate(cases):
        bank.append(f"chat {number}", turns(told, "Ok."))
    wait_until_embedded(gate)
    return bank


def hits(bank, cases):
    return [any(told in each["text"] for each in recall(bank, question)[:3]) for told, question in cases]


def rows(gate, model):
    wait_for(lambda: gate.admin("status")["searchable"]["by_meaning"], 300)
    for language in ("German", "Russian", "Spanish", "Chinese"):
        bank, row = bank_for(gate, language), [model, language]
        for kind in ("nearly_the_same_words", "in_other_words"):
            cases = CASES[kind].get(language)
            row.append("; ".join(tuned_and_kept_aside([hits(bank, cases)])) if cases else "")
        unrelated = [bool(recall(bank, question)) for question in CASES["unrelated"].get(language, ())]
        yield *row, f"{sum(unrelated)} of {len(unrelated)}" if unrelated else "", f"{resident_mb(gate.process.pid):.0f}"


def main(rig, folder):
    found = []
    for model, settings in {
        "Default": {},
        "Multilingual": {"embedding_model": os.environ.get("MULTILINGUAL_MODEL", MULTILINGUAL)},
    }.items():
        with hsgate(folder / model, rig.url, **settings) as gate:
            found += rows(gate, model)
    heads = ["Model", "Language", "Nearly the same words", "Other words", "Unrelated that get a passage", "Memory, MB"]
    table("In the first three: tuned on; kept aside", heads, found)
