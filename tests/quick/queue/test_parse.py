import json
import uuid
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hsgate.bank import overlay
from hsgate.errors import GateError
from hsgate.hindsight.capabilities import Capabilities
from hsgate.queue import intake, merge, parse
from hsgate.queue.model import Caller, Write
from tests.support.bodies import ACCEPTED, REFUSED
from tests.support.harness import Harness


@pytest.mark.parametrize(("body", "status"), [*REFUSED, *((body, 200) for body in ACCEPTED)], ids=lambda v: str(v)[:60])
def test_it_answers_as_hindsight_does(h, body, status):
    answer = h.bank("POST", "/memories", body)
    assert answer.status == status
    if status != 200:
        assert isinstance(answer.json()["detail"], list if status == 422 else str)
        assert h.metric("queue_writes") == 0


def test_a_large_text_is_stored_as_a_small_one_is(h, monkeypatch):
    def stored(document):
        h.replace(document, 'A "quoted"\nline of é and 🐝. ' * 50, timestamp="2026-01-01T00:00:00", context="")
        return h.disk.db.execute("SELECT body FROM bodies ORDER BY seq DESC").fetchone()[0]

    whole = stored("one")
    for module in (parse, intake):
        monkeypatch.setattr(module, "LARGE_BODY", 7)
    assert stored("two") == whole.replace(b'"one"', b'"two"')


def test_a_body_must_say_that_it_is_json(h):
    assert h.replace("d", "text", headers={"Content-Type": "text/plain"}).status == 422
    assert h.replace("d", "text", headers={"Content-Type": "application/json; charset=utf-8"}).status == 200


@pytest.mark.parametrize("asynchronous", [True, False])
def test_the_answer_is_complete_and_comes_with_hindsight_down(h, asynchronous):
    h.wire.down = True
    answer = h.replace("d", "text", envelope={"async": asynchronous})
    body = answer.json()
    assert uuid.UUID(body["operation_id"])
    assert (body["success"], body["bank_id"], body["items_count"], body["async"]) == (True, "b", 1, asynchronous)
    assert answer.headers["x-hindsight-gate"] == "queued"


def test_unknown_fields_are_kept_and_the_arrival_is_stamped(h):
    h.replace("d", "text", novel={"a": [1]}, envelope={"extra": 1})
    h.replace("e", "text", timestamp="unset")
    h.flush()
    assert h.hindsight.retains[0][2]["extra"] == 1
    assert h.sent[0] == {
        "content": "text",
        "document_id": "d",
        "novel": {"a": [1]},
        "timestamp": "2026-06-01T12:00:00+00:00",
    }
    assert h.sent[1]["timestamp"] == "unset"


def test_nul_and_lone_surrogates_are_dropped_everywhere(h):
    h.replace("d\x00", "a\x00b\ud800c", tags=["t\udfff"], metadata={"k\x00": "v\ud800"})
    h.replace("blank", "\x00 ")
    h.flush()
    assert (h.text("d"), h.sent[0]["tags"], h.sent[0]["metadata"], h.text("blank")) == ("abc", ["t"], {"k": "v"}, " ")


def test_an_old_hindsight_is_not_promised_what_it_would_refuse(h):
    h.hindsight.version = "0.8.6"
    h.ask("GET", "/version")
    assert h.bank("POST", "/memories", {"items": [{"content": "a", "document_id": "d"}] * 2}).status == 400
    assert h.replace("d", [{"type": "text", "text": "a"}]).status == 422


def test_each_limit_refuses():
    h = Harness(
        limits={"retain_body_bytes": "300kB", "passthrough_body_bytes": 10, "retain_items": 2, "queue_bytes": "1MB"}
    )
    assert h.replace("d", "x" * 300_000).status == 413
    assert h.bank("POST", "/reflect", {"query": "too long"}).status == 413
    assert h.bank("POST", "/memories", {"items": [{"content": "a"}] * 3}).status == 413
    for depth in (70, 100_000):
        deep = b'{"items": [{"content": "a", "x": %b%b}]}' % (b"[" * depth, b"]" * depth)
        assert h.bank("POST", "/memories", deep).json()["detail"][0]["type"] == "too_deep"
    answers = [h.replace(f"d{n}", "x" * 260_000) for n in range(4)]
    assert [answer.status for answer in answers] == [200, 200, 200, 503]
    assert answers[-1].headers["retry-after"] == "60"


def test_a_small_body_cannot_swell_in_memory_or_on_disk():
    h = Harness(limits={"retain_body_bytes": "4.9MB"})
    assert h.replace("d", "text", tiny=[[]] * 600_000).status == 413
    assert h.replace("d", "text", metadata={f"{n:x}": "" for n in range(340_000)}).status == 413
    assert h.replace("d", "[{," * 600_000).status == 200
    items = [{"content": "a", "document_id": str(number)} for number in range(100)]
    assert h.bank("POST", "/memories", {"items": items, "document_tags": ["t" * 100_000]}).status == 413
    assert h.replace("d" * 5000, "text").status == 422


TEXT = st.text(st.characters() | st.sampled_from("\x00\ud800\x1c "), max_size=5)
ANY = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)
IMAGE = {"type": "image", "source": {"media_type": "image/png", "data": "aGk="}}
PLAUSIBLE = {
    "timestamp": st.sampled_from(["", "UNSET", "2024-01-15", "2024-01-15\x0010:30", "9998-12-31T23:59-23:59"]),
    "document_id": st.sampled_from(["", "a", "a\x00", "\x00"]),
    "update_mode": st.sampled_from(["append", "replace"]),
    "update\x00_mode": TEXT,
    "tags": TEXT | st.lists(TEXT, max_size=2) | st.just('["\\ud800"]'),
    "metadata": st.dictionaries(TEXT, TEXT, max_size=2),
    "entities": st.lists(st.fixed_dictionaries({"text": TEXT}, optional={"type": TEXT, "te\x00xt": ANY}), max_size=2),
    "strategy": TEXT,
}
CONTENT = TEXT | st.lists(st.just(IMAGE) | st.fixed_dictionaries({"type": st.just("text"), "text": TEXT}), max_size=3)
ITEM = st.fixed_dictionaries({"content": CONTENT}, optional=PLAUSIBLE)
SPOILT = st.builds(lambda item, key, value: item | {key: value}, ITEM, st.sampled_from([*PLAUSIBLE, "content"]), ANY)
REQUEST = st.fixed_dictionaries(
    {"items": st.lists(ITEM | SPOILT, max_size=3)},
    optional={"async": st.booleans() | ANY, "document_tags": st.lists(TEXT, max_size=2), "operation_id": ANY, "x": ANY},
)


@given(REQUEST.map(lambda request: json.dumps(request).encode()) | st.binary())
def test_whatever_is_admitted_can_be_shown_and_sent(body):
    with suppress(GateError):
        for new in parse.parse_retain(
            body, "application/json", parse.ParseRules(64, 100, 1 << 20), 0, lambda: str(uuid.uuid4())
        ).writes:
            write = Write(1, "b", new.document, Caller.of([]), new.kind, new.mode, json.loads(new.body), 0)
            shown = overlay.document_after(None, [write], None, Capabilities())
            sent = merge.compose(merge.first_run([write], None), None)
            assert sent.fingerprint.digest_after == shown["content_hash"]
