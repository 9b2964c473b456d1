"""Queued recall, with real Hindsight as the judge of filters."""

import random

from testkit.bank import SECRET, defense
from testkit.mcp import Mcp
from tests.e2e.conftest import both_releases

TAGS = ["red", "green", "blue"]
WAYS = ["any", "all", "any_strict", "all_strict", "exact"]


def random_group(chance, depth=0):
    kind = chance.choice(["leaf", "leaf", "and", "or", "not"] if depth < 2 else ["leaf"])
    if kind == "leaf":
        return {"tags": chance.sample(TAGS, chance.randrange(3))} | chance.choice([{}, *({"match": w} for w in WAYS)])
    parts = [random_group(chance, depth + 1) for _ in range(2)]
    return {kind: parts[0] if kind == "not" else parts}


@both_releases
def test_tags_select_what_they_select_after_the_drain(gate, bank):
    chance = random.Random(0)
    bank.consolidates_by_itself(False)
    for number in range(40):
        name, tags = f"d{chance.randrange(14)}", chance.sample(TAGS, chance.randrange(4))
        item = {
            "content": f"bees note{number}",
            "document_id": name,
            "update_mode": chance.choice(["append", "replace"]),
        }
        if chance.random() < 0.2:
            bank.document("PATCH", name, json={"tags": tags})
        else:
            bank.retain(
                item | {"tags": tags}, document_tags=chance.choice([None, None, None, ["red"]])
            ).raise_for_status()
    filters = [{"tags": chance.sample(TAGS, chance.randrange(3)), "tags_match": chance.choice(WAYS)} for _ in range(40)]
    filters += [{"tag_groups": [random_group(chance) for _ in range(chance.randrange(1, 3))]} for _ in range(80)]

    def selected(queued):
        replies = (bank.call("POST", "/memories/recall", json={"query": "bees"} | each) for each in filters)
        results = [reply.raise_for_status().json()["results"] for reply in replies]
        assert {result.get("queued", False) for found in results for result in found} == {queued}
        return [{result["document_id"] for result in found} for found in results]

    before = selected(queued=True)
    gate.drain()
    assert before == selected(queued=False)


@both_releases
def test_recall_over_mcp_and_at_every_moment_of_the_drain(server, gate, bank):
    bank.consolidates_by_itself(False)
    bank.submit("d", "Alice keeps bees")
    for mcp, named in ((Mcp(bank), {}), (Mcp(bank, "/mcp"), {"bank_id": bank.name})):
        (passage,) = mcp("recall", query="bees", **named)["results"]
        assert (passage["text"], passage["fact_type"], passage["queued"]) == ("Alice keeps bees", "world", True)
    server.control(delay=0.3)
    gate.admin("flush")
    seen = []
    while not seen or any("queued" in result for result in seen[-1]):
        seen.append(bank.call("POST", "/memories/recall", json={"query": "bees"}).json()["results"])
    assert all(seen) and len(seen) > 1


@both_releases
def test_a_bank_that_redacts_recalls_nothing_that_is_queued(bank):
    bank.submit("d", f"the key is {SECRET}")
    bank.configure(memory_defense=defense("redact"))
    assert bank.call("POST", "/memories/recall", json={"query": "key"}).json()["results"] == []


@both_releases
def test_passages_reach_reflects_prompt(server, bank):
    bank.submit("d", "Alice keeps bees on the roof", tags=["hers"])
    bank.submit("e", "Bob keeps bees in secret", tags=["his"])
    question = {"query": "Who keeps bees?", "context": "the caller's own context", "tags": ["hers"]}
    for reflect in (
        lambda: bank.call("POST", "/reflect", json=question).json(),
        lambda: Mcp(bank)("reflect", **question),
    ):
        server.control(reset=True)
        assert reflect()["text"]
        prompt = server.calls("reflect")[0]["tail"]
        assert [words in prompt for words in ("own context", "on the roof", "in secret")] == [True, True, False]
