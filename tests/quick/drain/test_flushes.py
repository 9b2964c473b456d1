"""A flush takes what waits, and an action says what it will really do."""

import pytest

from tests.support.harness import HOUR, Harness


def is_flushing(h):
    return h.admin("tally")["flushing"]


@pytest.mark.parametrize("mode", ["append", "replace"])
def test_a_flush_takes_no_write_that_comes_after_it(h, mode):
    h.hindsight.delay = 5
    h.admin("pause")
    h.replace("d", "before", update_mode=mode)
    flush = h.admin("flush")
    for turn in range(20):
        h.run(2.5)
        h.replace("d", f"turn {turn}", update_mode=mode)
        h.replace(f"note {turn}", "text")
    assert ([item["content"] for item in h.sent], is_flushing(h)) == (["before"], False)
    assert h.admin("tally", queued_by=flush["queued_by"])["writes"] == 0
    assert h.admin("status")["verdict"]["code"] != "failed_flush"


def test_a_replace_goes_in_place_of_the_flushed_write_that_it_supersedes(h):
    h.hindsight.delay = 5
    h.replace("first", "text")
    h.replace("d", "old")
    h.admin("flush")
    h.run(1)
    h.replace("d", "new")
    h.run(60)
    assert h.text("d") == "new"


@pytest.mark.parametrize(("outage", "stored"), [(240, "text"), (HOUR, None)])
def test_a_flush_says_at_once_that_hindsight_is_down_and_outlasts_a_short_outage(h, outage, stored):
    h.replace("d", "text")
    h.wire.down = True
    h.run(5)
    answer = h.admin("flush", bank="b", document="d")
    assert (answer["sends"], answer["text"]) == (
        False,
        "Hindsight is down, so nothing can go now. The flush goes on trying for 10 min.",
    )
    h.run(outage)
    h.wire.down = False
    h.run(HOUR)
    assert (h.text("d"), is_flushing(h)) == (stored, False)


def with_a_set_aside(mode):
    h = Harness(drain={"max_attempts": 1})
    h.hindsight.fail_on = "POISON"
    h.replace("d", "POISON", update_mode=mode)
    h.flush()
    h.hindsight.fail_on = None
    return h


def test_a_retry_says_when_an_append_will_be_out_of_order():
    h = with_a_set_aside("append")
    h.append("d", "later")
    h.flush()
    done = h.admin("retry")
    assert (done["changed"], done["out_of_order"], "out of order" in done["text"]) == (1, 1, True)
    h.flush()
    assert h.text("d") == "later\nPOISON"


@pytest.mark.parametrize("mode", ["append", "replace"])
def test_a_retry_says_when_a_queued_replace_supersedes_the_write(mode):
    h = with_a_set_aside(mode)
    h.replace("d", "newer")
    done = h.admin("retry")
    assert (done["changed"], done["superseded"]) == (0, 1)
    assert done["text"].startswith("1 write will not be sent, because a newer replace of the same document is queued.")
    h.flush()
    assert h.text("d") == "newer"


def test_an_ordinary_retry_says_no_more_than_that_it_is_queued():
    assert with_a_set_aside("append").admin("retry")["text"] == "Queued again: 1 write."
