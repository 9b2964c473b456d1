"""The history, the totals and the log agree, and the verdict looks ahead."""

from unittest.mock import ANY

import pytest
from twisted.internet.defer import Deferred

from tests.quick.drain.steps import append_to_each, operations, warm
from tests.quick.status.test_report import DAY, line, taught, verdict
from tests.support.harness import ALWAYS, HOUR, NIGHT, Harness

ONE_BY_ONE = {"batch_seconds": 0}
SLOW = {"poll_interval_seconds": 600}


def rows(h, *keys):
    return [[period[key] for key in keys] for period in h.admin("history")["periods"]]


def test_thirty_replaces_are_one_write_everywhere(h, log):
    for number in range(30):
        h.replace("d", f"version {number}")
    assert line(h, "Queue").startswith("1 write to 1 document is waiting")
    h.skip_to(NIGHT)
    h.run(60)
    assert "1 write was delivered, in place of 29 earlier ones." in line(h, "Last")
    assert line(h, "So far").startswith("1 write has been delivered, in place of 29 earlier ones, in 1 operation.")
    assert "writes=1 superseded=29" in str(log)


def test_send_now_goes_next_and_leaves_the_windows_row_whole():
    h = Harness(drain=ONE_BY_ONE)
    h.hindsight.delay = 10
    append_to_each(h, "abcdefgh")
    h.skip_to(NIGHT)
    h.run(15)
    assert h.admin("flush", bank="b", document="h")["text"] == "It goes next."
    h.run(600)
    assert ("".join(operations(h)), rows(h, "kind", "delivered")) == ("abhcdefg", [["window", 8]])


def test_a_delivery_counts_in_its_window_though_the_gate_learns_of_it_later():
    h = Harness(drain=ONE_BY_ONE)
    h.hindsight.delay = 100
    append_to_each(h, "abc")
    h.skip_to(NIGHT)
    h.run(10)
    h.life.dead = True
    h.skip_to(NIGHT + 7 * HOUR)
    h.restart()
    h.run(10)
    assert (rows(h, "kind", "delivered", "left"), verdict(h)) == ([["window", 1, 2]], "healthy")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("idle", {"drain": {"idle_seconds": 60}}),
        ("max_age", {"drain": {"max_age_seconds": 60}}),
        ("urgent", {"urgent": [{"bank": "b"}]}),
    ],
)
def test_other_deliveries_have_a_row_for_each_day(kind, settings):
    h = Harness(windows=[], **settings)
    for name, then in (("a", HOUR), ("b", DAY), ("c", 0)):
        h.replace(name, "text")
        h.run(400)
        h.skip_to(h.now + then)
    assert rows(h, "kind", "delivered") == [[kind, 1], [kind, 2]]


def test_windows_that_the_machine_sleeps_through_have_no_row_and_the_write_is_late_until_it_has_gone(h):
    h.replace("d", "text")
    for day in range(3):
        h.run(60)
        h.sleep_until(NIGHT + day * DAY + 7 * HOUR)
    assert (verdict(h), rows(h)) == ("overdue", [])
    assert h.admin("status")["verdict"]["text"] == "Writes have waited since Mon 1 Jun 12:00 UTC. No window is open."
    h.flush()
    h.replace("newer", "text")
    assert verdict(h) == "healthy"


def test_a_backlog_that_needs_more_windows_says_how_many():
    h = taught(50, windows=[{"start": "01:00", "end": "01:01"}])
    for number in range(32):
        h.replace(f"d{number}", "x" * 2900)
    assert (
        h.admin("status")["verdict"]["text"]
        == "The backlog will not finish in the next window. It needs about 27 windows."
    )
    h.admin("flush")
    assert verdict(h) == "healthy"


