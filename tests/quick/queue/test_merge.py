import base64
import json
import random
from functools import reduce

import pytest
import pytest_twisted
import toktok
from hypothesis import given, settings
from hypothesis import strategies as st

from hsgate.hindsight import tokens
from hsgate.queue.text import appended
from tests.support.fake_hindsight import join
from tests.support.harness import Harness

PIECES = st.sampled_from(["a", "b\n", "[]", '[{"a":"é"}]', '[{"b":1},{"c":2}]', "[1]", '[{"a":1},', '{"z":0}]', " [] "])


def one_by_one(stored, texts):
    return reduce(lambda text, more: join([text, more]) if text else more, texts, stored)


def test_forty_appends_become_one_and_forty_replaces_become_one(h):
    for turn in range(40):
        h.append("chat", f"turn {turn}")
        h.replace("session", f"up to turn {turn}")
    assert h.metric("queue_writes") == 41
    h.flush()
    assert [(item["document_id"], item.get("update_mode")) for item in h.sent] == [
        ("chat", "append"),
        ("session", None),
    ]
    assert h.text("chat") == "\n".join(f"turn {turn}" for turn in range(40))
    assert (h.text("session"), h.metric("coalesced_total")) == ("up to turn 39", 78)


def test_appends_fold_into_a_replace(h):
    h.append("d", "gone")
    h.replace("d", "one", tags=["old"], entities=[{"text": "A"}])
    h.append("d", "two", tags=["new"], metadata={"n": "2"}, entities=[{"text": "A"}, {"text": "B"}])
    h.flush()
    (item,) = h.sent
    assert (item["content"], item["update_mode"], item["tags"], item["metadata"]) == (
        "one\ntwo",
        "replace",
        ["new"],
        {"n": "2"},
    )
    assert item["entities"] == [{"text": "A"}, {"text": "B"}]


@pytest.mark.parametrize(
    "difference",
    [
        {"key": "other"},
        {"strategy": "s"},
        {"context": "c"},
        {"observation_scopes": "per_tag"},
        {"envelope": {"document_tags": ["t"]}},
        {"timestamp": "2026-06-02T00:00:00Z"},
        {"timestamp": "unset"},
        {"novel": 1},
    ],
    ids=str,
)
def test_a_run_ends_where_facts_would_differ(difference):
    h = Harness(keys={"k", "other"})
    h.append("d", "one", key="k")
    h.append("d", "two", **{"key": "k"} | difference)
    h.flush()
    assert [item["content"] for item in h.sent] == ["one", "two"]


@pytest.mark.parametrize(
    ("first", "second", "merges"),
    [
        ("Ida", "Tom", False),
        ("Speaker A", "Speaker B", False),
        ("ida42", "tom7", False),
        ("ida@example.org", "tom@example.org", False),
        ("李明", "王芳", False),
        ("Ida", None, False),
        ("Ida", "Ida", True),
        ("7", "8", True),
        ("7", None, True),
        ("turn 7", "turn 8", True),
        ("2026-06-01T09:59:59.120Z", "2026-06-01T10:00:03+02:00", True),
        ("Mon, 01 Jun 2026 09:59:59 GMT", "Mon, 01 Jun 2026 10:00:03 GMT", True),
        ("12345678-abcd-4123-a123-abc123456789", "0b9f3c1e-77de-4f0a-9c55-1d2e3f4a5b6c", True),
        ("msg_01XFDUDYJgAACzvnptvVoYEL", "msg_01Aq9w938a90dw8q", True),
        ("agent:main:telegram:123", "agent:main:telegram:456", True),
        ("abc1234", "9fe02d1", True),
    ],
)
def test_appends_stay_apart_if_their_metadata_differ_in_words(h, first, second, merges):
    for value in (first, second):
        h.append("d", "text", metadata={"source": "chat"} | ({"value": value} if value else {}))
    h.flush()
    assert [item["metadata"].get("value") for item in h.sent] == [first, second][merges:]


def test_writes_without_an_id_never_merge_and_a_batch_of_them_stays_whole(h):
    h.replace(None, "one")
    h.replace(None, "two")
    h.bank("POST", "/memories", {"items": [{"content": "three"}, {"content": "four"}]})
    h.flush()
    assert [doc["original_text"] for doc in h.hindsight.banks["b"].values()] == ["one", "two", "three\nfour"]


def test_an_oversized_append_goes_as_a_replace_with_the_whole_text(h):
    h.append("d", "one")
    h.append("d", "x" * 53_000)
    h.flush()
    assert [item["update_mode"] for item in h.sent] == ["append", "replace", "replace"]
    assert h.text("d") == "one\n" + "x" * 53_000


@given(st.none() | PIECES, st.lists(PIECES, min_size=1, max_size=6))
def test_joining_many_at_once_equals_joining_one_by_one(stored, texts):
    assert appended(stored, texts) == one_by_one(stored, texts)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(["append"] * 4 + ["replace", "flush"]), PIECES), max_size=10))
def test_the_stored_text_is_what_separate_requests_would_leave(steps):
    h, expected = Harness(drain={"max_append_tokens": 8, "spacing_seconds": 0}), None
    for action, text in steps:
        if action == "flush":
            h.flush()
        else:
            h.replace("d", text, update_mode=action)
            expected = one_by_one(expected if action == "append" else None, [text])
        assert h.document("GET", "d").json().get("original_text") == expected
    h.flush()
    assert h.text("d") == expected


@pytest.mark.parametrize("script", ["chinese", "base64", "json"])
@pytest_twisted.ensureDeferred
async def test_the_token_limit_holds_in_any_script(script):
    chance = random.Random(1)
    make = {
        "chinese": lambda: "".join(chr(chance.randrange(0x4E00, 0x9000)) for _ in range(300)),
        "base64": lambda: base64.b64encode(chance.randbytes(600)).decode(),
        "json": lambda: json.dumps([{"n": chance.random()} for _ in range(40)], separators=(",", ":")),
    }[script]
    texts = [make() for _ in range(60)]

    def most_tokens(count):
        text = one_by_one(None, texts[:count])
        return max(toktok.batch_count([text], encoding)[0] for encoding in ("o200k_base", "cl100k_base"))

    fitting = await tokens.count_within_limit(texts, False, 10_000)
    assert most_tokens(fitting) <= 10_000 < most_tokens(fitting + 1)
