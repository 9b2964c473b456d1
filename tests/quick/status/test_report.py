"""Status is true: its verdict, what it says will happen, and its history."""

import random

import pytest

from tests.support.harness import ALWAYS, HOUR, NIGHT, NOON, Harness

DAY = 24 * HOUR
BUSY = {"url": "http://gpu/metrics", "metric": "load"}


def line(h, label):
    return next(each["text"] for each in h.admin("status")["lines"] if each["label"] == label)


def verdict(h):
    h.run(4)
    return h.admin("status")["verdict"]["code"]


def taught(seconds=2, **settings):
    h = Harness(**settings)
    h.hindsight.seconds_per_byte = seconds / 3000
    h.wire.pages[BUSY["url"]] = "load 0"
    for size in (3000, 12000, 6000):
        h.replace("lesson", "x" * size)
        h.flush()
    h.hindsight.retains.clear()
    return h


def test_an_empty_queue_is_healthy_and_idle(h):
    assert (verdict(h), h.admin("status")["state"]) == ("healthy", "idle")


def test_a_full_queue_leads_and_nothing_says_that_retains_are_queued():
    h = Harness(limits={"queue_bytes": 300_000})
    while h.replace(f"d{h.disk.uses}", "x" * 1000).status == 200:
        pass
    h.wire.down = True
    assert verdict(h) == "full"
    assert "still being queued" not in str(h.admin("status"))


def test_refused_retains_show_for_a_while(h):
    assert h.replace("d", " ").status == 422
    assert h.admin("status")["verdict"]["text"] == "1 retain was refused in the last 15 minutes, with HTTP 422."
    h.run(900)
    assert verdict(h) == "healthy"


def test_a_hindsight_that_is_down_or_has_no_database_shows(h):
    seen = []
    for h.wire.down, h.hindsight.healthy in ((False, False), (True, True), (False, True)):
        seen.append(verdict(h))
    assert seen == ["unhealthy", "unreachable", "healthy"]


def test_a_failed_flush_says_what_did_not_go_and_why_even_after_a_restart(h):
    h.hindsight.fail_on, h.hindsight.fail_status = " ", 503
    h.replace("a", "text")
    h.replace("b", "text")
    h.flush()
    h.restart()
    assert h.admin("status")["verdict"]["text"].startswith("The last flush did not deliver 2 writes.")
    assert "The last error was: " in line(h, "Last") and "503" in line(h, "Last")
    h.hindsight.fail_on = None
    h.flush()
    assert (verdict(h), line(h, "So far")[:45]) == ("healthy", "2 writes have been delivered in 2 operations.")


def test_failing_writes_show_and_then_show_as_set_aside():
    h = Harness(windows=ALWAYS)
    h.run(1)
    h.hindsight.fail_on = "POISON"
    h.replace("d", "POISON")
    assert verdict(h) == "failing"
    h.run(HOUR)
    assert verdict(h) == "set_aside"


def test_stuck_work_shows_and_nothing_is_said_to_be_next():
    h = Harness(windows=ALWAYS)
    h.hindsight.delay = 100
    h.replace("d", "text")
    h.run(20)
    h.hindsight.restart_as_another_worker()
    h.run(20)
    assert (verdict(h), h.admin("status")["next_at"], h.admin("status")["reason"]) == ("stuck", None, "stuck")


def test_a_broken_signal_shows_until_it_is_removed():
    h = Harness(busy=[BUSY])
    assert verdict(h) == "signal"
    h.gate.reconfigure(h.settings.model_copy(update={"busy": ()}))
    assert (verdict(h), h.admin("status")["probes"]) == ("healthy", [])


def test_the_state_during_a_pause_and_between_two_operations():
    h = Harness(drain={"batch_seconds": 0, "spacing_seconds": 30})
    h.hindsight.delay = 10
    h.replace("a", "text")
    h.replace("b", "text")
    h.admin("flush")
    h.run(20)
    assert [h.admin("status")[key] for key in ("state", "explanation")] == [
        "draining",
        "The drain is between two operations.",
    ]
    h.run(25)
    h.admin("pause")
    assert [h.admin("status")[key] for key in ("state", "explanation")] == [
        "paused",
        "The drain is paused. The running operation goes on.",
    ]


