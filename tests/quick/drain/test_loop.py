"""Order, windows, the operator's switches, and restarts."""

import pytest
from twisted.internet.defer import Deferred

from hsgate.drain import operations
from hsgate.queue.merge import compose
from hsgate.queue.model import Kind, Operation, Run
from hsgate.times import iso
from tests.support.bodies import ID
from tests.support.harness import ALWAYS, HOUR, NIGHT, Harness


def test_nothing_goes_until_the_window_and_then_oldest_first_one_at_a_time():
    h = Harness(drain={"batch_seconds": 0})
    h.hindsight.delay = 10
    for name in "abca":
        h.replace(name, f"text of {name}")
    h.run(HOUR)
    h.skip_to(NIGHT - 60)
    h.run(59)
    assert h.sent == []
    assert h.admin("status")["until"] == NIGHT
    h.run(HOUR)
    assert [item["document_id"] for item in h.sent] == ["a", "b", "c"]
    assert [at - NIGHT for at, _, _ in h.hindsight.retains] == pytest.approx([0, 11.5, 23], abs=1)
    assert all(body["async"] and body["operation_id"] for _, _, body in h.hindsight.retains)
    assert (h.metric("queue_depth"), h.metric("drained_total")) == (0, 3)
    assert h.metric("last_drain_timestamp_seconds") - NIGHT == pytest.approx(33, abs=1)


def test_depth_is_documents_waiting_plus_operations_in_flight(h):
    h.hindsight.delay = 100
    h.append("a", "one")
    h.append("b", "one")
    h.admin("flush")
    h.run(5)
    assert [h.metric(f"queue_{name}") for name in ("depth", "pending", "inflight")] == [2, 1, 1]
    h.append("a", "two")
    assert [h.metric(f"queue_{name}") for name in ("depth", "pending", "inflight")] == [3, 2, 1]


def test_pause_survives_a_restart_and_flush_ignores_it():
    h = Harness(windows=ALWAYS)
    h.admin("pause")
    h.replace("d", "text")
    h.restart()
    h.run(600)
    assert (h.sent, h.metric("paused")) == ([], 1)
    h.flush()
    assert (h.text("d"), h.metric("paused")) == ("text", 1)


def test_pause_ends_a_flush_and_may_end_by_itself():
    h = Harness(windows=[])
    h.hindsight.delay = 10
    for name in "abc":
        h.replace(name, "text")
    h.admin("flush")
    h.run(5)
    h.admin("pause", seconds=60)
    h.run(600)
    assert (len(h.sent), h.metric("queue_depth"), h.metric("paused")) == (1, 2, 0)


def test_a_flush_may_be_of_one_bank_or_one_document(h):
    for bank, name in ("bx", "by", "cz"):
        h.replace(name, "text", bank=bank)
    h.flush(bank="b", document="y")
    h.flush(bank="c")
    assert [item["document_id"] for item in h.sent] == ["y", "z"]


def test_a_restart_resumes_polling_even_outside_the_window(h):
    h.hindsight.delay = 100
    h.append("d", "once")
    h.admin("flush")
    h.run(5)
    h.admin("pause")
    h.restart()
    h.run(200)
    assert (len(h.sent), h.text("d"), h.metric("queue_depth")) == (1, "once", 0)


def test_an_overdue_operation_holds_only_its_document_until_it_ends():
    h = Harness(drain={"op_poll_interval_seconds": 60})
    h.hindsight.delay = 2 * HOUR
    h.append("slow", "once")
    h.append("other", "text")
    h.skip_to(NIGHT)
    h.run(60)
    h.hindsight.delay = 0
    h.append("slow", "later")
    h.run(1.5 * HOUR)
    assert (h.text("slow"), h.text("other"), h.metric("drain_timeout_total")) == (None, "text", 1)
    assert [work["documents"] for work in h.admin("status")["stuck"]] == [["slow"]]
    h.run(HOUR)
    assert (h.text("slow"), h.metric("drain_timeout_total")) == ("once\nlater", 1)


def test_three_overdue_in_a_row_rest_the_drain():
    h = Harness(drain={"op_deadline_seconds": 100, "op_poll_interval_seconds": 10})
    h.hindsight.delay = HOUR
    for name in "abcd":
        h.append(name, "once")
    h.skip_to(NIGHT)
    h.run(HOUR)
    status = h.admin("status")
    assert (len(h.sent), status["reason"], status["until"]) == (3, "resting", NIGHT + 24 * HOUR)


