"""The gate's own operation ids."""

from tests.quick.bank.steps import start
from tests.support.harness import Harness


def test_a_poll_follows_the_write_that_carried_it():
    h = Harness(report_queued_as_completed=False)
    accepted = [h.append("d", "one"), h.replace("d", "two"), h.replace("d", "three"), h.append("d", "four")]
    assert {(p["status"], p["next_retry_at"]) for p in map(h.poll, accepted)} == {
        ("pending", "2026-06-02T01:00:00+00:00")
    }
    assert h.bank("GET", "/stats").json()["pending_operations"] == 2
    h.flush()
    assert {h.status_of(answer) for answer in accepted} == {"completed"}


def test_by_default_a_poller_goes_on_but_still_learns_of_a_failure():
    h = Harness(drain={"max_attempts": 1})
    h.hindsight.fail_on = "POISON"
    accepted = [h.replace("d", "text"), h.replace("e", "POISON")]
    assert [(p["status"], p["result_metadata"]["queued"]) for p in map(h.poll, accepted)] == [("completed", True)] * 2
    assert h.bank("GET", "/stats").json()["pending_operations"] == 0
    h.flush()
    polled = [(p["status"], "queued" in p["result_metadata"]) for p in map(h.poll, accepted)]
    assert polled == [("completed", False), ("failed", False)]


def test_a_cancel_removes_the_write_or_says_that_it_cannot(h):
    def cancel(accepted):
        return h.bank("DELETE", f"/operations/{accepted.json()['operation_id']}").status

    one, two, _ = (h.append("d", text) for text in ("one", "two", "three"))
    superseded, superseding = h.replace("e", "old"), h.replace("e", "new")
    assert [cancel(two), cancel(two), cancel(superseding)] == [200, 409, 200]
    start(h)
    assert cancel(one) == 409
    h.flush()
    assert (h.text("d"), h.status_of(two)) == ("one\nthree", "cancelled")
    assert (h.text("e"), h.status_of(superseded)) == ("old", "completed")
