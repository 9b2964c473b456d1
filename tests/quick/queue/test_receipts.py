"""Replays, and how long an id is kept."""

import uuid

import pytest

from tests.support.harness import ALWAYS, HOUR, Harness

SLOW = {"op_poll_interval_seconds": 10, "poll_interval_seconds": 60, "settle_seconds": 0}


@pytest.fixture
def h():
    return Harness(windows=ALWAYS, drain=SLOW)


def test_a_replay_adds_nothing_at_any_time():
    h = Harness()
    chosen = {"operation_id": str(uuid.uuid4())}
    for then in (lambda: h.append("d", "two"), h.flush, h.restart, h.flush):
        assert h.append("d", "one", envelope=chosen).json()["operation_id"] == chosen["operation_id"]
        then()
    assert h.text("d") == "one\ntwo"
    assert h.append("d", "one", bank="other", envelope=chosen).status == 409


def test_a_replay_of_what_went_to_hindsight_before_the_swap_adds_nothing(h):
    body = {"items": [{"content": "once", "document_id": "d", "update_mode": "append"}], "async": True}
    h.hindsight.start("b", "batch_retain", 0, body, chosen := str(uuid.uuid4()))
    assert h.bank("POST", "/memories", body | {"operation_id": chosen}).status == 200
    h.run(60)
    assert h.text("d") == "once"


def test_a_synchronous_retain_that_reuses_an_id_for_new_content_is_kept(h):
    envelope = {"operation_id": str(uuid.uuid4()), "async": False}
    for text in ("one", "two", "two"):
        h.append("d", text, envelope=envelope)
    h.run(60)
    assert h.text("d") == "one\ntwo"


def test_receipts_last_a_week_and_beyond_that_until_there_are_too_many():
    h = Harness(limits={"queue_bytes": 100 * 4096})
    first, second = h.replace("d", "text"), h.replace("d", "text")
    for _ in range(99):
        h.replace("d", "text")
    h.flush()
    h.skip_to(h.now + 6.9 * 24 * HOUR)
    assert h.status_of(first) == "completed"
    h.skip_to(h.now + 50 * 24 * HOUR)
    assert [h.status_of(first), h.status_of(second)] == ["not_found", "completed"]