@pytest.mark.parametrize("call", ["PUT", "GET"])
def test_once_stopped_it_sends_nothing_more(h, call):
    h.wire.down = True
    h.append("d", "once")
    h.wire.down = False
    h.on_next(call, "/b" if call == "PUT" else "/d", lambda _: Deferred())
    h.admin("flush")
    h.run(0.5)
    made = len(h.wire.requests)
    h.gate.stopService()
    assert (len(h.wire.requests), h.clock.getDelayedCalls()) == (made, [])


def test_a_pause_that_cannot_be_saved_does_not_pause(h):
    h.disk.db.execute("PRAGMA query_only = ON")
    assert (h.ask("POST", "/admin/pause").status, h.metric("paused")) == (503, 0)


def test_a_token_counter_that_hangs_holds_nothing_for_good(h, log):
    h.count_within_limit = lambda *_: Deferred()
    h.append("long", "word " * 3000)
    h.append("short", "text")
    h.admin("flush")
    h.run(70)
    assert h.text("short") == "text"
    assert h.document("DELETE", "long").status == 200
    assert any("event=drain_error error=TimeoutError" in line for line in log)
    log.clear()


def test_one_operation_may_hold_several_documents_and_settles_each_by_itself(h):
    for name in "abc":
        h.append(name, "text")
    writes = [operations.first_writes(h.disk.db, "b", name, 100)[0] for name in "abc"]
    runs = tuple(Run(ID, "b", write.document, compose([write], None).fingerprint) for write in writes)
    operations.begin(h.disk.db, Operation(ID, Kind.RETAIN, "b", writes[0].caller, runs, h.now), writes, [])
    h.hindsight.delay = 10
    h.admin("flush")
    h.run(3)
    assert h.metric("queue_inflight") == 1
    h.document("DELETE", "a")
    h.document("PATCH", "b", {"tags": ["t"]})
    h.flush()
    assert ([len(body["items"]) for _, _, body in h.hindsight.retains], h.metric("queue_depth")) == ([3], 0)
    assert {name: document["tags"] for name, document in h.hindsight.banks["b"].items()} == {"b": ["t"], "c": []}


def test_the_newest_traceparent_goes_with_the_operation(h):
    traces = [f"00-{digit * 32}-{digit * 16}-01" for digit in "12"]
    for trace in traces:
        h.append("d", "text", headers={"traceparent": trace})
    h.flush()
    assert [headers["traceparent"] for method, _, headers in h.wire.requests if method == "POST"] == traces[1:]


def test_the_log_has_a_line_per_operation_and_no_content_or_key(h, log):
    h.hindsight.fail_on = "SECRET"
    h.replace("id\nevent=forged", "fine", key="SECRET-KEY")
    h.replace("bad", "SECRET text", key="SECRET-KEY")
    h.flush()
    assert len([line for line in log if line.startswith("event=operation ")]) == 2
    assert not [line for line in log if "SECRET" in line or "\n" in line or "event=request" in line]
    assert b"SECRET" not in h.ask("GET", "/metrics").body


@pytest.mark.parametrize("step", [-HOUR, 10 * HOUR])
def test_a_step_of_the_wall_clock_moves_windows_and_stamps_but_no_timer(step):
    h = Harness(drain={"max_age_seconds": 600})
    began = h.now
    h.admin("pause", seconds=300)
    h.replace("before", "text")
    h.skew = step
    h.run(100)
    h.restart()
    assert h.admin("status")["until"] == pytest.approx(began + 300 + step)
    h.replace("after", "text")
    h.run(601)
    assert [at - began for at, _, _ in h.hindsight.retains] == pytest.approx([600, 700])
    assert h.sent[1]["timestamp"] == iso(began + 100 + step)
    assert h.admin("status")["next_window"] == pytest.approx(NIGHT)


def test_a_stop_waits_for_a_request_that_comes_just_after_it(h):
    stopping, reply = Deferred.fromCoroutine(h.gate.site.finish_requests()), Deferred()
    h.run(0.1)
    h.on_next("GET", "/health", lambda deliver: reply.addCallback(lambda _: deliver()))
    answer = h.begin("GET", "/health")
    h.run(10)
    assert not stopping.called
    reply.callback(None)
    h.run(1)
    assert (stopping.result, answer().status) == (None, 200)
