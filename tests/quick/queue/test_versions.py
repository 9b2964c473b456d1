"""The versions that a replace supersedes."""

import pytest

from tests.support.harness import ALWAYS, Harness

SLOW = {"op_poll_interval_seconds": 10, "poll_interval_seconds": 60}


@pytest.fixture
def h():
    return Harness(windows=ALWAYS, drain=SLOW)


@pytest.mark.parametrize(
    ("writes", "stored"),
    [
        ("=good =POISON", "good"),
        ("+one +two =POISON +three", "one\ntwo\nthree"),
        ("=old =good +more =POISON +and =POISON", "good\nmore\nand"),
        ("=lost =POISON =POISON =POISON", None),
    ],
)
def test_the_newest_version_that_works_is_delivered(writes, stored):
    h = Harness(drain={"max_attempts": 1})
    h.hindsight.fail_on = "POISON"
    accepted = [h.replace("d", w[1:], update_mode="append" if w[0] == "+" else "replace") for w in writes.split()]
    h.flush()
    expected = ["failed" if "POISON" in write or not stored else "completed" for write in writes.split()]
    assert (h.text("d"), [h.poll(answer)["status"] for answer in accepted]) == (stored, expected)


def test_a_replace_can_be_retried_after_the_version_before_it_went():
    h = Harness(drain={"max_attempts": 1})
    h.hindsight.fail_on = "newer"
    h.replace("d", "older")
    h.replace("d", "newer")
    h.flush()
    h.hindsight.fail_on = None
    h.admin("retry")
    h.flush()
    assert (h.text("d"), h.metric("queue_dead")) == ("newer", 0)


def test_a_hundred_replaces_cost_three_copies(h):
    h.admin("pause")
    empty = h.metric("queue_bytes")
    for number in range(100):
        h.replace("d", f"{number:03}" * 30_000)
    assert (h.metric("queue_bytes") - empty) // 90_000 == 3
