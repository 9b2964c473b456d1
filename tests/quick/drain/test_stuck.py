"""Work that Hindsight does not finish."""

import pytest

from tests.quick.drain.steps import append_to_each, warm
from tests.support.harness import ALWAYS, HOUR, Harness


def test_an_orphaned_operation_holds_only_its_documents_until_it_is_released():
    h = warm(10, windows=ALWAYS, drain={"settle_seconds": 0})
    h.admin("pause")
    append_to_each(h, "ab")
    h.admin("resume")
    h.run(5)
    h.hindsight.restart_as_another_worker()
    append_to_each(h, "ac")
    h.run(60)
    assert (h.text("a"), h.text("c"), h.metric("stuck")) == (None, "once", 1)
    assert [work["documents"] for work in h.admin("status")["stuck"]] == [["a", "b"]]
    assert [work["left"] for work in h.admin("release", workers_restarted=True)["items"]] == [None]
    h.run(60)
    assert (h.text("a"), h.text("b"), h.metric("stuck")) == ("once\nonce", "once", 0)


def stuck_ids(h):
    return {work["documents"][0]: work["id"] for work in h.admin("status")["stuck"]}


@pytest.mark.parametrize("names_its_work", [True, False])
def test_a_restart_of_the_workers_never_covers_work_that_began_after_it(names_its_work):
    h = Harness(windows=ALWAYS, drain={"op_deadline_seconds": 600, "settle_seconds": 0})
    h.hindsight.delay = 2000
    h.append("a", "once")
    h.run(20)
    h.hindsight.restart_as_another_worker()
    h.append("b", "once")
    h.run(100)
    seen = list(stuck_ids(h).values())
    h.run(700)
    assert (len(seen), list(stuck_ids(h))) == (1, ["a", "b"])
    h.hindsight.delay = 0
    done = h.admin("release", ids=seen if names_its_work else None, workers_restarted=True)
    assert [work["outcome"] for work in done["items"]] == ["released"] + ["not_restarted"] * (not names_its_work)
    h.append("b", "more")
    h.run(HOUR)
    assert (h.text("a"), h.text("b")) == ("once", "once\nmore")


@pytest.mark.parametrize("skew", [-5 * HOUR, 5 * HOUR])
def test_a_restart_is_placed_rightly_though_the_clocks_differ_and_the_record_is_gone(skew):
    h = Harness(windows=ALWAYS, drain={"op_deadline_seconds": 600, "settle_seconds": 0})
    h.skew, h.hindsight.delay = skew, 1e9
    h.run(60)
    h.append("d", "once")
    h.run(20)
    for operation in h.hindsight.ops.values():
        operation.forgotten = True
    h.run(700)
    outcomes = [h.admin("release", workers_restarted=True)["items"][0]["outcome"]]
    h.hindsight.restart_as_another_worker()
    outcomes += [h.admin("release", workers_restarted=True)["items"][0]["outcome"]]
    assert outcomes == ["not_restarted", "released"]


def test_one_piece_of_stuck_work_can_be_released_alone():
    h = Harness(windows=ALWAYS, drain={"op_deadline_seconds": 600, "batch_seconds": 0})
    h.hindsight.delay = 1e9
    append_to_each(h, "ab")
    h.run(1500)
    h.hindsight.restart_as_another_worker()
    h.hindsight.delay, first = 0, stuck_ids(h)["a"]
    assert "Released the retain of b/a," in h.admin("release", ids=[first], workers_restarted=True)["text"]
    h.run(100)
    assert (h.text("a"), list(stuck_ids(h))) == ("once", ["b"])
    assert h.admin("release", ids=[first], workers_restarted=True)["text"] == "1 piece of work is no longer stuck."


def test_releasing_what_may_still_be_running_sends_nothing_twice():
    h = Harness(windows=ALWAYS, drain={"op_deadline_seconds": 600})
    h.hindsight.delay = 1000
    h.append("d", "once")
    h.run(700)
    h.hindsight.delay = 0
    assert "may still be storing it" in h.admin("release")["items"][0]["left"]
    h.run(HOUR)
    assert (h.text("d"), h.metric("queue_depth")) == ("once", 0)


@pytest.mark.parametrize("has_worker", [True, False], ids=["several workers", "a separate worker"])
def test_neither_the_apis_restart_nor_an_hour_shows_that_work_is_dead(has_worker):
    h = Harness(windows=ALWAYS, prepare=lambda hindsight: setattr(hindsight, "has_worker", has_worker))
    h.hindsight.delay = 3 * HOUR
    h.replace("d", "OLD")
    h.run(20)
    h.hindsight.delay = 0
    h.hindsight.restart_only_the_api()
    h.replace("d", "NEW")
    for seconds in (60, 2 * HOUR, HOUR):
        h.run(seconds)
        assert h.admin("release")["changed"] == 0
    assert h.text("d") == "NEW"


def test_work_that_was_resumed_after_a_restart_and_then_cancelled_is_not_released():
    h = Harness(windows=ALWAYS)
    h.hindsight.delay = 1000
    h.append("d", "once")
    h.run(20)
    h.hindsight.delay, h.hindsight.started = 0, h.now
    h.run(20)
    (op,) = [op for op in h.hindsight.ops.values() if op.body]
    op.child_cancelled_at = h.now
    h.run(200)
    assert "may still be storing it" in h.admin("release", workers_restarted=True)["items"][0]["left"]
    h.run(2 * HOUR)
    assert (h.text("d"), h.metric("queue_depth")) == ("once", 0)


@pytest.mark.parametrize("restarted", [True, False])
def test_a_stuck_consolidation_is_said_once_and_waited_for_at_most_once(restarted, log):
    h = Harness(windows=ALWAYS, drain={"batch_seconds": 0})
    h.hindsight.consolidation_delay = 1e9
    append_to_each(h, "abc")
    h.run(5)
    if restarted:
        h.hindsight.restart_as_another_worker()
    h.run(30 if restarted else 1830)
    assert (h.text("c"), str(log).count("follow_on_stuck")) == ("once", 1)
    assert [work["kind"] for work in h.admin("status")["stuck"]] == ["consolidation"]
    h.admin("release")
    assert h.admin("status")["stuck"] == []
