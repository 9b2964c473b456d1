"""The work that follows a delivery."""

import pytest

from tests.quick.schedule.steps import SHORT, consolidations, starts, taught
from tests.support.harness import ALWAYS, HOUR, NIGHT, Harness, answer_with


def test_the_next_operation_waits_for_follow_on_work_but_not_for_a_strangers(h):
    h.hindsight.start("b", "consolidation", 1e9)
    h.run(1)
    h.hindsight.delay, h.hindsight.consolidation_delay = 10, 50
    h.replace("a", "text")
    h.replace("b", "text")
    began = h.now
    h.flush()
    assert starts(h, began) == [(0, "a"), (61, "b")]


def test_the_wait_for_follow_on_work_is_bounded():
    h = Harness(drain={"follow_on_deadline_seconds": 100})
    h.hindsight.consolidation_delay = 1e9
    h.replace("a", "text")
    h.replace("b", "text")
    began = h.now
    h.flush()
    assert starts(h, began)[1] == (102, "b")


def test_a_bank_is_consolidated_once_when_its_queue_is_done_even_across_a_restart():
    h = Harness(drain={"consolidate": True, "spacing_seconds": 10})
    h.hindsight.configs["b"] = {"enable_auto_consolidation": False}
    for name in "abc":
        h.replace(name, "text")
    h.admin("flush")
    h.run(60, until=lambda: h.metric("queue_depth") == 0)
    assert consolidations(h) == []
    h.restart()
    h.flush()
    assert (len(consolidations(h)), h.metric("consolidations_owed")) == (1, 0)
    assert not [target for method, target, _ in h.wire.requests if method == "PATCH"]


def test_a_bank_that_consolidates_by_itself_is_left_to_it():
    h = Harness(drain={"consolidate": True})
    h.replace("a", "text")
    h.flush()
    assert (h.metric("consolidations_total"), h.metric("consolidations_owed")) == (0, 0)


def test_consolidation_gets_its_time_before_the_window_closes():
    h = Harness(windows=SHORT, drain={"consolidate": True})
    h.hindsight.configs["b"] = {"enable_auto_consolidation": False}
    h.hindsight.delay = h.hindsight.consolidation_delay = 30
    for number in range(50):
        h.replace(f"d{number}", "text")
    h.skip_to(NIGHT)
    h.run(HOUR)
    last = max(h.hindsight.ops.values(), key=lambda op: op.due)
    assert (last.kind, h.metric("consolidations_owed"), h.metric("overrun_seconds_total")) == ("consolidation", 0, 0)
    assert NIGHT + 480 < last.due <= NIGHT + 600


def test_the_list_knows_of_the_time_kept_for_another_banks_consolidation():
    h = taught(10, windows=SHORT, drain={"consolidate": True})
    h.hindsight.configs["other"] = {"enable_auto_consolidation": False}
    h.disk.db.execute("INSERT INTO pending_consolidations VALUES ('other', '', 45000, 0, 0, NULL, 1e12, 0, 1, 0)")
    h.replace("d", "x" * 9000)
    h.skip_to(NIGHT + 10)
    assert (h.admin("status")["reason"], h.admin("documents")["items"][0]["reason"]) == ("does_not_fit",) * 2


def test_a_pending_consolidation_keeps_no_key_on_disk_and_goes_once_its_caller_is_back():
    h = Harness(keys={"SECRET-KEY"}, urgent=[{"bank": "b"}], drain={"consolidate": True})
    h.hindsight.configs["b"] = {"enable_auto_consolidation": False}
    h.replace("d", "text", key="SECRET-KEY")
    h.run(10)
    assert (h.metric("consolidations_owed"), "SECRET" in "".join(h.disk.db.iterdump())) == (1, False)
    h.restart()
    h.flush()
    assert consolidations(h) == []
    h.bank("POST", "/memories/recall", {"query": "q"}, key="SECRET-KEY")
    h.flush()
    assert (len(consolidations(h)), h.metric("consolidations_owed")) == (1, 0)


