"""The least model work, and none of it while people need the card."""

import pytest

from tests.support.harness import ALWAYS, HOUR, NIGHT, Harness, answer_with

PROBE = {"url": "http://gpu/metrics", "metric": "vllm:num_requests_running", "above": 0}
SHORT = [{"start": "01:00", "end": "01:10"}]


def gpu(h, running):
    h.wire.pages[PROBE["url"]] = f'vllm:num_requests_running{{model_name="m"}} {running}\n'


def starts(h, since=0):
    return [(round(at - since), body["items"][0]["document_id"]) for at, _, body in h.hindsight.retains]


def consolidations(h):
    return [op for op in h.hindsight.ops.values() if op.kind == "consolidation"]


def taught(seconds_per_kb, **settings):
    """A gate that has seen a few operations, and has nothing queued."""
    h = Harness(**settings)
    h.hindsight.seconds_per_byte = seconds_per_kb / 1000
    for size in (3000, 6000, 12000):
        h.replace("lesson", "x" * size)
        h.flush()
    h.hindsight.retains.clear()
    return h


def test_the_next_operation_waits_for_follow_on_work_but_not_for_a_strangers(h):
    h.hindsight.start("b", "consolidation", 1e9)
    h.run(1)
    h.hindsight.delay, h.hindsight.consolidation_delay = 10, 50
    h.replace("a", "text")
    h.replace("b", "text")
    began = h.now
    h.flush()
    assert starts(h, began) == [(0, "a"), (61, "b")]


def test_the_wait_for_follow_on_work_is_bounded():
    h = Harness(drain={"follow_on_deadline_seconds": 100})
    h.hindsight.consolidation_delay = 1e9
    h.replace("a", "text")
    h.replace("b", "text")
    began = h.now
    h.flush()
    assert starts(h, began)[1] == (102, "b")


def test_a_bank_is_consolidated_once_when_its_queue_is_done_even_across_a_restart():
    h = Harness(drain={"consolidate": True, "spacing_seconds": 10})
    h.hindsight.configs["b"] = {"enable_auto_consolidation": False}
    for name in "abc":
        h.replace(name, "text")
    h.admin("flush")
    h.run(60, until=lambda: h.metric("queue_depth") == 0)
    assert consolidations(h) == []
    h.restart()
    h.flush()
    assert (len(consolidations(h)), h.metric("consolidations_owed")) == (1, 0)
    assert not [target for method, target, _ in h.wire.requests if method == "PATCH"]


def test_a_bank_that_consolidates_by_itself_is_left_to_it():
    h = Harness(drain={"consolidate": True})
    h.replace("a", "text")
    h.flush()
    assert (h.metric("consolidations_total"), h.metric("consolidations_owed")) == (0, 0)


def test_consolidation_gets_its_time_before_the_window_closes():
    h = Harness(windows=SHORT, drain={"consolidate": True})
    h.hindsight.configs["b"] = {"enable_auto_consolidation": False}
    h.hindsight.delay = h.hindsight.consolidation_delay = 30
    for number in range(50):
        h.replace(f"d{number}", "text")
    h.skip_to(NIGHT)
    h.run(HOUR)
    last = max(h.hindsight.ops.values(), key=lambda op: op.due)
    assert (last.kind, h.metric("consolidations_owed"), h.metric("overrun_seconds_total")) == ("consolidation", 0, 0)
    assert NIGHT + 480 < last.due <= NIGHT + 600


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


def test_an_idle_gpu_drains_by_day_but_leaves_a_live_chat_until_its_age():
    h = Harness(busy=[PROBE], drain={"idle_seconds": 600, "max_age_seconds": 2 * HOUR})
    gpu(h, 0)
    began = h.now
    h.replace("note", "text")
    for _ in range(61):
        h.append("chat", "turn")
        h.run(120)
    assert starts(h, began) == [(900, "note"), (2 * HOUR, "chat")]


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


def test_the_list_knows_of_the_time_kept_for_another_banks_consolidation():
    h = taught(10, windows=SHORT, drain={"consolidate": True})
    h.hindsight.configs["other"] = {"enable_auto_consolidation": False}
    h.disk.db.execute("INSERT INTO pending_consolidations VALUES ('other', '', '[]', 45000, 0, 0, NULL, 1e12, 0)")
    h.replace("d", "x" * 9000)
    h.skip_to(NIGHT + 10)
    assert (h.admin("status")["reason"], h.admin("documents")["items"][0]["reason"]) == ("does_not_fit",) * 2


def test_a_pending_consolidation_keeps_no_key_on_disk_and_goes_once_its_caller_is_back():
    h = Harness(keys={"SECRET-KEY"}, urgent=[{"bank": "b"}], drain={"consolidate": True})
    h.hindsight.configs["b"] = {"enable_auto_consolidation": False}
    h.replace("d", "text", key="SECRET-KEY")
    h.run(10)
    assert (h.metric("consolidations_owed"), "SECRET" in "".join(h.disk.db.iterdump())) == (1, False)
    h.restart()
    h.flush()
    assert consolidations(h) == []
    h.bank("POST", "/memories/recall", {"query": "q"}, key="SECRET-KEY")
    h.flush()
    assert (len(consolidations(h)), h.metric("consolidations_owed")) == (1, 0)


def test_a_bank_whose_settings_cannot_be_read_is_consolidated():
    h = Harness(drain={"consolidate": True})
    off = answer_with(404, {"detail": "Bank configuration API is disabled."})
    h.wire.meddle = lambda method, target, deliver: off() if target.endswith("/config") else None
    h.replace("d", "text")
    h.flush()
    assert h.metric("consolidations_total") == 1


@pytest.mark.parametrize(("method", "body"), [("DELETE", None), ("PATCH", {"tags": ["t"]})])
def test_a_change_to_stored_facts_calls_for_a_consolidation(method, body):
    h = Harness(drain={"consolidate": True})
    h.hindsight.configs["b"] = {"enable_auto_consolidation": False}
    h.replace("d", "text")
    h.flush()
    h.document(method, "no such document", body)
    assert h.metric("consolidations_owed") == 0
    h.document(method, "d", body)
    h.flush()
    assert h.metric("consolidations_total") == 2


def test_hindsight_does_not_retry_the_gates_own_consolidation():
    h = Harness(drain={"consolidate": True})
    h.hindsight.configs["b"], h.hindsight.consolidation_delay = {"enable_auto_consolidation": False}, 500
    h.replace("d", "text")
    h.admin("flush")
    h.run(60, until=lambda: consolidations(h))
    (parked,) = consolidations(h)
    parked.retry_at = h.now + 60
    h.run(10)
    assert (bool(parked.child_cancelled_at), h.admin("status")["running"], h.metric("consolidations_owed")) == (
        True,
        None,
        1,
    )
