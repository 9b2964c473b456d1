"""The least model work, and none of it while people need the card."""

import pytest

from tests.quick.schedule.steps import PROBE, SHORT, gpu, starts, taught
from tests.support.harness import ALWAYS, HOUR, NIGHT, Harness


def test_it_takes_what_fits_and_starts_nothing_that_would_overrun():
    h = taught(10, windows=SHORT)
    for name, size in (("first", 35_000), ("big", 35_000), ("small", 9000)):
        h.replace(name, "x" * size)
    h.skip_to(NIGHT)
    h.run(520)
    assert ([name for _, name in starts(h)], h.admin("status")["reason"]) == (["first", "small"], "does_not_fit")
    h.replace("newer", "x" * 35_000)
    h.skip_to(NIGHT + 24 * HOUR)
    h.run(10)
    assert starts(h)[-1][1] == "big"


def test_one_that_fits_no_window_goes_first_when_one_opens():
    h = taught(10, windows=SHORT)
    h.replace("small", "x" * 3000)
    h.replace("huge", "x" * 90_000)
    h.skip_to(NIGHT)
    h.run(HOUR)
    assert starts(h, NIGHT) == [(0, "huge")]
    assert h.metric("overrun_seconds_total") == pytest.approx(300, abs=2)


def test_a_busy_bank_does_not_crowd_out_the_others():
    h = Harness(drain={"batch_seconds": 0})
    for number in range(40):
        h.replace(f"d{number}", "text", bank="busy" if number % 2 else "also-busy")
    h.replace("late", "text", bank="quiet")
    h.flush()
    assert [name for _, name in starts(h)].index("late") == 8


def test_it_waits_for_a_quiet_gpu_and_asks_only_when_there_is_work():
    h = Harness(windows=ALWAYS, busy=[PROBE])
    gpu(h, 2)
    h.wire.requests.clear()
    h.restart()
    h.run(600)
    assert [target for _, target, _ in h.wire.requests].count(PROBE["url"]) == 1, "once, to show a fault at the start"
    h.replace("a", "text")
    h.replace("b", "text")
    h.run(600)
    assert (h.sent, h.admin("status")["reason"], h.metric('waiting{reason="busy"}')) == ([], "busy", 1)
    gpu(h, 0)
    freed = h.now
    h.run(60)
    assert starts(h, freed) == [(35, "a"), (36, "b")]


def test_a_failing_probe_is_shown_and_does_not_stop_the_drain():
    h = Harness(windows=ALWAYS, busy=[PROBE])
    h.replace("d", "text")
    h.run(60)
    assert (h.text("d"), h.admin("status")["probes"][0]["error"]) == ("text", "ConnectionRefusedError")
    assert h.metric('probe_up{probe="0:vllm:num_requests_running"}') == 0


def test_recall_holds_the_drain_but_cannot_starve_it():
    h = Harness(windows=ALWAYS)
    began = h.now
    for second in range(0, 400, 10):
        h.bank("POST", "/memories/recall", {"query": "q"})
        if second == 0:
            h.replace("d", "text")
        h.run(10)
    assert starts(h, began) == [(300, "d")]


def test_a_flush_ignores_people():
    h = Harness(busy=[PROBE])
    gpu(h, 2)
    h.replace("d", "text")
    h.bank("POST", "/memories/recall", {"query": "q"})
    began = h.now
    h.flush()
    assert starts(h, began) == [(0, "d")]


def test_an_idle_gpu_drains_by_day_but_leaves_a_live_chat_for_ten_minutes():
    h = Harness(busy=[PROBE], drain={"idle_seconds": 60})
    gpu(h, 0)
    began = h.now
    h.replace("note", "text")
    for _ in range(8):
        h.append("chat", "turn")
        h.run(120)
    assert starts(h, began) == [(210, "note"), (660, "chat")]


def test_a_probe_that_fails_does_not_show_an_idle_gpu():
    h = Harness(busy=[PROBE], drain={"idle_seconds": 60})
    h.replace("d", "text")
    h.run(HOUR)
    assert h.sent == []


def test_a_document_that_is_replaced_all_day_still_ages():
    h = Harness(drain={"max_age_seconds": 600})
    began = h.now
    for _ in range(7):
        h.replace("session", "text")
        h.run(90)
    assert starts(h, began) == [(600, "session")]


def chat(h, turns, seconds_apart):
    for _ in range(turns):
        h.append("chat", "turn")
        h.run(seconds_apart)


def test_in_a_window_a_single_write_goes_at_once_and_a_conversation_when_it_has_ended():
    h = Harness(windows=ALWAYS)
    began = h.now
    chat(h, 5, 60)
    assert h.admin("status")["reason"] == "settling"
    h.replace("note", "text")
    h.run(600)
    assert starts(h, began) == [(0, "chat"), (300, "note"), (390, "chat")]


def test_a_conversation_waits_neither_for_ever_nor_past_the_windows_end():
    h = Harness(
        windows=[{"start": "12:00", "end": "13:30"}], drain={"poll_interval_seconds": 30, "settle_seconds": 900}
    )
    began = h.now
    chat(h, 30, 200)
    assert [at for at, _ in starts(h, began)] == [0, 200 + HOUR, pytest.approx(1.5 * HOUR - 90, abs=2)]


def test_a_lull_needs_no_signal_and_no_window():
    h = Harness(windows=[], drain={"idle_seconds": 600})
    began = h.now
    h.replace("d", "text")
    h.run(500)
    h.bank("POST", "/memories/recall", {"query": "q"})
    assert h.admin("status")["next_at"] == began + 800  # A recall delays work by ten quiet times at most.
    h.run(700)
    assert starts(h, began) == [(800, "d")]


def test_a_sleep_counts_as_a_lull_and_not_as_work():
    h = Harness(windows=[], drain={"idle_seconds": 60, "settle_seconds": 0, "batch_seconds": 0})
    h.hindsight.delay = 100
    h.replace("running", "text")
    h.replace("waiting", "text")
    h.run(100)
    h.sleep_until(woken := h.now + 9 * HOUR)
    h.run(200)
    assert (starts(h, woken)[1], h.metric("drain_timeout_total")) == ((pytest.approx(61, abs=2), "waiting"), 0)
    assert h.meta("retain_forecast")["seconds"] == pytest.approx(100, abs=2)


def test_in_a_lull_only_a_write_that_another_can_follow_waits_to_settle():
    h = Harness(windows=[], drain={"idle_seconds": 60})
    h.replace("named", "may go on")
    h.replace(None, "is all that there is")
    h.run(70)
    assert [item["content"] for item in h.sent] == ["is all that there is"]
    h.run(90)
    assert len(h.sent) == 2
