"""A restored backup undoes no delete."""

import pytest

from hsgate.queue import delete_log
from hsgate.queue.delete_log import Deleted, DeleteLog
from tests.quick.recall.asking import found
from tests.support.harness import ALWAYS, HOUR, Harness

DELETES = {
    "document": lambda h: h.document("DELETE", "gone", bank="c"),
    "memories": lambda h: h.bank("DELETE", "/memories", bank="c"),
    "bank": lambda h: h.bank("DELETE", bank="c"),
}


def backed_up(h):
    h.append("gone", "private", bank="c")
    h.append("kept", "once")
    return h.back_up()


@pytest.mark.parametrize("delivered_first", [False, True])
@pytest.mark.parametrize("deleted", DELETES)
def test_what_was_deleted_stays_deleted_and_the_rest_is_delivered(h, deleted, delivered_first):
    copy = backed_up(h)
    if delivered_first:
        h.flush(bank="c")
    DELETES[deleted](h)
    h.restore(copy)
    assert (h.document("GET", "gone", bank="c").status, h.metric("paused")) == (404, 0)
    h.flush()
    assert (h.text("gone", "c"), h.text("kept"), h.set_aside()) == (None, "once", [])


def test_a_write_that_was_dropped_or_cancelled_stays_so(h):
    h.append("dropped", "text")
    accepted, copy = h.append("cancelled", "text"), h.back_up()
    h.admin("drop", write=1, waiting=True)
    h.bank("DELETE", f"/operations/{accepted.json()['operation_id']}")
    h.restore(copy)
    h.flush()
    assert h.sent == []


def test_the_version_before_a_dropped_one_is_delivered(h):
    h.replace("d", "older")
    h.replace("d", "newer")
    copy = h.back_up()
    h.admin("drop", write=2, waiting=True)
    h.restore(copy)
    h.flush()
    assert h.text("d") == "older"


def test_a_retry_undoes_no_delete_by_another_key_of_the_same_bank():
    h = Harness(keys={"first", "second"}, drain={"max_attempts": 1})
    h.bank("PUT", body={}, key="first")
    h.hindsight.fail_on = "private"
    h.replace("d", "private", key="first")
    h.flush()
    h.document("DELETE", "d", key="second")
    h.hindsight.fail_on = None
    h.admin("retry")
    h.flush()
    assert (h.text("d"), h.set_aside()) == (None, [])


def test_a_document_that_was_written_again_after_its_delete_is_delivered(h):
    h.replace("d", "old")
    h.document("DELETE", "d")
    h.replace("d", "new")
    h.restore(h.back_up())
    h.flush()
    assert h.text("d") == "new"


def test_a_delete_that_hindsight_refused_removes_nothing():
    h = Harness(keys={"k"})
    h.replace("d", "text", key="k")
    copy = h.back_up()
    assert h.document("DELETE", "d", key="wrong").status == 401
    h.restore(copy)
    h.flush()
    assert h.text("d") == "text"


@pytest.mark.parametrize("log_now", [None, "another gate's"])
def test_without_its_log_a_restored_gate_starts_paused_and_says_why(log_now):
    h = Harness(windows=ALWAYS)
    copy = backed_up(h)
    h.document("DELETE", "gone", bank="c")
    h.delete_log.begin(log_now)
    h.hindsight.retains.clear()
    h.restore(copy)
    h.restart()
    h.run(HOUR)
    verdict = h.admin("status")["verdict"]
    assert (h.sent, verdict["code"], "may bring back" in verdict["text"]) == ([], "restored", True)
    h.admin("resume")
    h.restart()
    assert h.metric("paused") == 0


def test_the_log_names_nothing_and_survives_a_torn_entry(tmp_path):
    log, path = DeleteLog(tmp_path / "deletes.log"), tmp_path / "deletes.log"
    first, second = (Deleted(delete_log.subject_of("my-bank", name), "", 1.0, 1) for name in ("diary", "notes"))
    assert not log.add([first])
    log.begin("its id")
    log.add([first, second])
    path.write_bytes(path.read_bytes()[:-5])
    log.add([second])
    assert (log.id(), log.entries(), "diary" in path.read_text()) == ("its id", [first, second], False)


def test_a_restored_write_that_has_been_superseded_since_is_not_recalled(h):
    h.replace("d", "The meeting with Priya is on Tuesday.")
    h.replace("untouched", "Priya keeps bees.")
    copy = h.back_up()
    h.run(60)
    h.replace("d", "The meeting with Priya is on Thursday.")
    h.flush(bank="b", document="d")
    h.restore(copy)
    h.append("d", "Priya will bring the figures.")
    assert sorted(found(h, "Priya")) == ["Priya keeps bees.", "Priya will bring the figures."]


def test_a_new_key_undoes_no_delete_that_may_have_been_of_a_write_in_flight():
    h = Harness(keys={"old", "new"}, windows=ALWAYS)
    h.hindsight.delay = 100
    h.append("d", "private", key="old")
    h.run(HOUR, until=lambda: h.sent)
    h.hindsight.keys = {"new"}
    h.run(200)
    copy = h.back_up()
    h.delete_log.add([Deleted(delete_log.subject_of("b", "d"), "an unknown key", h.now, 1)])
    h.restore(copy)
    done = h.admin("retry", key="new")
    assert (done["changed"], done["left"], "may be this one" in h.set_aside()[0]["error"]) == (0, 1, True)
    assert h.admin("retry", key="new")["changed"] == 1
