"""Deletes that race the drain."""

import pytest
from twisted.internet.defer import Deferred

from tests.quick.bank.steps import shown, start
from tests.support.harness import Harness, answer_with


@pytest.mark.parametrize("in_flight", [False, True])
@pytest.mark.parametrize("path", ["/documents/Vault/My%20note.md", "/documents/Vault%2FMy%20note.md", "/memories", ""])
def test_what_is_deleted_never_comes_back(h, path, in_flight):
    accepted = h.append("Vault/My note.md", "old")
    if in_flight:
        start(h)
    assert h.bank("DELETE", path).status == 200
    assert (shown(h, "Vault/My note.md"), h.status_of(accepted)) == (None, "cancelled" if path else "not_found")
    h.append("Vault/My note.md", "new")
    assert shown(h, "Vault/My note.md") == "new"
    h.run(200)
    h.flush()
    assert (h.text("Vault/My note.md"), h.metric("queue_depth")) == ("new", 0)


def test_a_batch_with_no_ids_that_is_cleared_in_flight_is_deleted_when_it_lands(h):
    h.bank("POST", "/memories", {"items": [{"content": "one"}, {"content": "two"}]})
    start(h)
    h.bank("DELETE", "/memories")
    h.run(200)
    assert (h.hindsight.banks["b"], h.metric("queue_depth")) == ({}, 0)


def test_clearing_a_bank_takes_set_aside_writes_but_clearing_a_type_only_comes_after_the_queue():
    h = Harness(drain={"max_attempts": 1})
    h.hindsight.fail_on = "POISON"
    h.replace("bad", "POISON")
    h.flush()
    h.replace("d", "text")
    h.bank("DELETE", "/memories?type=world")
    assert (h.metric("queue_dead"), h.metric("queue_depth"), h.text("d")) == (1, 0, "text")
    h.bank("DELETE", "/memories")
    assert (h.metric("queue_dead"), h.metric("queue_depth")) == (0, 0)


def test_a_delete_by_alias_reaches_the_queue(h):
    h.hindsight.aliases["nick"] = "b"
    h.replace("d", "text")
    assert (h.document("DELETE", "d", bank="nick").status, h.metric("queue_depth")) == (200, 0)


def test_a_bank_deleted_in_mid_operation_is_not_made_again_by_the_gate(h):
    h.replace("d", "text")
    start(h)
    h.bank("DELETE")
    h.run(60)
    assert h.bank("GET", "/documents").status == 404


def test_what_lands_after_its_bank_was_deleted_goes_again_without_waiting_for_a_window(h):
    h.replace("d", "text")
    start(h, delay=600)
    h.bank("DELETE")
    h.admin("pause")
    h.run(700)
    assert (h.text("d"), h.metric("queue_depth")) == (None, 0)


def test_the_bank_is_made_again_after_it_was_deleted(h):
    h.replace("d", "text")
    h.bank("DELETE")
    h.replace("d", "text")
    assert h.bank("POST", "/memories/recall", {"query": "q"}).status == 200


@pytest.mark.parametrize("path", ["/documents/d", "/memories", ""])
def test_a_deleted_document_is_not_seen_between_its_landing_and_the_next_poll(path):
    for method, route, body, sees in (
        ("PATCH", "/documents/d", {"tags": ["t"]}, lambda answer: answer.status != 404),
        ("DELETE", "/documents/d", None, lambda answer: answer.status != 404),
        ("GET", "/documents", None, lambda answer: answer.json()["total"]),
        ("POST", "/memories/recall", {"query": "unwanted"}, lambda answer: b"unwanted" in answer.body),
    ):
        h = Harness(drain={"op_poll_interval_seconds": 500})
        h.replace("d", "unwanted")
        start(h, delay=10)
        h.bank("DELETE", path)
        h.run(20)
        assert h.text("d") == "unwanted"
        assert not sees(h.bank(method, route, body))


def test_a_deletion_that_is_cut_short_is_finished_at_the_next_start(h):
    h.bank("POST", "/memories", {"items": [{"content": "text", "document_id": str(n)} for n in range(500)]})
    h.disk.after = lambda: (
        h.disk.db.execute("SELECT count(*) < 500 FROM writes").fetchone()[0] and setattr(h.life, "dead", True)
    )
    assert h.bank("DELETE") is None
    assert h.disk.db.execute("SELECT count(*) FROM writes").fetchone()[0] > 200
    h.disk.after = lambda: None
    h.restart()
    assert h.metric("queue_writes") == 0


def test_a_delete_reaches_a_write_that_was_accepted_under_an_alias_in_an_outage(h):
    h.hindsight.aliases["nick"], h.hindsight.banks["b"] = "b", {}
    h.wire.down = True
    h.replace("d", "text", bank="nick")
    h.wire.down = False
    assert (h.document("DELETE", "d").status, h.metric("queue_depth")) == (200, 0)


lose_a_deadlock = answer_with(500, {"detail": "Failed to delete agent data: deadlock detected"})


@pytest.mark.parametrize("in_flight", ["d", "another", None])
@pytest.mark.parametrize("path", ["/documents/d", "/memories", ""])
def test_a_delete_that_loses_a_deadlock_is_made_again(h, path, in_flight):
    h.replace("d", "unwanted")
    h.flush()
    if in_flight:
        h.replace(in_flight, "unwanted too")
        start(h, delay=10)
    h.on_next("DELETE", path, lose_a_deadlock)
    assert h.bank("DELETE", path).status == 200
    h.flush()
    assert h.text("d") is None


@pytest.mark.parametrize(("detail", "tries"), [("deadlock detected", 4), ("out of memory", 1)])
def test_a_delete_that_goes_on_failing_gets_hindsights_error(h, detail, tries):
    h.wire.meddle = answer_with(500, {"detail": detail})
    answer = h.document("DELETE", "d")
    assert (answer.status, answer.json()) == (500, {"detail": detail})
    assert [method for method, _, _ in h.wire.requests].count("DELETE") == tries


def test_a_read_is_answered_though_the_gates_own_delete_loses_a_deadlock():
    h = Harness(drain={"op_poll_interval_seconds": 500})
    h.replace("d", "unwanted")
    start(h, delay=10)
    h.document("DELETE", "d")
    h.run(20)
    assert h.text("d") == "unwanted"
    h.on_next("DELETE", "/documents/d", lose_a_deadlock)
    assert (h.document("GET", "d").status, h.text("d")) == (404, None)


def test_a_bank_stays_deleted_though_its_operations_reply_was_lost_and_it_lands_late():
    h = Harness(drain={"op_deadline_seconds": 200})
    h.hindsight.delay = 1000
    h.append("d", "text")
    h.on_next("POST", "/memories", lambda deliver: deliver() and Deferred())
    h.admin("flush")
    h.run(1)
    h.wire.down = True
    h.restart()
    h.run(5)
    h.wire.down = False
    assert h.bank("DELETE").status == 200
    h.run(1200)
    assert (h.text("d"), h.metric("queue_depth")) == (None, 0)
