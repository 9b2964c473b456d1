"""Queued recall, with real Hindsight as the judge of filters."""

import random
import signal
from urllib.parse import quote

import pytest

from testkit.bank import SECRET, Bank, defense
from testkit.mcp import Mcp
from testkit.processes import GateProcess, wait_for
from tests.e2e.conftest import each_release

TAGS = ["red", "green", "blue"]
WAYS = ["any", "all", "any_strict", "all_strict", "exact"]


def random_group(chance, depth=0):
    kind = chance.choice(["leaf", "leaf", "and", "or", "not"] if depth < 2 else ["leaf"])
    if kind == "leaf":
        return {"tags": chance.sample(TAGS, chance.randrange(3))} | chance.choice([{}, *({"match": w} for w in WAYS)])
    parts = [random_group(chance, depth + 1) for _ in range(2)]
    return {kind: parts[0] if kind == "not" else parts}


@each_release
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


@each_release
def test_recall_over_mcp_and_at_every_moment_of_the_drain(server, gate, bank):
    bank.consolidates_by_itself(False)
    bank.submit("d", "Alice keeps bees")
    for mcp, named in ((Mcp(bank), {}), (Mcp(bank, "/mcp"), {"bank_id": bank.name})):
        (passage,) = mcp("recall", query="bees", **named)["results"]
        assert (passage["text"][11:], passage["fact_type"], passage["queued"]) == ("Alice keeps bees", "world", True)
    server.control(delay=0.3)
    gate.admin("flush")
    seen = []
    while not seen or any("queued" in result for result in seen[-1]):
        seen.append(bank.call("POST", "/memories/recall", json={"query": "bees"}).json()["results"])
    assert all(seen) and len(seen) > 1


@each_release
def test_a_recall_for_observations_finds_what_was_told_until_it_is_consolidated(server, gate, bank):
    def told(ask):
        return [(each.get("queued"), each.get("unconsolidated")) for each in ask()["results"] if "bees" in each["text"]]

    def over_rest():
        return bank.call("POST", "/memories/recall", json=question).json()

    question = {"query": "Who keeps bees?", "types": ["observation"]}
    server.control(delay=600)
    bank.submit("d", "Alice keeps bees")
    gate.admin("flush")
    wait_for(lambda: server.calls("extraction"))
    server.control(finish=True)
    while gate.metric("queue_depth") or not server.calls("consolidation"):
        assert told(over_rest)
    gate.stop(signal.SIGKILL)
    gate.start()
    assert told(over_rest) == told(lambda: Mcp(bank)("recall", **question)) == [(None, True)]
    bank.document("DELETE", "d").raise_for_status()
    assert told(over_rest) == []
    server.control(delay=0, finish=True)


def test_a_new_gate_fetches_its_model_and_finds_queued_text_by_meaning(server, tmp_path):
    (home := tmp_path / "home").mkdir()
    gate = GateProcess(tmp_path, server.url, {"HOME": str(home), "XDG_CACHE_HOME": str(home)})
    del gate.settings["embedding_model"]
    gate.configure()
    with gate:
        (bank := Bank(gate.http)).call("PUT", json={})
        bank.submit("d", "I am allergic to penicillin.")
        wait_for(lambda: gate.admin("status")["searchable"]["by_meaning"], 300)
        question = {"query": "Do I have any allergies?"}
        (passage,) = wait_for(lambda: bank.call("POST", "/memories/recall", json=question).json()["results"])
    assert (passage["text"][11:], server.calls()) == ("I am allergic to penicillin.", [])
    assert list(home.iterdir()) == []  # A runtime that sends telemetry keeps its device id there.


@pytest.mark.parametrize(
    ("name", "why"), [("/no/such/folder", "its folder has no"), ("own/model", "cannot be fetched")]
)
def test_without_its_model_a_gate_recalls_by_words_and_says_so(server, tmp_path, name, why):
    env = {"HF_ENDPOINT": server.model_url}
    with GateProcess(tmp_path, server.url, env, embedding_model=name) as gate:
        wait_for(lambda: "no_embedding_model" in gate.log)
        (bank := Bank(gate.http)).call("PUT", json={})
        bank.submit("d", "Alice keeps bees")
        assert bank.call("POST", "/memories/recall", json={"query": "bees"}).json()["results"][0]["queued"]
        assert why in " ".join(gate.cli("status").stdout.split())


@each_release
def test_a_bank_that_redacts_recalls_nothing_that_is_queued(bank):
    bank.configure(memory_defense=defense("redact"))
    bank.submit("d", f"the key is {SECRET}")
    assert bank.call("POST", "/memories/recall", json={"query": "key"}).json()["results"] == []


@each_release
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


def recalled(bank, query, **request):
    answer = bank.call("POST", "/memories/recall", json={"query": query, **request}).raise_for_status().json()
    facts = [result["text"] for result in answer["results"] if "queued" not in result]
    return sorted(sentence for fact in facts for sentence in (CODE, RED, BEES) if sentence in fact)


def deliver(gate, bank, **documents):
    """The stand-in model extracts one fact from each paragraph."""
    bank.configure(retain_chunk_size=40, enable_auto_consolidation=False)
    for name, text in documents.items():
        bank.submit(name, text, tags=["shared"])
    gate.drain()


CODE, RED, BEES = "The door code is 4711 for now.", "The door was painted red in May.", "The bees are behind the door."


