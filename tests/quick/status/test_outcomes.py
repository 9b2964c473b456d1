"""Status is healthy only when memories arrive and people are served, and otherwise names what took the time."""

import pytest
from twisted.internet.defer import succeed

from tests.quick.model_proxy.steps import codes, proxied
from tests.quick.status.test_report import DAY, line, taught, verdict
from tests.support.harness import ALWAYS, HOUR, NIGHT, Harness, Response, answer_with
from tests.support.nights import CAUSES, Nights

SHORT = [{"start": "01:00", "end": "01:03"}]


def said(h):
    return h.admin("status")["verdict"]["text"]


@pytest.mark.parametrize("seed", range(2 * len(CAUSES)))
def test_an_overdue_write_shows_with_the_cause_that_was_injected(seed):
    Nights(seed).run()


def test_a_window_that_is_too_short_is_not_blamed_on_the_one_write_that_failed():
    h = Harness(windows=SHORT, drain={"batch_seconds": 0}, start=NIGHT - 60)
    h.hindsight.fail_on, h.hindsight.delay = "POISON", 15
    for number in range(40):
        h.replace(f"d{number}", "text" if number else "POISON")
    h.run(300)
    assert "were left when it ended, because there was more work than time. The gate spent " in line(h, "Last")


@pytest.mark.parametrize("drain", [{}, {"max_age_seconds": 7 * DAY}])
def test_the_warning_of_a_backlog_lasts_through_a_pause_and_its_window(drain):
    h = taught(30, windows=[{"start": "01:00", "end": "01:02"}], drain=drain)
    for number in range(8):
        h.replace(f"d{number}", "x" * 2900)
    h.admin("pause", seconds=1800)
    assert codes(h) == ["backlog"]
    h.skip_to(NIGHT)
    h.run(20)
    assert (codes(h), line(h, "Window")) == (["backlog"], "It is open until Tue 2 Jun 01:02 UTC.")
    h.run(200)
    assert codes(h)[0] == "overdue"


def test_a_model_that_failed_in_the_night_is_told_in_the_past():
    h = Harness(windows=SHORT, start=NIGHT - 60)
    h.hindsight.fail_on, h.hindsight.fail_status = " ", 503
    h.replace("d", "text")
    h.run(120)
    assert verdict(h) == "outage"
    h.run(HOUR)
    problem = h.admin("status")["verdict"]
    assert problem["text"].endswith("between Tue 2 Jun 01:00 UTC and Tue 2 Jun 01:03 UTC, the model was failing.")
    assert "`hsgate flush`" in problem["advice"]


def test_a_retry_after_that_outlasts_an_outage_is_still_hindsights_doing():
    h = Harness(windows=SHORT, start=NIGHT - 10)
    h.on_next("POST", "/memories", answer_with(503, {"detail": "busy"}, {"retry-after": ["100"]}))
    h.replace("d", "text")
    for h.wire.down in (False, True, False):
        h.run(25)
        h.admin("status")
    h.run(200)
    assert "with Hindsight failing" in line(h, "Last")


def test_writes_that_wait_hours_for_a_lull_are_late_but_not_for_a_night_asleep():
    busy = [{"url": "http://gpu", "metric": "busy"}]
    h, _, _ = proxied(windows=[], busy=busy, drain={"idle_seconds": 60, "poll_interval_seconds": 60})
    h.wire.pages["http://gpu"] = lambda _: succeed(Response(200, b"busy 1\n"))
    h.replace("d", "text")
    h.sleep_until(h.now + 10 * HOUR)
    assert verdict(h) == "healthy"
    h.run(4 * HOUR)
    assert (verdict(h), said(h).endswith("no window was open, and no lull came.")) == ("never_drains", True)


def test_facts_that_outlive_a_window_without_their_consolidation_show_until_they_have_it():
    h, model, _ = proxied(windows=SHORT, start=NIGHT - 60)
    h.replace("d", "text")
    h.run(120, until=lambda: model.running() == ["consolidation"])
    model.chat(900)
    h.run(700)
    assert (h.text("d"), verdict(h), said(h).endswith("people were using the model.")) == (
        "text",
        "unconsolidated",
        True,
    )
    assert (h.metric("healthy"), h.metric('problem{code="unconsolidated"}')) == (0, 1)
    h.run(400)
    assert (verdict(h), h.metric("healthy")) == ("healthy", 1)


