"""Recall finds what is still queued."""

import base64
import json
import random

import pytest
import toktok
from twisted.internet.defer import succeed
from twisted.internet.task import deferLater

from hsgate.recall import transcripts
from hsgate.times import iso
from tests.quick.recall.asking import found, recall, shown
from tests.support.harness import Harness, Response


def test_a_passage_is_an_ordinary_result(h):
    h.replace("old", "a stored fact")
    h.flush()
    h.replace("d", "Alice keeps bees", tags=["t"], context="chat", metadata={"k": "v"})
    answer = recall(h, "Who is keeping a bee?", types=["observation"])
    passage, stored = answer.json()["results"]
    assert {key: value for key, value in passage.items() if value} == {
        "id": recall(h, "Alice").json()["results"][0]["id"],
        "text": "2026-06-01 Alice keeps bees",
        "type": "observation",
        "context": "chat",
        "mentioned_at": iso(h.now),
        "document_id": "d",
        "metadata": {"k": "v"},
        "tags": ["t"],
        "queued": True,
    }
    assert stored == {"id": "old", "text": "a stored fact", "document_id": "old", "tags": []}
    assert answer.headers["x-hindsight-gate-queued"] == "1"


@pytest.mark.parametrize("edited", ["updated: 2026-06-02\nThe user is allergic to penicillin", "Etwas ganz anderes."])
def test_facts_stay_until_the_edit_of_their_document_is_delivered(h, edited):
    h.replace("d", stored := "updated: 2026-06-01\nThe user is allergic to penicillin")
    h.flush()
    h.replace("d", edited)
    assert [each["text"] for each in recall(h, "allergies").json()["results"] if "queued" not in each] == [stored]


def test_facts_are_filtered_by_the_tags_that_their_document_will_have(h):
    h.replace("d", "my bees", tags=["public"])
    h.flush()
    h.append("d", "honey", tags=["private"])
    assert recall(h, "bees", tags=["public"]).json()["results"] == []
    assert [each["tags"] for each in recall(h, "bees").json()["results"]] == [["private"]] * 2


@pytest.mark.parametrize(
    ("request_", "settings"),
    [
        ({"query": "wasps"}, {}),
        ({"query": "what is the ..."}, {}),
        ({"tag_groups": [{"tags": ["t"], "resolve": "fuzzy"}]}, {}),
        ({"tag_groups": [{"near": "t"}]}, {}),
        ({"min_scores": {"semantic": 0.5}}, {}),
        ({"max_tokens": 0}, {}),
        ({}, {"recall_queued": False}),
    ],
)
def test_with_nothing_to_add_the_reply_is_hindsights(request_, settings):
    h = Harness(**settings)
    h.replace("d", "what is the matter with the bees", tags=["t"])
    answer = recall(h, **{"query": "bees"} | request_)
    assert (answer.body, "x-hindsight-gate-queued" in answer.headers) == (b'{"results": []}', False)


def test_only_the_present_text_is_found():
    h = Harness(keys={"k", "other"}, drain={"max_attempts": 1})
    h.hindsight.fail_on = "POISON"

    def now():
        return sorted(found(h, "bees", key="k"))

    h.replace("theirs", "their bees", key="other")
    for text in ("first bees", "first bees\nmore bees"):
        h.replace("growing", text, key="k")
        assert now() == [text]
    for name in ("deleted", "cancelled", "POISON", "delivered"):
        accepted = h.replace(name, f"{name} bees", key="k")
        assert f"{name} bees" in now()
        if name == "deleted":
            h.document("DELETE", name, key="k")
        elif name == "cancelled":
            h.bank("DELETE", f"/operations/{accepted.json()['operation_id']}", key="k")
        else:
            h.flush(bank="b", document=name)
        assert now() == ["first bees\nmore bees"]
    h.hindsight.keys = set()
    assert (recall(h, "bees", key="k").status, b"bees" in recall(h, "bees", key="k").body) == (401, False)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("types", [["observation"], ["world", "observation"], None])
def test_what_was_told_is_found_at_every_moment_until_it_is_consolidated_and_after(h, types, fails):
    h.hindsight.delay, h.hindsight.consolidation_delay = 5, 100
    h.hindsight.fail_on = "Existing observations" if fails else None
    h.replace("d", "Alice keeps bees")
    h.admin("flush")
    for second in range(0, 150, 3):
        if second == 51:
            h.restart()
        assert "Alice keeps bees" in shown(h, "bees", types=types), second
        h.run(3)
    (result,) = recall(h, "bees", types=types).json()["results"]
    assert ("unconsolidated" in result) == (fails and types == ["observation"])


def test_a_fact_that_fills_in_heeds_deletes_tags_and_the_budget(h):
    h.hindsight.consolidation_delay = 1e6
    for name in ("hers", "his", "deleted"):
        h.replace(name, f"{name} bees", tags=[name])
    h.flush()
    h.document("DELETE", "deleted")
    assert shown(h, "bees", types=["observation"], tags=["hers", "deleted"]) == ["hers bees"]
    assert len(shown(h, "bees", types=["observation"], max_tokens=3)) == 1