@pytest.mark.parametrize(
    ("settings", "pause", "said"),
    [
        ({}, 2 * HOUR, "The drain starts on Tue 2 Jun 01:00 UTC, in 13 h."),
        (
            {"windows": [{"start": "01:00", "end": "07:00", "days": ["sun"]}]},
            None,
            "The drain starts on Sun 7 Jun 01:00 UTC, in 5.5 d.",
        ),
        ({"windows": []}, None, "Nothing goes until somebody flushes."),
        ({"windows": [{"when": BUSY}]}, None, "The drain starts when a signal opens a window."),
        (
            {"drain": {"max_age_seconds": HOUR}},
            None,
            "The drain starts on Mon 1 Jun 13:00 UTC, in 1 h, when a document reaches its maximum age.",
        ),
    ],
)
def test_what_next_says(settings, pause, said):
    h = Harness(**settings)
    h.replace("d", "text")
    if pause:
        h.admin("pause", seconds=pause)
    assert line(h, "Next") == said


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.slow
def test_next_is_when_something_really_goes(seed):
    chance = random.Random(seed)
    start, busy = chance.randrange(24), chance.choice([[], [BUSY]])
    window = {"start": f"{start}:00", "end": f"{(start + chance.choice([1, 6, 20])) % 24}:00"}
    window |= chance.choice([{}, {"days": ["tue", "wed"]}])
    drain = {"max_age_seconds": chance.choice([None, None, 5 * HOUR]), "poll_interval_seconds": 60}
    drain |= {"idle_seconds": chance.choice([None, 900])}
    h = Harness(windows=[window], busy=busy, drain=drain)
    h.wire.pages[BUSY["url"]] = "load 0"
    h.restart()
    h.admin("pause", seconds=chance.choice([100, 2 * HOUR, 15 * HOUR]))
    h.replace("d", "text")
    h.run(chance.randrange(90))
    said = h.admin("status")["next_at"]
    assert h.run(3 * DAY, until=lambda: h.hindsight.retains)
    assert h.hindsight.retains[0][0] == pytest.approx(said, abs=1)


@pytest.mark.parametrize(
    "traffic",
    [
        [("chat", 3000, f"context {n}") for n in range(15)],
        [("chat", 200, None)] * 15,
        [(f"note {n}", 3000, None) for n in range(60)],
        [(f"note {n}", 3000, None) for n in range(400)],
    ],
    ids=["appends that cannot merge", "appends that merge", "notes", "more notes than are planned"],
)
@pytest.mark.parametrize("consolidate", [False, True])
@pytest.mark.slow
def test_the_estimate_counts_the_operations_that_are_really_made(traffic, consolidate):
    h = taught(10, drain={"consolidate": consolidate})
    h.hindsight.configs["b"] = {"enable_auto_consolidation": not consolidate}
    items = [
        {"document_id": name, "content": "x" * size, "context": context, "update_mode": "append"}
        for name, size, context in traffic
    ]
    for request in [[item] for item in items] if traffic[0][0] == "chat" else [items]:
        h.bank("POST", "/memories", {"items": request, "async": True})
    status, began = h.admin("status"), h.now
    h.flush()
    made = len(h.hindsight.retains) + h.metric("consolidations_total")
    assert status["estimated_operations"] == pytest.approx(made, rel=0.2)
    if not consolidate:  # None has been timed.
        assert status["estimated_seconds"] == pytest.approx(h.now - began, rel=0.1, abs=1)