@each_release
def test_facts_stay_until_an_edit_is_delivered_and_a_delete_forgets_at_once(gate, bank):
    deliver(gate, bank, note=f"{CODE}\n\n{RED}", other=BEES)
    bank.submit("note", RED, tags=["shared"])
    bank.submit("other", "Something else.", tags=["shared"])
    assert recalled(bank, "door") == [BEES, CODE, RED]
    bank.document("DELETE", "other").raise_for_status()
    assert recalled(bank, "door") == [CODE, RED]
    gate.drain()
    assert recalled(bank, "door") == [RED]


@each_release
def test_stored_facts_are_filtered_by_the_tags_that_they_will_have(gate, bank):
    deliver(gate, bank, replaced=CODE, appended=RED, untouched=BEES)
    bank.submit("replaced", CODE, tags=["alice-only"])
    bank.append("appended", "More", tags=["alice-only"])
    filters = [{"tags": ["shared"], "tags_match": "any_strict"}, {"tag_groups": [{"not": {"tags": ["alice-only"]}}]}]
    assert [recalled(bank, "door", **each) for each in filters] == [[BEES], [BEES]]
    with_chunks = bank.call("POST", "/memories/recall", json={"query": "door", "include": {"chunks": {}}} | filters[0])
    assert ("4711" in with_chunks.text, len(with_chunks.json()["chunks"])) == (False, 1)
    unfiltered = bank.call("POST", "/memories/recall", json={"query": "door"}).json()["results"]
    tags = {result["document_id"]: result["tags"] for result in unfiltered}
    assert tags == {"replaced": ["alice-only"], "appended": ["alice-only"], "untouched": ["shared"]}
    gate.drain()
    assert [recalled(bank, "door", **each) for each in filters] == [[BEES], [BEES]]


@each_release
def test_a_passages_id_gives_the_passage_or_says_how_to_forget_it(gate, bank):
    bank.submit("Home/bees.md", "Alice keeps bees")
    (passage,) = bank.call("POST", "/memories/recall", json={"query": "Alice"}).json()["results"]
    path, single, multi = f"/memories/{quote(passage['id'])}", Mcp(bank), Mcp(bank, "/mcp", x_bank_id=bank.name)
    got = [bank.call("GET", path).json(), *(mcp("get_memory", memory_id=passage["id"]) for mcp in (single, multi))]
    assert [(each["text"][11:], each["document_id"]) for each in got] == [("Alice keeps bees", "Home/bees.md")] * 3

    def errors():
        replies = [
            bank.call("PATCH", path, json={"state": "invalidated"}),
            bank.call("DELETE", f"{path}/observations"),
            bank.call("GET", f"{path}/history"),
        ]
        assert [reply.status_code for reply in replies] == [409] * 3
        return [*(reply.text for reply in replies), single("invalidate_memory", memory_id=passage["id"])]

    said = errors()
    assert gate.admin("tally")["writes"] == 1
    gate.drain()
    said += [*errors(), bank.call("GET", path).text, single("get_memory", memory_id=passage["id"])]
    assert [text for text in said if "'Home/bees.md'. To forget it, delete that document" not in text] == []


@each_release
def test_a_correction_is_recalled_before_and_after_its_statement_is_delivered_and_by_its_day(gate, bank):
    def shown(query, **request):
        results = bank.call("POST", "/memories/recall", json={"query": query, **request}).json()["results"]
        return "\n".join(each["text"] for each in results)

    tuesday, when = "The budget meeting with Priya is on Tuesday.", "When is the budget meeting with Priya?"
    bank.configure(retain_extraction_mode="chunks")  # So that the stored fact has the text's own words.
    bank.append("chat", f"User: {tuesday}\nAssistant: Noted.", timestamp="2026-05-04T09:00:00Z")
    bank.append("chat", "User: No, sorry, it moved to Thursday.", timestamp="2026-05-04T09:01:00Z")
    passage = f"2026-05-04 user: {tuesday}\nassistant: Noted.\nuser: No, sorry, it moved to Thursday."
    assert shown(when) == shown("What did we do yesterday?", query_timestamp="2026-05-05T12:00:00") == passage
    gate.drain()
    bank.submit("later", "The meeting is on Friday after all.")
    assert [day in shown(when) for day in ("Tuesday", "Friday")] == [True, True], shown(when)


def streamed(mcp, tool, **arguments):
    """The reply to a call, with its body yet to be read."""
    message = {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}
    return mcp.http.stream("POST", mcp.path, json=message, headers=mcp.headers)


def test_an_mcp_reflect_with_a_passage_has_its_headers_and_pings_while_the_model_works(server, bank):
    bank.submit("d", "Alice keeps bees on the roof")
    server.control(delay=17)
    with streamed(Mcp(bank), "reflect", query="Who keeps bees?") as reply:
        lines = reply.iter_lines()
        assert next(lines).startswith(": ping")
        (call,) = server.calls("reflect")
        assert (call["end"], "on the roof" in call["tail"]) == (None, True)
        server.control(delay=0)
        assert "An answer" in "".join(lines)


def test_an_mcp_call_that_waits_for_a_delivery_streams_meanwhile(server, gate, bank):
    bank.consolidates_by_itself(False)
    bank.upload(b"Alice keeps bees", document_id="d").raise_for_status()
    server.control(delay=17)
    with streamed(Mcp(bank), "get_document", document_id="d") as reply:
        assert reply.headers["content-type"] == "text/event-stream"
        assert [call for call in server.calls() if call["end"]] == []
        lines = reply.iter_lines()
        assert (next(lines), [call["end"] for call in server.calls("extraction")]) == (": ping", [None])
        assert "Alice keeps bees" in "".join(lines)