def test_a_patch_and_a_later_append_move_the_wall(h):
    h.append("d", "my bees", tags=["public"])
    assert found(h, "bees", tags=["public"]) == ["my bees"]
    h.document("PATCH", "d", {"tags": ["private"]})
    assert found(h, "bees", tags=["public"]) == []
    h.append("d", "honey", tags=["public"])
    assert found(h, "bees", tags=["public"]) == ["my bees\nhoney"]


def test_a_search_that_fails_does_not_fail_the_recall(h, log, monkeypatch):
    h.replace("d", "my bees")
    monkeypatch.setattr(transcripts, "turns_of", lambda _: 1 / 0)
    assert recall(h, "bees").json() == {"results": []}
    assert [line.split()[0] for line in log if "error" in line] == ["event=search_error"]
    log.clear()
    monkeypatch.undo()
    assert found(h, "bees") == ["my bees"]


@pytest.mark.parametrize("script", ["prose", "chinese", "base64"])
@pytest.mark.parametrize(("stored", "max_tokens"), [(0, 1024), (8, 1024), (60, 1024), (60, 150)])
def test_the_whole_answer_stays_within_max_tokens(h, script, stored, max_tokens):
    chance = random.Random(0)
    line = {
        "prose": lambda: " ".join(chance.choices(["garden", "the", "Xiomara", "backup", "42"], k=40)),
        "chinese": lambda: "".join(chr(chance.randrange(0x4E00, 0x9000)) for _ in range(40)),
        "base64": lambda: base64.b64encode(chance.randbytes(100)).decode(),
    }[script]
    h.replace("queued", "\n".join(f"bees {line()}" for _ in range(200)))
    h.hindsight.banks["b"] = {n: {"original_text": "a stored fact about the garden " * 5} for n in range(stored)}
    results = recall(h, "bees", max_tokens=max_tokens).json()["results"]
    for encoding in ("o200k_base", "cl100k_base"):
        tokens = toktok.batch_count([result["text"] for result in results], encoding)
        queued = sum(count for count, result in zip(tokens, results, strict=True) if "queued" in result)
        assert 0 < queued <= (max_tokens / 3 if stored == 60 else max_tokens)
        assert sum(tokens) <= max_tokens
    if stored < 60:
        assert (sum("queued" not in result for result in results), queued > max_tokens / 3) == (stored, True)


@pytest.mark.parametrize(
    ("filters", "is_shown"),
    [
        ({}, True),
        ({"tags": ["mine"]}, True),
        ({"tags": ["mine"], "tags_match": "exact"}, False),
        ({"tag_groups": [{"not": {"tags": ["theirs"]}}]}, True),
        ({"tag_groups": [{"not": {"tags": ["topic:health"]}}]}, False),
        ({"tag_groups": [{"not": {"tags": ["mood:sad"]}}]}, False),
        ({"tag_groups": [{"not": {"tags": ["place:home"]}}]}, True),
        ({"tag_groups": [{"or": [{"tags": ["topic:health"]}, {"tags": ["mine"]}]}]}, True),
    ],
)
def test_a_passage_is_shown_only_if_no_label_that_extraction_may_add_would_hide_it(h, filters, is_shown):
    h.hindsight.configs["b"] = {
        "entity_labels": [{"key": "Topic", "tag": True}, {"key": "place"}],
        "retain_strategies": {"diary": {"entity_labels": {"attributes": [{"key": "mood", "tag": True}]}}},
    }
    h.replace("d", "my bees", tags=["mine"])
    assert bool(found(h, "bees", **filters)) == is_shown


def test_another_key_cannot_read_a_passage_by_its_id():
    h = Harness(keys={"k", "other"})
    h.replace("d", "my bees", key="k")
    h.replace("e", "wasps", key="other")
    (passage,) = recall(h, "bees", key="k").json()["results"]
    answers = [h.bank("GET", f"/memories/{passage['id']}", key=key) for key in ("k", "other", "wrong")]
    assert [(each.status, b"my bees" in each.body) for each in answers] == [(200, True), (404, False), (401, False)]


def test_an_mcp_call_that_waits_before_hindsight_has_seen_it_gets_headers_and_pings(h):
    def mcp(_):
        return succeed(Response(200, next(replies), {"content-type": ["text/event-stream"]}))

    results = [{"tools": [{"name": "reflect"}]}, {"structuredContent": {"text": "its answer"}}]
    replies = (b"data: %b\r\n\r\n" % json.dumps({"jsonrpc": "2.0", "result": each}).encode() for each in results)
    h.wire.pages["/mcp/b/"] = mcp
    h.replace("d", "my bees")
    h.gate.indexer.load_word_lists = lambda: deferLater(h.clock, 40)
    call = {"name": "reflect", "arguments": {"query": "bees"}}
    answer = h.begin("POST", "/mcp/b/", {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": call})
    assert h.run(2, until=answer.ready)
    h.run(60)
    whole = answer()
    assert (whole.headers["content-type"], whole.body.count(b": ping")) == ("text/event-stream", 2)
    assert b"its answer" in whole.body
