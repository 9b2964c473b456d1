"""Keys, aliases and a bank's settings."""

import pytest

from tests.support.harness import ALWAYS, Harness

SLOW = {"op_poll_interval_seconds": 10, "poll_interval_seconds": 60}


@pytest.fixture
def h():
    return Harness(windows=ALWAYS, drain=SLOW)


def test_each_write_goes_with_its_own_credentials():
    h = Harness(keys={"k", "j"}, identity_headers=["X-User"])
    h.append("d", "one", key="Bearer k")
    h.append("d", "two", key="k")
    h.append("d", "three", key="k", headers={"X-User": "ann", "X-Other": "no"})
    h.append("d", "four", key="j")
    h.flush()
    sent = [headers for method, _, headers in h.wire.requests if method == "POST"]
    assert [(s["authorization"], s.get("x-user"), s.get("x-other")) for s in sent] == [
        ("k", None, None),
        ("k", "ann", None),
        ("j", None, None),
    ]


def test_the_first_write_makes_the_bank_and_a_wrong_key_queues_nothing():
    h = Harness(keys={"k"})
    assert (h.append("d", "text", key="wrong").status, h.metric("queue_depth")) == (401, 0)
    for _ in range(3):
        h.append("d", "text", key="k")
    assert "b" in h.hindsight.banks
    assert [method for method, _, _ in h.wire.requests].count("PUT") == 1


def test_a_refused_key_sets_aside_its_own_writes_for_a_retry_with_a_new_one():
    h = Harness(keys={"old", "other"})
    h.append("d", "one", key="old")
    h.append("d", "two", key="old")
    h.append("e", "theirs", key="other")
    h.hindsight.keys = {"new", "other"}
    h.flush()
    assert (h.text("e"), h.metric("queue_dead"), h.append("d", "three", key="old").status) == ("theirs", 2, 401)
    h.admin("retry", key="new")
    h.flush()
    assert (h.text("d"), h.metric("queue_dead")) == ("one\ntwo", 0)


def test_a_key_that_is_revoked_in_mid_operation_does_not_make_a_second_copy():
    h = Harness(keys={"old"}, windows=ALWAYS)
    h.hindsight.delay = 20
    h.append("d", "once", key="old")
    h.run(5)
    h.hindsight.keys = {"new"}
    h.run(60)
    assert h.admin("retry", key="new")["changed"] == 1
    h.run(60)
    assert (h.text("d"), len(h.sent), h.metric("queue_writes")) == ("once", 1, 0)


def test_writes_taken_under_an_alias_during_an_outage_join_their_bank_in_order():
    h = Harness()
    h.hindsight.aliases["nick"] = "b"
    h.wire.down = True
    for text, bank in (("one", "b"), ("two", "nick"), ("three", "b")):
        h.append("d", text, bank=bank)
    h.wire.down = False
    h.run(31)
    assert h.append("d", "four", bank="nick").json()["bank_id"] == "b"
    h.flush()
    assert [item["content"] for item in h.sent] == ["one\ntwo\nthree\nfour"]


def test_a_revoked_key_is_refused_within_a_minute_and_at_once_after_a_401():
    for then in (lambda h: h.run(31), lambda h: h.bank("POST", "/reflect", {}, key="k")):
        h = Harness(keys={"k"})
        h.append("d", "one", key="k")
        h.hindsight.keys = set()
        then(h)
        assert h.append("d", "two", key="k").status == 401
        h.wire.down = True
        assert h.append("d", "two", key="k").status == 503


def test_a_key_that_a_server_with_no_keys_let_in_counts_for_nothing():
    h = Harness()
    h.append("d", "one", key="dummy")
    h.hindsight.keys = {"k"}
    h.run(31)
    h.wire.down = True
    assert h.append("d", "two", key="dummy").status == 503


def test_a_banks_settings_are_not_asked_for_at_each_retain():
    h = Harness()
    h.append("d", "one")
    before = len(h.wire.requests)
    for _ in range(20):
        h.append("d", "more")
    assert len(h.wire.requests) == before
