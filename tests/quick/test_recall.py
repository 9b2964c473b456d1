"""Recall finds what is still queued."""

import base64
import json
import random

import pytest
import toktok
from hypothesis import given
from hypothesis import strategies as st

from hsgate.core.passages import lines_of
from hsgate.core.times import iso
from hsgate.store import search
from tests.support.harness import Harness


def recall(h, query, key=None, **request):
    return h.bank("POST", "/memories/recall", {"query": query, **request}, key=key)


def found(h, query, **request):
    return [result["text"] for result in recall(h, query, **request).json()["results"] if result.get("queued")]


def test_a_passage_is_an_ordinary_result_that_comes_first(h):
    h.replace("old", "a stored fact")
    h.flush()
    h.replace("d", "Alice keeps bees", tags=["t"], context="chat", metadata={"k": "v"})
    answer = recall(h, "Who is keeping a bee?", types=["observation"])
    passage, stored = answer.json()["results"]
    assert {key: value for key, value in passage.items() if value} == {
        "id": recall(h, "Alice").json()["results"][0]["id"],
        "text": "Alice keeps bees",
        "type": "observation",
        "context": "chat",
        "mentioned_at": iso(h.now),
        "document_id": "d",
        "metadata": {"k": "v"},
        "tags": ["t"],
        "queued": True,
    }
    assert (stored, answer.headers["x-hindsight-gate-queued"]) == ({"text": "a stored fact"}, "1")


@pytest.mark.parametrize(
    ("request_", "settings"),
    [
        ({"query": "wasps"}, {}),
        ({"query": "what is the"}, {}),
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


TURNS = [
    {"role": "user", "content": 'I keep "bees"\nin Köln'},
    {"role": "assistant", "content": [{"type": "text", "text": "Good"}]},
]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(TURNS),
        json.dumps([TURNS]),
        "\n".join(map(json.dumps, TURNS)),
        json.dumps({"messages": TURNS}, indent=2),
    ],
)
def test_a_conversation_reads_as_prose(text):
    assert list(lines_of(text)) == ['user: I keep "bees"', "user: in Köln", "assistant: Good"]


@given(
    st.text()
    | st.recursive(st.text(), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)).map(json.dumps)
)
def test_any_text_gives_lines_that_fit_a_passage(text):
    assert all(0 < len(line.encode().decode()) <= 600 for line in lines_of(text * 3 + "\n" + text))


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


def test_a_patch_and_a_later_append_move_the_wall(h):
    h.append("d", "bees", tags=["public"])
    assert found(h, "bees", tags=["public"]) == ["bees"]
    h.document("PATCH", "d", {"tags": ["private"]})
    assert found(h, "bees", tags=["public"]) == []
    h.append("d", "honey", tags=["public"])
    assert found(h, "bees", tags=["public"]) == ["bees\nhoney"]


def test_a_search_that_fails_does_not_fail_the_recall(h, log, monkeypatch):
    h.replace("d", "bees")
    monkeypatch.setattr(search, "lines_of", lambda _: 1 / 0)
    assert recall(h, "bees").json() == {"results": []}
    assert [line.split()[0] for line in log if "error" in line] == ["event=search_error"]
    log.clear()
    monkeypatch.undo()
    assert found(h, "bees") == ["bees"]


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("Alice keeps bees", 'NOT "bees* OR (col:x) NEAR/3 ^ -{a b} \\ \x00 \ud800'),
        ("Alice keeps bees", "Please help with the following task. " * 21 + "Who has bees?"),
        ("我姐姐在屋顶上养蜜蜂。", "谁养蜜蜂"),
        ("私は猫が好きです", "猫"),
        ("พี่สาวเลี้ยงผึ้งบนหลังคา", "ใครเลี้ยงผึ้ง"),
        ("언니는 지붕에서 꿀벌을 키웁니다", "꿀벌"),
        ("मेरी बहन मधुमक्खी पालती है", "मधुमक्खी"),
        ("Café in Köln", "koln"),
    ],
)
def test_any_query_is_text_in_any_script(h, text, query):
    h.replace("d", text)
    h.replace("e", "something else, 别的东西")
    assert found(h, query) == [text]


@pytest.mark.parametrize("script", ["prose", "chinese", "base64"])
@pytest.mark.parametrize(("stored", "max_tokens"), [(0, 1024), (8, 1024), (60, 1024), (60, 90)])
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


def test_the_newest_text_is_searchable_and_status_says_when_there_is_more(h, monkeypatch):
    monkeypatch.setattr(search, "SEARCHABLE_BYTES", 1000)
    for number in range(20):
        h.replace(f"d{number}", f"bees {number} " + "x" * 100)
        assert f"bees {number} " in str(found(h, str(number)))
    assert sorted(int(text.split()[1]) for text in found(h, "bees")) == [14, 15, 16, 17, 18, 19]
    assert h.admin("status")["searchable"]["exceeded"]