def test_whether_the_backlog_fits_allows_for_the_next_window_and_a_pause():
    h = taught(600)
    h.skip_to(NIGHT + 6 * HOUR - 300)
    for number in range(12):
        h.replace(f"d{number}", "x" * 2900)
    status = h.admin("status")
    assert (status["fits_next_window"], status["done_at"]) == (True, pytest.approx(NIGHT + DAY + 2 * HOUR, abs=300))
    h.admin("pause", seconds=3 * DAY)
    assert (h.admin("status")["fits_next_window"], h.admin("status")["next_at"]) == (
        False,
        NIGHT + 4 * DAY,
    )


def test_a_window_is_remembered_across_restarts_with_no_names():
    h = Harness(drain={"max_attempts": 1, "batch_seconds": 0}, windows=[{"start": "01:00", "end": "01:10"}])
    h.hindsight.fail_on, h.hindsight.delay = "POISON", 150
    for name, text in (("private", "POISON"), *((f"private {n}", "text") for n in range(4))):
        h.replace(name, text)
    h.skip_to(NIGHT)
    h.run(400)
    h.restart()
    h.run(HOUR)
    h.restart()
    (period,) = h.admin("history")["periods"]
    assert (period["started_at"], period["until"]) == (NIGHT, pytest.approx(NIGHT + 600, abs=5))
    assert [period[key] for key in ("kind", "delivered", "failures", "set_aside", "left")] == ["window", 2, 1, 1, 2]
    assert line(h, "Last").startswith("Window of Tue 2 Jun 01:00 UTC: 2 writes were delivered. 1 attempt")
    assert "private" not in str(h.admin("history"))


def test_a_window_in_which_the_gate_died_ends_when_the_gate_was_last_seen():
    h = Harness()
    h.skip_to(NIGHT)
    h.run(HOUR + 1)
    h.life.dead = True
    h.skip_to(NIGHT + DAY + HOUR)
    h.restart()
    h.run(10)
    shown = [
        (each["started_at"] - NIGHT, each["ended"] and each["until"] - NIGHT) for each in h.admin("history")["periods"]
    ]
    assert shown == [(DAY + HOUR, False), (0, pytest.approx(HOUR, abs=300))]


def test_the_history_keeps_a_week():
    h = Harness(windows=ALWAYS)
    for hour in range(10 * 24):
        h.skip_to(NOON + hour * HOUR)
        h.run(1)
    assert len(h.admin("history")["periods"]) in (9, 10)


def test_set_aside_writes_of_one_document_are_told_apart_and_retried_in_order():
    h = Harness(drain={"max_attempts": 1})
    h.hindsight.fail_on = "POISON"
    for text in ("POISON one", "POISON two", "POISON three"):
        h.append("d", text)
    h.flush()
    assert [(write["write"], write["earlier_set_aside"]) for write in h.set_aside()] == [(1, 0), (2, 1), (3, 2)]
    h.hindsight.fail_on = None
    assert h.admin("retry", bank="b", document="d", up_to=2)["changed"] == 2
    h.flush()
    assert h.text("d") == "POISON one\nPOISON two"


def test_a_drop_takes_only_what_its_question_named(h):
    h.append("d", "one")
    asked = h.admin("drop", bank="b", waiting=True, dry_run=True)
    h.append("d", "two")
    assert asked["text"].startswith("The gate holds the only copy. Drop 1 write (") and asked["text"].endswith(
        " to b/d?"
    )
    assert h.admin("drop", bank="b", waiting=True, up_to=asked["up_to"])["text"] == "Dropped: 1 write."
    h.flush()
    assert h.text("d") == "two"


def test_banks_and_documents_can_be_searched_and_paged(h):
    for bank in ("b", "a", "c"):
        for name in ("100% Done", "other"):
            h.replace(name, "text", bank=bank)
    first = h.admin("banks?limit=2")
    assert [row["bank"] for row in first["items"] + h.admin(f"banks?after={first['next']}")["items"]] == list("abc")
    (found,) = h.admin("documents?bank=a&q=%25%20done")["items"]
    assert (found["document"], found["why"]) == ("100% Done", "No window is open. It may go from Tue 2 Jun 01:00 UTC.")