def test_a_flush_tells_of_a_consolidation_that_waits_for_its_key():
    h = Harness(keys={"k"}, urgent=[{"bank": "b"}], drain={"consolidate": True})
    h.hindsight.configs["b"] = {"enable_auto_consolidation": False}
    h.replace("d", "text", key="k")
    h.run(10)
    h.restart()
    h.flush()
    assert h.admin("tally")["consolidations"] == [{"bank": "b", "needs_key": True}]


def test_a_wait_for_a_key_is_no_failure():
    h = Harness(keys={"k"}, urgent=[{"bank": "b"}], drain={"consolidate": True})
    h.hindsight.configs["b"] = {"enable_auto_consolidation": False}
    h.replace("d", "text", key="k")
    h.run(10)
    h.restart()
    h.skip_to(NIGHT)
    h.run(2 * HOUR)
    h.hindsight.fail_on = "Existing observations"
    h.bank("POST", "/memories/recall", {"query": "q"}, key="k")
    assert h.run(HOUR, until=lambda: h.hindsight.failed_consolidation["b"])
    h.hindsight.fail_on = None
    assert h.run(300, until=lambda: not h.hindsight.failed_consolidation["b"])


def test_facts_whose_consolidation_has_failed_are_tried_again_until_none_is_left():
    h = Harness(windows=ALWAYS)
    h.hindsight.fail_on = "Existing observations"
    h.replace("d", "text")
    h.run(HOUR)
    assert (h.hindsight.failed_consolidation["b"], h.admin("tally")["consolidations"][0]["bank"]) == (1, "b")
    assert 2 < len(consolidations(h)) < 8
    h.hindsight.fail_on = None
    h.run(12 * HOUR)
    assert (+h.hindsight.failed_consolidation, +h.hindsight.unconsolidated) == ({}, {})
    assert h.metric("consolidations_owed") == 0


def test_a_bank_whose_settings_cannot_be_read_is_consolidated():
    h = Harness(drain={"consolidate": True})
    off = answer_with(404, {"detail": "Bank configuration API is disabled."})
    h.wire.meddle = lambda method, target, deliver: off() if target.endswith("/config") else None
    h.replace("d", "text")
    h.flush()
    assert h.metric("consolidations_total") == 1


@pytest.mark.parametrize(("method", "body"), [("DELETE", None), ("PATCH", {"tags": ["t"]})])
def test_a_change_to_stored_facts_calls_for_a_consolidation(method, body):
    h = Harness(drain={"consolidate": True})
    h.hindsight.configs["b"] = {"enable_auto_consolidation": False}
    h.replace("d", "text")
    h.flush()
    h.document(method, "no such document", body)
    assert h.metric("consolidations_owed") == 0
    h.document(method, "d", body)
    h.flush()
    assert h.metric("consolidations_total") == 2


def test_hindsight_does_not_retry_the_gates_own_consolidation():
    h = Harness(drain={"consolidate": True})
    h.hindsight.configs["b"], h.hindsight.consolidation_delay = {"enable_auto_consolidation": False}, 500
    h.replace("d", "text")
    h.admin("flush")
    h.run(60, until=lambda: consolidations(h))
    (parked,) = consolidations(h)
    parked.retry_at = h.now + 60
    h.run(10)
    assert (bool(parked.child_cancelled_at), h.admin("status")["running"], h.metric("consolidations_owed")) == (
        True,
        None,
        1,
    )


def test_a_delete_during_a_consolidation_calls_for_another():
    h = Harness(drain={"consolidate": True})
    h.hindsight.configs["b"], h.hindsight.consolidation_delay = {"enable_auto_consolidation": False}, 100
    h.replace("d", "text")
    h.admin("flush")
    h.run(50)
    h.document("DELETE", "d")
    h.run(500)
    assert (len(consolidations(h)), h.metric("consolidations_owed")) == (2, 0)
