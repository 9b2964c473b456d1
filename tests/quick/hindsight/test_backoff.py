"""Leaving Hindsight alone after it has failed, and no longer than that."""

from itertools import pairwise

import pytest
from twisted.internet.defer import fail
from twisted.internet.error import ConnectionLost

from hsgate.drain import operations
from tests.support.harness import ALWAYS, HOUR, Harness, answer_with


def drop(_):
    return fail(ConnectionLost())


def verdict(h):
    return h.admin("status")["verdict"]["code"]


def submits(h):
    return sum(method == "POST" and target.endswith("/memories") for method, target, _ in h.wire.requests)


@pytest.mark.parametrize("failing", ["Hindsight", "its model"])
def test_each_failure_in_a_row_doubles_the_wait(failing):
    h, tries = Harness(windows=ALWAYS, drain={"batch_seconds": 0, "spacing_seconds": 0}), []
    h.hindsight.fail_on, h.hindsight.fail_status, h.hindsight.max_retries = " ", 503, 0

    def meddle(method, target, _):
        if method == "POST" and target.endswith("/memories"):
            tries.append(h.now)
            return answer_with(503, {"detail": "busy"})() if failing == "Hindsight" else None
        return None

    h.wire.meddle = meddle
    for name in "abcdefghij":
        h.replace(name, "text")
    h.run(200)
    assert [round(later - at) for at, later in pairwise(tries)] == [1, 2, 4, 8, 16, 32, 60, 60]


def test_a_dropped_last_poll_of_the_night_leaves_no_outage(h):
    h.replace("d", "text")
    h.on_next("GET", "/operations", drop)
    h.flush()
    h.replace("for tomorrow", "text")
    assert (h.wire.meddle, verdict(h)) == (None, "healthy")


def test_a_failure_that_the_drain_has_no_cause_to_try_again_is_forgotten():
    h = Harness(windows=[{"start": "11:00", "end": "12:01"}])
    h.run(59.5)
    h.on_next("POST", "/memories", answer_with(503, {"detail": "busy"}))
    h.replace("d", "text")
    h.run(0.1)
    assert h.admin("status")["verdict"]["code"] == "outage"
    h.run(200)
    assert (verdict(h), h.text("d")) == ("healthy", None)


def test_blips_that_are_far_apart_do_not_end_a_flush(h):
    h.hindsight.delay = 1000
    h.replace("first", "text")
    h.replace("second", "text")
    h.admin("flush")
    for _ in range(8):
        h.run(100)
        h.on_next("GET", "-child", drop)
    h.run(1500)
    assert h.text("second") == "text"


def test_requests_that_wait_for_a_delivery_do_not_overrule_retry_after():
    h = Harness(windows=ALWAYS)
    h.on_next("POST", "/memories", answer_with(429, {"detail": "later"}, {"retry-after": ["3600"]}))
    h.replace("d", "text")
    h.run(5)
    assert [h.bank("POST", "/transfer/export").status for _ in range(5)] == [503] * 5
    assert submits(h) == 1
    h.run(HOUR)
    assert h.text("d") == "text"


def test_a_fault_in_the_gates_own_code_is_named_as_that(monkeypatch, log):
    h = Harness(windows=ALWAYS)
    monkeypatch.setattr(operations, "first_writes", lambda *_: 1 / 0)
    h.replace("d", "text")
    h.run(10)
    assert [problem["code"] for problem in h.admin("status")["problems"]] == ["gate_error"]
    monkeypatch.undo()
    log.clear()
    h.run(60)
    h.admin("pause", seconds=60)
    h.replace("e", "text")
    assert (h.text("d"), verdict(h)) == ("text", "healthy")


@pytest.mark.parametrize("status", [404, 422, 429, 500])
def test_a_bank_that_hindsight_will_not_answer_for_fails_no_other_banks_requests(h, status):
    h.replace("d", "text")
    h.wire.down = True
    h.replace("d", "text", bank="odd")
    h.wire.down = False
    h.wire.meddle = lambda _, target, __: answer_with(status, b"<html>")() if "/odd" in target else None
    answers = [h.document("GET", "d"), h.bank("GET", "/documents"), h.document("DELETE", "d")]
    assert [answer.status for answer in answers] == [200, 200, 200]
