"""A write keeps the protections under which it was accepted."""

import pytest

from testkit.bank import SECRET, defense
from tests.support.harness import Harness, lose_reply

PROTECTIONS = {"redact": {"memory_defense": defense("redact")}, "keep no text": {"store_document_text": False}}


@pytest.fixture(params=PROTECTIONS)
def h(request):
    """A gate with a secret queued in a bank that protects it."""
    h = Harness(drain={"max_attempts": 1})
    h.bank("PUT", body={})
    h.bank("PATCH", "/config", {"updates": PROTECTIONS[request.param]})
    h.protections = PROTECTIONS[request.param]
    h.replace("d", f"The key is {SECRET}")
    return h


def set_aside(h):
    h.hindsight.fail_on = "The key"
    h.flush()
    h.hindsight.fail_on = None


def can_be_seen(h):
    shown = [h.document("GET", "d"), h.bank("POST", "/memories/recall", {"query": f"The key is {SECRET}"})]
    return SECRET in str([h.hindsight.banks, [answer.body for answer in shown]])


def test_a_retry_needs_the_operators_word_to_go_without_them(h):
    set_aside(h)
    assert h.bank("DELETE", "/config").status == 200
    for _ in range(2):
        h.admin("retry")
        assert not can_be_seen(h)
        h.flush()
        assert (can_be_seen(h), h.set_aside()[0]["weaker_protections"]) == (False, True)
    h.admin("retry", unprotected=True)
    h.flush()
    assert h.text("d") == f"The key is {SECRET}"


def test_that_word_covers_only_writes_of_which_the_operator_was_told(h):
    set_aside(h)
    h.bank("DELETE", "/config")
    h.admin("retry", unprotected=True)
    h.flush()
    assert not can_be_seen(h)


def test_a_change_around_the_gate_sets_it_aside_until_they_are_back(h):
    h.hindsight.configs["b"] = {}
    h.flush()
    assert (can_be_seen(h), len(h.set_aside())) == (False, 1)
    h.hindsight.configs["b"] = dict(h.protections)
    h.admin("retry")
    h.flush()
    assert (can_be_seen(h), h.set_aside(), list(h.hindsight.banks["b"])) == (False, [], ["d"])


def test_a_restore_does_not_store_it_without_them(h):
    copy = h.back_up()
    h.hindsight.configs["b"] = {}
    h.restore(copy)
    h.flush()
    assert (can_be_seen(h), len(h.set_aside())) == (False, 1)


@pytest.mark.parametrize("can_read_them", [True, False])
def test_a_write_that_comes_in_an_outage_just_after_a_change_keeps_the_new_ones(can_read_them):
    h = Harness()
    h.replace("first", "text")
    h.flush()
    if not can_read_them:
        h.on_next("GET", "/config", lose_reply)
    h.bank("PATCH", "/config", {"updates": PROTECTIONS["redact"]})
    h.wire.down = True
    h.replace("d", f"The key is {SECRET}")
    h.wire.down, h.hindsight.configs["b"] = False, {}
    h.flush()
    assert not can_be_seen(h)


def test_stronger_protections_hold_nothing_up(h):
    h.hindsight.configs["b"] = {"memory_defense": defense("redact"), "store_document_text": False}
    h.flush()
    assert (h.set_aside(), list(h.hindsight.banks["b"])) == ([], ["d"])