@pytest.mark.parametrize("cause", ["no windows", "a pause", "a price"])
def test_a_queue_that_nothing_will_drain_says_so(cause):
    price = {"when": {"url": "http://price", "json": "now", "below": 1}}
    h = Harness(windows={"no windows": [], "a pause": ALWAYS, "a price": [price]}[cause], drain=SLOW)
    h.wire.pages["http://price"] = '{"now": 5}'
    h.restart()
    if cause == "a pause":
        h.admin("pause")
    assert verdict(h) == "healthy"
    h.replace("d", "text")
    h.run(2.1 * DAY * (cause == "a price"))
    assert verdict(h) == ("overdue" if cause == "a price" else "never_drains")
    h.flush()
    assert verdict(h) == "healthy"


def test_a_failed_flush_ends_when_its_stuck_write_lands():
    h = Harness(drain={"op_deadline_seconds": 100})
    h.hindsight.delay = 1000
    h.replace("d", "text")
    h.replace("other", "text", bank="c")
    h.flush(bank="b")
    assert (verdict(h), h.admin("status")["verdict"]["advice"]) == (
        "failed_flush",
        "To send the work now, run `hsgate flush`.",
    )
    assert h.admin("flush", bank="b", document="d") == {
        "flushing": True,
        "sends": False,
        "queued_by": ANY,
        "text": "It is stuck in Hindsight.",
    }
    h.run(1000)
    assert verdict(h) == "healthy"


def test_work_that_clears_by_itself_is_not_called_stuck():
    h = warm(windows=ALWAYS)
    h.admin("pause")
    h.hindsight.fail_on = "POISON"
    append_to_each(h, "abc", bad="abc")
    h.admin("resume")
    h.run(100)
    status = h.admin("status")
    assert status["verdict"]["text"] == "3 documents failed, and will be tried again at Mon 1 Jun 12:05 UTC."
    assert (status["stuck"], status["reason"], h.admin("release")["text"]) == ([], "retry", "Nothing is stuck.")
    assert "Error code: 400" in line(h, "Failed")
    assert "cannot go before Mon 1 Jun 12:05" in h.admin("flush", bank="b")["text"]
    assert "Error code" not in h.ask("GET", "/admin/status").body.decode()
    h.hindsight.fail_on = None
    h.run(300)
    assert verdict(h) == "healthy"


def test_an_action_says_all_that_it_does():
    h = Harness(drain={"max_attempts": 1})
    h.hindsight.fail_on = "POISON"
    h.replace("bad", "POISON")
    h.flush()
    assert "1 set-aside write, which only a retry sends" in h.admin("flush", bank="b", document="bad")["text"]
    h.run(1)
    for text in ("one", "two", "three"):
        h.replace("d", text)
    h.append("d", "four")
    one = h.admin("drop", write=4, waiting=True, dry_run=True)["text"]
    assert "The version before it will be sent in its place. 1 later append will still be sent." in one
    whole = h.admin("drop", bank="b", document="d", waiting=True, dry_run=True)["text"]
    assert whole.startswith(
        "The gate holds the only copy. This also drops 2 earlier writes that later ones replaced. Drop"
    )
    h.admin("flush")
    assert h.admin("pause")["text"] == "Paused. That has ended the flush."


def test_a_search_ignores_case_accents_and_stray_spaces(h):
    h.replace("Straße  Plan", "text", bank="%C3%89mile-Notes")
    assert [row["bank"] for row in h.admin("banks?q=%C3%A9mile%20")["items"]] == ["Émile-Notes"]
    assert [row["document"] for row in h.admin("documents?q=%20strasse%20plan")["items"]] == ["Straße  Plan"]
    assert h.admin("documents?q=emile")["items"] == []


@pytest.mark.parametrize(
    ("frozen", "said"), [("/", "does not answer."), ("/health", "does not answer its health check.")]
)
def test_a_hindsight_that_hangs_does_not_answer(h, frozen, said):
    def freeze(method, target, deliver):
        hung.append(target) if hung or target == "/health" else None
        return Deferred() if hung and target.startswith(frozen) else None

    hung, h.wire.meddle = [], freeze
    h.run(30, until=lambda: hung)
    h.run(16)
    assert h.admin("status")["verdict"]["text"].startswith(f"Hindsight {said}")
