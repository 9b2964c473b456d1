"""Each check is true while its condition holds, and status agrees with what the fakes have logged."""

import pytest
from twisted.internet.defer import succeed

from hsgate.gpu.load import Load
from hsgate.status import checks
from hsgate.status.outlook import Outlook
from tests.quick.model_proxy.steps import codes, proxied
from tests.quick.status.test_report import DAY, line, taught, verdict
from tests.support.harness import ALWAYS, HOUR, NIGHT, Harness, Response, answer_with
from tests.support.model_calls import extraction
from tests.support.truthfulness import FAULTS, Truthfulness

SHORT = [{"start": "01:00", "end": "01:03"}]


def said(h):
    return h.admin("status")["verdict"]["text"]


@pytest.mark.parametrize("seed", [*range(2 * len(FAULTS)), 102])
def test_status_agrees_with_what_the_fakes_have_logged(seed):
    Truthfulness(seed).run()


@pytest.mark.parametrize(
    ("fault", "thing", "name", "bug"),
    [
        ("model off", checks, "_CHECKS", [each for each in checks._CHECKS if each is not checks.work_fails]),
        ("chat", Outlook, "what_matters", lambda self, wait: wait),
        ("chat", Outlook, "is_giving_way", lambda self, wait: True),
        ("chat", Load, "take", lambda self, now: {}),
    ],
)
def test_that_comparison_catches_a_planted_bug(monkeypatch, fault, thing, name, bug):
    monkeypatch.setattr(thing, name, bug)
    with pytest.raises(AssertionError):
        for seed in range(FAULTS.index(fault), 60, len(FAULTS)):
            Truthfulness(seed).run()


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
    assert codes(h) == ["backlog"]


def test_a_pause_that_covers_the_next_window_shows(h):
    h.replace("d", "text")
    h.admin("pause", seconds=20 * HOUR)
    assert said(h) == "The pause lasts through the window that closes on Tue 2 Jun 07:00 UTC."
    h.admin("pause", seconds=14 * HOUR)
    assert verdict(h) == "healthy"


def test_a_model_that_failed_in_the_night_shows_with_its_error_until_a_try_works():
    h = Harness(windows=SHORT, start=NIGHT - 60)
    h.hindsight.fail_on, h.hindsight.fail_status = " ", 503
    h.replace("d", "text")
    h.run(HOUR)
    assert said(h).startswith("Hindsight's model failed when it was last sent work.")
    assert "1 write was left when it ended. The last error was: " in line(h, "Last") and "503" in line(h, "Last")
    assert "503" not in h.ask("GET", "/admin/status").body.decode() + h.ask("GET", "/admin/history").body.decode()
    h.hindsight.fail_on = None
    h.skip_to(NIGHT + DAY)
    h.run(200)
    assert (verdict(h), line(h, "Last")) == ("healthy", "Window of Wed 3 Jun 01:00 UTC: 1 write was delivered.")


def test_while_hindsight_is_down_that_is_the_reason_and_no_time_is_promised():
    h = Harness(windows=[], drain={"idle_seconds": 60})
    h.wire.down = True
    h.replace("d", "text")
    h.run(5)
    status, (document,) = h.admin("status"), h.admin("documents")["items"]
    assert [status[key] for key in ("explanation", "next_at", "done_at")] == ["Hindsight is down.", None, None]
    assert document["why"] == "Hindsight is down. Nothing goes until it is back."


@pytest.mark.parametrize(
    ("settings", "hours"),
    [
        ({}, 25),
        ({"windows": ALWAYS}, 3),
        ({"drain": {"max_age_seconds": HOUR}}, 4),
        ({"drain": {"idle_seconds": 1}}, 3),
    ],
)
def test_a_write_is_late_by_its_age_alone_and_a_running_flush_is_not_advised(settings, hours):
    h = Harness(**settings)
    h.admin("pause", seconds=30 * DAY)
    h.replace("d", "text")
    h.skip_to(h.now + (hours - 0.1) * HOUR)
    assert "overdue" not in codes(h)
    h.skip_to(h.now + 0.2 * HOUR)
    late = h.admin("status")["verdict"]
    assert (
        late["text"] == "Writes have waited since Mon 1 Jun 12:00 UTC. The drain is paused until Wed 1 Jul 12:00 UTC."
    )
    assert (late["advice"], late["page_advice"][-17:]) == (
        "To send the work now, run `hsgate flush`.",
        " press Flush now.",
    )
    h.hindsight.delay = 100
    h.admin("flush")
    assert [h.admin("status")["verdict"][key] for key in ("code", "advice")] == ["overdue", ""]


