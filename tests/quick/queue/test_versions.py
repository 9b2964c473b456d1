"""The versions that a replace supersedes."""

import json

import pytest

from hsgate.queue.versions import SPARE_BYTES
from tests.support.harness import ALWAYS, Harness

PAGE_BYTES = 4096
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
        ("=good =POISON =POISON =POISON", "good"),
    ],
)
def test_the_newest_version_that_works_is_delivered(writes, stored):
    h = Harness(drain={"max_attempts": 1})
    h.hindsight.fail_on = "POISON"
    accepted = [h.replace("d", w[1:], update_mode="append" if w[0] == "+" else "replace") for w in writes.split()]
    h.flush()
    expected = ["failed" if "POISON" in write else "completed" for write in writes.split()]
    assert (h.text("d"), [h.status_of(answer) for answer in accepted]) == (stored, expected)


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


def test_earlier_versions_stay_within_their_bound(h):
    h.admin("pause")
    empty = h.metric("queue_bytes")
    for number in range(100):
        h.replace("d", f"{number:03}" * 30_000)
    assert 0.8 < (h.metric("queue_bytes") - empty) / (3 * 90_000 + SPARE_BYTES) < 1.05


def session(turns, as_json, bad=None):
    said = [f'{"POISON" if number == bad else "turn"} {number} é\\"{"x" * 500}' for number in range(turns)]
    return json.dumps([{"said": each} for each in said]) if as_json else "\n".join(said)


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize("bad", [0, 1, 5, 64, 127])
def test_a_growing_session_costs_no_copies_and_is_searched_by_halves(bad, as_json):
    h = Harness(drain={"max_attempts": 1})
    h.hindsight.fail_on, empty = "POISON", h.metric("queue_bytes")
    accepted = [h.replace("d", session(n + 1, as_json, bad), metadata={"turn": str(n)}) for n in range(128)]
    assert h.metric("queue_bytes") - empty < len(session(128, as_json)) + 128 * PAGE_BYTES
    h.flush()
    assert h.text("d") == (session(bad, as_json) if bad else None)
    assert len({item["content"].strip() for item in h.sent}) <= 9  # A long version is padded, and then sent again.
    assert [h.status_of(answer) for answer in accepted] == ["completed"] * bad + ["failed"] * (128 - bad)
    kept = h.admin("writes?set_aside=true&content=true&limit=128")["items"]
    assert [write["content_text"] for write in kept] == [session(n + 1, as_json, bad) for n in range(bad, 128)]


@pytest.mark.parametrize("can_dry_run", [True, False])
@pytest.mark.parametrize("bad", [{8, 16}, {16}, {4, 8, 12, 13, 14, 15, 16}, set(range(2, 17))])
def test_a_version_that_fails_for_its_context_says_nothing_of_the_others(bad, can_dry_run):
    h = Harness()
    h.hindsight.fail_on, h.hindsight.can_dry_run = "POISON", can_dry_run
    for number in range(1, 17):
        h.replace("d", session(number, False), context="POISON" if number in bad else "fine")
    for _ in range(len(bad) * h.settings.drain.max_attempts):
        h.flush()
    assert h.text("d") == session(max(set(range(1, 17)) - bad), False)


@pytest.mark.parametrize("bad", [0, 1, 13, 31])
def test_a_search_costs_the_newest_versions_attempts_and_one_operation_for_each_halving(bad):
    h = Harness()
    h.hindsight.fail_on = "POISON"
    for number in range(32):
        h.replace("d", session(number + 1, False, bad))
    for _ in range(20):
        h.flush()
    assert h.text("d") == (session(bad, False) if bad else None)
    assert len(h.sent) <= h.settings.drain.max_attempts + 6


def test_a_version_outlives_those_that_it_rests_on():
    h = Harness()
    texts = ["one two", "one two three", "one too", "one too many", "other"]
    for text in texts:
        h.replace("d", text)
    for write, shown in ((3, "other"), (5, "one too many"), (2, "one too many"), (4, "one two")):
        h.admin("drop", write=write, waiting=True)
        assert h.document("GET", "d").json()["original_text"] == shown
