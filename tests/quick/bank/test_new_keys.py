"""Order, deletes and ids belong to the bank, and outlive its keys."""

import pytest

from tests.support.bodies import ID
from tests.support.fake_hindsight import FakeHindsight
from tests.support.harness import Harness


@pytest.fixture
def h():
    h = Harness(keys={"old"})
    h.neighbour = h.wire.other_tenants["neighbour"] = FakeHindsight(h.clock.seconds)
    h.neighbour.created["b"] = 1000
    return h


def rotate(h):
    h.hindsight.keys = {"new"}


def recover(h):
    h.flush()
    h.admin("retry", key="new")
    h.flush()


@pytest.mark.parametrize("mode", ["append", "replace"])
def test_a_later_write_waits_for_those_under_the_old_key(h, mode):
    h.replace("d", "one", key="old", update_mode=mode)
    rotate(h)
    h.append("d", "two", key="new")
    h.append("other", "goes on", key="new")
    h.flush()
    assert (h.text("d"), h.text("other"), h.admin("status")["reason"]) == (None, "goes on", "needs_key")
    refused = h.document("GET", "d", key="new")
    assert (refused.status, "--new-key" in refused.json()["detail"]) == (503, True)
    recover(h)
    assert (h.text("d"), h.set_aside()) == ("one\ntwo", [])


def test_dropping_them_lets_it_go(h):
    h.append("d", "one", key="old")
    rotate(h)
    h.append("d", "two", key="new")
    h.flush()
    h.admin("drop", all=True)
    h.flush()
    assert h.text("d") == "two"


@pytest.mark.parametrize("route", ["/documents/d", "/memories", ""])
@pytest.mark.parametrize("state", ["waiting", "set aside", "submitted"])
def test_a_delete_removes_them(h, route, state):
    h.append("d", "one", key="old")
    if state == "submitted":
        h.hindsight.delay = 100
        h.admin("flush")
        h.run(10)
    rotate(h)
    h.flush() if state == "set aside" else h.admin("pause")
    h.restart()
    assert h.bank("DELETE", route, key="new").status == 200
    h.run(200)
    assert (h.text("d"), h.metric("queue_writes"), h.set_aside()) == (None, 0, [])


@pytest.mark.parametrize("is_delivered", [False, True])
def test_a_replay_under_the_new_key_adds_nothing(h, is_delivered):
    accepted = h.append("d", "once", key="old", envelope={"operation_id": ID})
    if is_delivered:
        h.flush()
    rotate(h)
    assert h.status_of(accepted, key="new") == ("completed" if is_delivered else "pending")
    h.append("d", "once", key="new", envelope={"operation_id": ID})
    recover(h)
    assert h.text("d") == "once"


def test_another_tenant_neither_waits_for_them_nor_touches_them(h):
    accepted = h.replace("d", "mine", key="old", envelope={"operation_id": ID})
    rotate(h)
    h.flush()
    h.append("e", "makes the bank", key="neighbour")
    assert h.status_of(accepted, key="neighbour") == "not_found"
    h.replace("d", "theirs", key="neighbour", envelope={"operation_id": ID})
    h.flush()
    assert h.document("GET", "d", key="neighbour").json()["original_text"] == "theirs"
    assert h.bank("DELETE", key="neighbour").status == 200
    recover(h)
    assert h.text("d") == "mine"


@pytest.mark.parametrize("is_superseded", [False, True])
def test_a_patch_after_the_retry_is_not_taken_for_newer_content(h, is_superseded):
    h.replace("d", "one", key="old")
    h.flush()
    h.replace("d", "two", key="old")
    rotate(h)
    h.flush()
    h.admin("retry", key="new")
    h.run(10)
    if is_superseded:
        h.hindsight.fail_on = "POISON"
        h.replace("d", "POISON", key="new")
    assert h.document("PATCH", "d", {"tags": ["t"]}, key="new").status == 200
    for _ in range(h.settings.drain.max_attempts + 1):
        h.flush()
    assert (h.text("d"), len(h.set_aside())) == ("two", int(is_superseded))


def test_retrying_only_a_submitted_write_takes_the_versions_that_it_superseded(h):
    h.hindsight.delay = 20
    for text in ("one", "two"):
        h.replace("d", text, key="old")
    h.admin("flush")
    h.run(5)
    rotate(h)
    h.run(30)
    h.admin("retry", write=2, key="new")
    h.append("d", "three", key="new")
    h.flush()
    assert (h.text("d"), h.set_aside()) == ("two\nthree", [])