def test_a_window_that_is_added_while_the_gate_is_stopped_was_not_lost():
    h = Harness(windows=[{"start": "20:00", "end": "21:00"}])
    h.replace("d", "text")
    h.life.dead = True
    h.skip_to(h.now + 3 * HOUR)
    h.settings = Harness(windows=[{"start": "13:00", "end": "14:00"}]).settings
    h.restart()
    assert (verdict(h), h.admin("history")["periods"]) == ("healthy", [])


def test_a_busy_signal_that_holds_the_lulls_is_named_with_its_value():
    busy = [{"url": "http://gpu", "metric": "busy"}]
    h, _, _ = proxied(windows=[], busy=busy, drain={"idle_seconds": 60, "poll_interval_seconds": 60})
    h.wire.pages["http://gpu"] = lambda _: succeed(Response(200, b"busy 3\n"))
    h.replace("d", "text")
    h.run(4 * HOUR)
    assert said(h) == "Writes have waited since Mon 1 Jun 12:00 UTC. The signal busy is 3, so the GPU is busy."


def test_facts_that_have_waited_too_long_for_their_consolidation_show_until_they_have_it():
    h = Harness(windows=ALWAYS, drain={"consolidate": True})
    h.hindsight.configs["b"] = {"enable_auto_consolidation": False}
    h.hindsight.delay = 10
    h.replace("d", "text")
    h.run(5)
    h.admin("pause", seconds=4 * HOUR)
    h.run(60)
    h.skip_to(h.now + 3.5 * HOUR)
    assert (verdict(h), h.metric("healthy"), h.metric('problem{code="unconsolidated"}')) == ("unconsolidated", 0, 1)
    h.flush()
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


def test_a_model_server_that_is_back_is_not_down_while_it_works_on_a_long_call():
    h, model, calls = proxied()
    model.state = "off"
    calls.send(extraction("text"), seconds=600)
    h.run(60)
    assert verdict(h) == "outage"
    model.state = "up"
    h.run(30)
    assert (model.running(), verdict(h)) == (["call"], "healthy")


@pytest.mark.parametrize("then", ["a recall", "a delivery", "a restart of Hindsight"])
def test_recalls_that_fail_show_until_hindsight_is_seen_to_work(h, then):
    h.bank("PUT", body={})
    h.on_next("POST", "/recall", answer_with(500, {"detail": "no"}))
    h.bank("POST", "/memories/recall", {"query": "q"})
    assert verdict(h) == "people_failing"
    if then == "a recall":
        h.bank("POST", "/memories/recall", {"query": "q"})
    elif then == "a delivery":
        h.replace("d", "text")
        h.flush()
    else:
        for h.wire.down in (True, False):
            verdict(h)
    assert verdict(h) == "healthy"


def test_a_request_that_is_kept_waiting_shows():
    h = Harness(urgent=[{"synchronous": True}])
    h.hindsight.delay = 200
    h.begin("POST", "/v1/default/banks/b/memories", {"items": [{"content": "text"}]})
    h.run(130)
    assert verdict(h) == "people_waiting"
    h.run(100)
    assert verdict(h) == "healthy"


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


def test_the_gate_gives_way_only_while_the_chat_runs_and_the_chart_has_the_models_seconds():
    h, model, _ = proxied(windows=ALWAYS)
    assert h.admin("history")["chart"] is None
    h.append("d", "one")
    h.append("d", "two")
    h.run(HOUR, until=lambda: model.running() == ["retain"])
    model.chat(60)
    seen = []
    for _ in range(2):
        h.run(35)
        seen.append([h.admin("status")[key] for key in ("state", "reason", "next_at")])
    assert seen == [["giving_way", "person", None], ["waiting", "person", None]]
    h.run(300)
    status, history = h.admin("status"), h.admin("history?span=week")
    assert status["gains"] == [
        "1 write was merged into others, and so not extracted alone.",
        "An extraction call has taken 10.0 s on average. One for each is 10 s.",
    ]
    assert history["periods"][0]["seconds"] == pytest.approx(status["savings"]["seconds"]) == pytest.approx(20, abs=3)
    assert [point["text"] for point in history["chart"]["points"]] == [
        "Mon 1 Jun 12:00 UTC, for 1 h: 2 writes waiting at most. The model worked 60 s for people, and 20 s for memory."
    ]


def test_an_idle_gate_seldom_writes_and_its_samples_are_bounded():
    h = Harness(windows=[])
    h.run(HOUR)
    before = h.disk.db.total_changes
    h.run(HOUR)
    assert h.disk.db.total_changes - before <= 30
    h.skip_to(h.now + 30 * DAY)
    h.run(60)
    assert h.disk.db.execute("SELECT count(*) FROM samples").fetchone()[0] == 1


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