def test_chats_that_fail_show_across_a_restart_until_the_model_is_back():
    h, model, _ = proxied()
    model.state = "off"
    assert model.chat(1)().status == 502
    h.run(HOUR)
    h.restart()
    h.run(40)
    assert said(h) == "1 request to the model failed on Mon 1 Jun 12:00 UTC, and none has worked since."
    model.state = "up"
    h.run(40)
    assert verdict(h) == "healthy"


def test_recalls_that_fail_show_until_one_works(h):
    h.bank("PUT", body={})
    h.on_next("POST", "/recall", answer_with(500, {"detail": "no"}))
    seen = []
    for _ in range(2):
        h.bank("POST", "/memories/recall", {"query": "q"})
        seen.append(verdict(h))
    assert seen == ["people_failing", "healthy"]


def test_a_request_that_is_kept_waiting_shows():
    h = Harness(urgent=[{"synchronous": True}])
    h.hindsight.delay = 200
    h.begin("POST", "/v1/default/banks/b/memories", {"items": [{"content": "text"}]})
    h.run(130)
    assert verdict(h) == "people_waiting"
    h.run(100)
    assert (verdict(h), h.admin("status")["gains"][-1][:34]) == ("healthy", "1 request waited for queued writes")


@pytest.mark.parametrize(("mode", "expected"), [("concise", ["model_bypassed"]), ("chunks", [])])
def test_a_bypassed_proxy_shows_across_a_restart_unless_no_model_is_needed(mode, expected):
    h, model, _ = proxied(windows=ALWAYS)
    h.hindsight.before_work, h.hindsight.configs["b"] = lambda op: None, {"retain_extraction_mode": mode}
    h.replace("d", "text")
    h.run(60)
    h.restart()
    assert codes(h) == expected
    model.ask("/hindsight/v1/chat/completions", {"messages": [{"content": "Say 'ok'"}]})
    assert codes(h) == []


def test_giving_way_is_a_state_and_its_time_is_told_afterwards():
    h, model, _ = proxied(windows=ALWAYS)
    h.append("d", "one")
    h.append("d", "two")
    h.run(HOUR, until=lambda: model.running() == ["retain"])
    model.chat(60)
    h.run(30)
    assert [h.admin("status")[key] for key in ("state", "reason")] == ["giving_way", "person"]
    h.run(300)
    status, (window,) = h.admin("status"), h.admin("history")["periods"]
    assert "people used the model for 1 min" in status["last_day"] and "it gave way for 1.5 min" in status["last_day"]
    assert status["gains"][0] == "1 write was merged into others, and so not extracted alone."
    assert window["seconds"] == pytest.approx(status["savings"]["seconds"]) == pytest.approx(20, abs=3)


def test_an_idle_gate_seldom_writes_and_its_timeline_is_bounded():
    h = Harness(windows=[])
    h.run(HOUR)
    before = h.disk.db.total_changes
    h.run(HOUR)
    assert h.disk.db.total_changes - before <= 30
    h.skip_to(h.now + 30 * DAY)
    h.run(60)
    assert h.disk.db.execute("SELECT count(*) FROM timeline").fetchone()[0] <= 8 * 288 + 5


def test_a_send_that_is_refused_is_no_flush_and_one_during_a_pause_shows_the_pause(h):
    h.admin("flush", bank="b", document="nothing")
    h.run(10)
    assert h.admin("history")["periods"] == []
    h.hindsight.delay = 60
    h.replace("d", "text")
    h.admin("pause")
    h.admin("flush", bank="b", document="d")
    h.run(10)
    assert h.admin("status")["explanation"] == "An operation is under way. All else stays paused."


def test_a_document_is_found_as_the_page_prints_it_and_no_window_is_named_where_there_is_none():
    h = Harness(windows=[])
    h.replace("note-123", "text", bank="big")
    assert [row["state"] for row in h.admin("documents?q=big%20/%20note-123")["items"]] == ["needs a flush"]
