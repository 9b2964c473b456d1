"""Whether a correction comes back with what it corrects. `recall_harm.py` runs this in its bank, beside its day."""

import json
from itertools import cycle

import yaml

from bench.common import HERE, wait_until_embedded

CASES = yaml.safe_load((HERE / "recall_new_cases.yaml").read_text())


def recall(bank, query):
    return bank.call("POST", "/memories/recall", json={"query": query, "max_tokens": 1024}).json()["results"]


def turns(*texts):
    return json.dumps([{"role": role, "content": text} for role, text in zip(cycle(["user", "assistant"]), texts)])


def tuned_and_kept_aside(lists):
    """One cell for the cases that the thresholds were chosen on, and one for every third case of each list."""
    groups = [
        [hit for hits in lists for at, hit in enumerate(hits) if (at % 3 == 2) == aside] for aside in (False, True)
    ]
    return [f"{sum(group)} of {len(group)}" for group in groups]


def tell(direct, gated, kind, name, first, correction):
    match kind:
        case "in the next turn":
            gated.append(name, turns(first, "Noted."))
            gated.append(name, turns(correction, "Updated."))
        case "in a later conversation":
            gated.append(name, turns(first, "Noted.", "Thanks, that is all.", "Bye."))
            gated.append(f"{name} again", turns("Hello again.", "Hello.", correction, "Updated."))
        case "when the first is stored":
            direct.retain({"content": first, "document_id": f"{name} before"}, **{"async": False}).raise_for_status()
            gated.append(name, turns(correction, "Updated."))
        case "in the next note":
            gated.retain({"content": first}).raise_for_status()
            gated.retain({"content": correction}).raise_for_status()


def measure(direct, gate):
    gated, hits = direct.on(gate), {}
    for number, (kind, cases) in enumerate(CASES["corrections"].items()):
        for at, (first, correction, _) in enumerate(cases):
            tell(direct, gated, kind, f"case {number}.{at}", first, correction)
    wait_until_embedded(gate)
    for kind, cases in CASES["corrections"].items():
        shown = ["\n".join(each["text"] for each in recall(gated, question)) for *_, question in cases]
        hits[kind] = [
            first in text and correction in text for (first, correction, _), text in zip(cases, shown, strict=True)
        ]
    return [
        *([kind, *tuned_and_kept_aside([own])] for kind, own in hits.items()),
        ["All", *tuned_and_kept_aside(hits.values())],
    ]
