"""Deliveries that fail, or whose outcome is not known."""

from itertools import count, pairwise

import pytest
from twisted.internet.defer import fail, succeed
from twisted.internet.error import ConnectionLost

from testkit.bank import SECRET, defense
from tests.support.fake_hindsight import join, stamp
from tests.support.harness import ALWAYS, HOUR, NIGHT, Harness, Response, answer_with, lose_reply

SLOW = {"op_poll_interval_seconds": 10, "poll_interval_seconds": 60, "settle_seconds": 0}


@pytest.fixture
def h():
    return Harness(windows=ALWAYS, drain=SLOW)


def submitted(h, delay):
    """Append `once`, and return its operation while Hindsight runs it."""
    h.hindsight.delay = delay
    h.append("d", "once")
    h.run(1)
    h.hindsight.delay = 0
    return h.hindsight.ops[h.hindsight.retains[-1][2]["operation_id"]]


@pytest.mark.parametrize(
    "fault", [lose_reply, lambda _: fail(ConnectionLost()), answer_with(500, {}), answer_with(404, b"no backend")]
)
def test_a_submit_in_doubt_is_applied_once(h, fault):
    h.on_next("POST", "/memories", fault)
    h.append("d", "once")
    h.run(600)
    assert (h.text("d"), len(h.sent), h.metric("queue_depth")) == ("once", 1, 0)


@pytest.mark.parametrize("steps", range(24))
def test_a_kill_at_any_step_leaves_one_copy(steps):
    h = Harness(windows=[])
    h.append("d", "once")
    h.admin("flush")
    countdown = iter(range(steps, -1000, -1))
    h.disk.before = h.disk.after = lambda: next(countdown) or setattr(h.life, "dead", True)
    h.run(30)
    h.restart()
    while h.life.dead:
        h.restart()
    h.disk.before = h.disk.after = lambda: None
    h.flush()
    assert (h.text("d"), len(h.sent), h.metric("queue_depth")) == ("once", 1, 0)


@pytest.mark.parametrize("upset", ["cancelled", "forgotten"])
def test_an_operation_that_runs_on_unseen_is_not_sent_again(h, upset):
    setattr(submitted(h, 1800), upset, True)
    h.run(2 * HOUR)
    assert (h.text("d"), h.metric("queue_depth")) == ("once", 0)


def test_a_vanished_operation_is_sent_again_only_when_its_worker_is_gone(h):
    submitted(h, 1e9).forgotten = True
    h.run(5 * HOUR)
    assert (len(h.sent), h.admin("release")["left"]) == (1, 1)
    h.hindsight.restart_as_another_worker()
    h.admin("release", workers_restarted=True)
    h.run(60)
    assert (h.text("d"), h.metric("queue_depth")) == ("once", 0)


@pytest.mark.parametrize("can_dry_run", [True, False])
def test_a_few_bad_documents_do_not_pass_for_an_outage(can_dry_run):
    h = Harness(windows=ALWAYS, drain={"max_attempts": 2, "op_poll_interval_seconds": 10, "poll_interval_seconds": 60})
    h.hindsight.fail_on, h.hindsight.fail_status, h.hindsight.can_dry_run = "POISON", 500, can_dry_run
    for number in range(8):
        h.replace(f"bad {number}", "POISON")
    for hour in range(6):
        h.replace(f"good {hour}", "text")
        h.run(HOUR)
    assert (len(h.set_aside()), len(h.hindsight.banks["b"]), h.admin("status")["verdict"]["code"]) == (
        8,
        6,
        "set_aside",
    )


def test_a_failed_append_whose_text_landed_is_completed_by_a_replace():
    h = Harness(windows=ALWAYS, drain=SLOW | {"max_append_tokens": 100_000})
    h.append("d", "one")
    h.run(60)
    h.hindsight.fail_on = "halfway"
    h.append("d", big := "halfway " * 7000)
    h.run(30)
    assert h.document("GET", "d").json()["original_text"] == f"one\n{big}"
    h.hindsight.fail_on = None
    h.run(600)
    assert (h.text("d"), h.sent[-1]["update_mode"], h.metric("queue_depth")) == (f"one\n{big}", "replace", 0)


@pytest.mark.parametrize(
    ("first", "second", "stored"), [("a", "b", "a\nb"), ('[{"a":1}]', '[{"b":2}]', '[{"a": 1}, {"b": 2}]')]
)
def test_an_append_that_hindsight_itself_ran_twice_is_mended(h, first, second, stored):
    h.hindsight.runs_twice = True
    for text, expected in ((first, first), (second, stored)):
        h.append("d", text)
        h.run(60)
        assert h.text("d") == expected


def test_a_failure_beside_someone_elses_write_is_left_to_the_operator(h):
    submitted(h, 5)
    h.hindsight.banks["b"]["d"] = {"original_text": "theirs", "updated_at": stamp(h.now)}
    h.hindsight.fail_on = "once"
    h.run(600)
    assert "Nothing shows whether" in h.set_aside()[0]["error"]
    assert len(h.sent) == 1


def test_a_document_that_cannot_be_read_by_its_id_is_never_taken_for_empty(h):
    h.append("my/chunks", "earlier")
    h.run(60)
    h.admin("pause")
    for text in (texts := ['[{"a":1}]', '[{"b":2}]', "x" * 53_000]):
        h.append("my/chunks", text)
    h.flush()
    assert h.text("my/chunks") == "\n".join(["earlier", *texts])

    h.hindsight.delay = 5
    h.append("my/chunks", "once")
    h.admin("resume")
    h.run(3)
    h.hindsight.ops[h.hindsight.retains[-1][2]["operation_id"]].forgotten = True
    h.run(2 * HOUR)
    assert (h.text("my/chunks").count("once"), h.metric("queue_dead")) == (1, 1)


@pytest.mark.parametrize("mode", ["append", "replace"])
@pytest.mark.parametrize(
    "fault", [lose_reply, lambda _: fail(ConnectionLost()), answer_with(503, {"detail": "busy"}), answer_with(500, {})]
)
def test_a_synchronous_batch_in_doubt_is_applied_once(h, mode, fault):
    h.on_next("POST", "/memories", fault)
    items = [{"content": text, "document_id": "d", "update_mode": mode} for text in ("one", "two")]
    h.bank("POST", "/memories", {"items": items})
    h.run(1.2 * HOUR)
    assert (h.text("d"), len(h.sent), h.metric("queue_depth"), h.metric("queue_dead")) == ("one\ntwo", 1, 0, 0)


@pytest.mark.parametrize("status", [400, 500])
def test_a_bad_write_is_narrowed_out_of_its_run(h, status):
    h.hindsight.fail_on, h.hindsight.fail_status = "POISON", status
    h.admin("pause")
    accepted = [h.append("d", text) for text in ("one", "POISON", "three")]
    h.append("other", "goes on")
    h.admin("resume")
    h.run(55)
    assert h.text("other") == "goes on"
    h.run(HOUR)
    (write,) = h.set_aside()
    assert (h.text("d"), write["content"]["items"][0]["content"], write["attempts"]) == ("one\nthree", "POISON", 5)
    assert (h.metric("queue_dead"), h.metric("queue_depth")) == (1, 0)
    assert [h.status_of(answer) for answer in accepted] == ["completed", "failed", "completed"]
    tries = [at for at, _, body in h.hindsight.retains if body["items"][0]["content"] == "POISON"]
    assert [round(later - at, -1) for at, later in pairwise(tries)] == [60, 120, 240, 480]


@pytest.mark.parametrize("documents", [1, 5])
@pytest.mark.parametrize("outage", ["unreachable", "model", "model, and no dry run"])
@pytest.mark.slow
def test_a_nights_outage_sets_nothing_aside(outage, documents):
    h = Harness(drain=SLOW)
    for number in range(documents):
        h.append(f"d{number}", "once")
    h.wire.down, h.hindsight.can_dry_run = outage == "unreachable", outage == "model"
    h.hindsight.fail_on, h.hindsight.fail_status = " ", 503
    h.skip_to(NIGHT)
    h.run(6 * HOUR)
    assert {write["attempts"] for write in h.admin("writes")["items"]} == {0}
    h.wire.down, h.hindsight.fail_on = False, None
    h.flush()
    assert [h.text(f"d{number}") for number in range(documents)] == ["once"] * documents


def test_retry_after_is_honoured(h):
    h.on_next("POST", "/memories", answer_with(429, {}, {"retry-after": ["900"]}))
    h.append("d", "once")
    began = h.now
    h.run(HOUR)
    assert 900 <= h.hindsight.retains[0][0] - began < 960


def test_a_document_that_hindsight_chokes_on_does_not_block_the_rest(h):
    h.wire.meddle = lambda method, target, _: target.endswith("/cursed") and answer_with(500, {})()
    h.append("cursed", "text")
    h.append("d", "text")
    h.run(60)
    assert h.text("d") == "text"


def test_a_flush_tries_what_is_backing_off_and_ends_when_only_that_is_left():
    h = Harness()
    h.hindsight.fail_on = "POISON"
    h.replace("d", "POISON")
    for attempts in (1, 2):
        h.flush()
        assert h.admin("writes")["items"][0]["attempts"] == attempts
    h.wire.down = True
    h.flush()
    assert h.metric("queue_depth") == 1


def test_extraction_errors_are_reported(h, log):
    h.hindsight.extraction_errors = 2
    accepted = h.replace("d", "text")
    h.run(60)
    assert h.poll(accepted)["result_metadata"]["extraction_errors_count"] == h.metric("extraction_errors_total") == 2
    assert any("extraction_errors=2" in line for line in log)


@pytest.mark.parametrize(
    ("old", "new", "retried", "stored"),
    [
        ("replace", "replace", 0, "new"),
        ("replace", "append", 0, "new"),
        ("append", "replace", 0, "new"),
        ("append", "append", 1, "new\nPOISON"),
    ],
)
def test_a_retry_never_overwrites_newer_content(old, new, retried, stored):
    h = Harness(drain={"max_attempts": 1})
    h.hindsight.fail_on = "POISON"
    h.replace("d", "POISON", update_mode=old, tags=["old"])
    h.flush()
    h.hindsight.fail_on = None
    h.replace("d", "new", update_mode=new, tags=["new"])
    h.flush()
    assert [h.admin("retry")["changed"], len(h.set_aside())] == [retried, 1 - retried]
    h.flush()
    assert (h.text("d"), h.hindsight.banks["b"]["d"]["tags"]) == (stored, ["new"])


def test_nor_content_that_went_around_the_gate():
    h = Harness(drain={"max_attempts": 1})
    h.hindsight.fail_on = "POISON"
    h.replace("d", "POISON")
    h.flush()
    h.hindsight.fail_on = None
    h.hindsight.start("b", "batch_retain", 5, {"items": [{"content": "theirs", "document_id": "d"}]})
    h.run(10)
    h.admin("retry")
    h.flush()
    assert (h.text("d"), h.set_aside()[0]["error"]) == ("theirs", "The document has newer content than this write.")


def test_on_a_full_disk_nothing_is_acknowledged_and_the_drain_goes_on():
    h = Harness()
    h.replace("d", "x" * 20_000)
    h.disk.fill()
    assert [h.replace("e", "x" * 20_000).status, h.ask("GET", "/readyz").status] == [503, 503]
    assert h.bank("POST", "/memories/recall", {"query": "q"}).status == 200
    h.flush()
    h.disk.fix()
    assert (len(h.text("d")), h.text("e"), h.ask("GET", "/readyz").status) == (20_000, None, 200)


@pytest.mark.parametrize("steps", range(0, 40, 2))
def test_a_kill_while_a_failure_is_cleared_away_leaves_nothing_to_run_again(h, steps):
    h.hindsight.fail_on = "once"
    submitted(h, 5)
    countdown = iter(range(steps, -1000, -1))
    h.wire.meddle = h.disk.after = lambda *_: None if next(countdown) else setattr(h.life, "dead", True)
    h.run(20)
    h.wire.meddle, h.disk.after, h.hindsight.fail_on = None, lambda: None, None
    h.restart()
    h.run(200)
    left = [op.status for op in h.hindsight.ops.values() if op.body and not op.forgotten]
    assert (h.text("d"), left, h.metric("queue_depth")) == ("once", ["completed"], 0)


def test_several_bad_synchronous_batches_are_not_an_outage(h):
    h.hindsight.fail_on = "POISON"
    for name in "abc":
        h.bank("POST", "/memories", {"items": [{"content": "POISON", "document_id": name}] * 2})
    for _ in range(5):
        h.flush()
    assert len(h.set_aside()) == 3


@pytest.mark.parametrize("timestamp", [None, "unset"])
def test_a_synchronous_batch_whose_reply_is_lost_is_sent_once_whatever_the_clock(h, timestamp):
    h.skew += HOUR
    h.bank("POST", "/memories", {"items": [{"content": "text", "document_id": "d", "timestamp": timestamp}] * 2})
    h.on_next("POST", "/memories", lose_reply)
    h.flush()
    assert (len(h.sent), h.metric("queue_writes")) == (1, 0)


@pytest.mark.parametrize("restarted", [False, True])
def test_a_failed_operation_keeps_its_id_while_an_earlier_try_may_still_arrive(restarted):
    def arrive_late(deliver):
        h.clock.callLater(25, deliver)
        return fail(ConnectionLost())

    h = Harness(drain={"retry_backoff_seconds": 1})
    h.run(1)
    h.hindsight.fail_on = "once"
    h.append("d", "once")
    h.on_next("POST", "/memories", arrive_late)
    h.admin("flush")
    h.run(60, until=lambda: h.hindsight.retains)
    if restarted:
        h.restart()
    h.run(10)
    h.hindsight.fail_on = None
    h.run(60)
    h.flush()
    assert (h.text("d"), h.metric("queue_depth")) == ("once", 0)


@pytest.mark.parametrize("restarted", [False, True])
@pytest.mark.parametrize("deleted", ["bank", "operation"])
def test_a_delete_frees_no_id_while_an_earlier_try_may_still_arrive(deleted, restarted):
    def arrive_late(deliver):
        h.clock.callLater(25, deliver)
        return fail(ConnectionLost())

    h = Harness()
    h.append("d", "once")
    h.on_next("POST", "/memories", arrive_late)
    h.admin("flush")
    h.run(10)
    (sent,) = [op.id for op in h.hindsight.ops.values() if op.body]
    if restarted:
        h.restart()
    assert h.bank("DELETE", "" if deleted == "bank" else f"/operations/{sent}/delete").status == 200
    h.run(60)
    assert h.text("d") == (None if deleted == "bank" else "once")


@pytest.mark.parametrize("mode", ["append", "replace"])
@pytest.mark.parametrize("answered", [True, False])
def test_a_write_that_a_patch_made_hindsight_skip_goes_again(h, mode, answered):
    h.replace("d", "one")
    h.flush()
    h.hindsight.delay = h.hindsight.slow_start = 10
    h.replace("d", "two", update_mode=mode)
    h.admin("flush")
    h.run(2)
    if not answered:
        h.on_next("PATCH", "/documents/d", lose_reply)
    assert h.document("PATCH", "d", {"tags": ["t"]}).status == (200 if answered else 502)
    h.run(120)
    h.flush()
    assert (h.text("d"), h.metric("queue_writes")) == ("one\ntwo" if mode == "append" else "two", 0)
    assert len(h.hindsight.retains) == 3


@pytest.mark.parametrize("read", [1, 2, 3])
def test_a_try_that_lands_just_before_the_next_is_not_taken_for_a_skipped_one(h, read):
    h.append("d", "one")
    h.flush()
    h.append("d", "two")
    late = []

    def hold(deliver):
        late.append(deliver)
        return fail(ConnectionLost())

    h.on_next("POST", "/memories", hold)
    h.admin("flush")
    h.run(60, until=lambda: late)
    reads = count(1)

    def land_before_that_read(method, target, deliver):
        if method == "GET" and target.endswith("/documents/d") and next(reads) == read:
            late.pop()()

    h.wire.meddle = land_before_that_read
    for _ in range(3):
        h.run(120)
        h.flush()
    assert (late, h.text("d"), h.metric("queue_writes")) == ([], "one\ntwo", 0)


@pytest.mark.parametrize("status", [403, 404, 414])
def test_a_document_that_may_not_be_read_can_be_replaced(h, status):
    def refuse_reads(method, target, deliver):
        return succeed(Response(status, b"<html>")) if "/documents" in target else None

    h.wire.meddle = refuse_reads
    for text in ("one", "two"):
        h.replace("d", text)
        h.flush()
    assert (h.text("d"), h.set_aside()) == ("two", [])


def test_a_synchronous_failure_is_not_taken_for_a_lost_reply_when_the_next_read_fails():
    h = Harness(drain={"max_attempts": 1})
    h.bank("POST", "/memories", {"items": [{"content": text, "document_id": "d"} for text in ("one", "two")]})
    h.hindsight.fail_on, h.hindsight.fail_status, reads_to_fail = " ", 503, [answer_with(503, {"detail": "busy"})]

    def fail_the_first_read_after_the_submit(method, target, deliver):
        return reads_to_fail.pop()() if reads_to_fail and h.hindsight.retains and "/documents/" in target else None

    h.wire.meddle = fail_the_first_read_after_the_submit
    h.admin("flush")
    h.run(300)
    assert (reads_to_fail, h.set_aside()) == ([], [])
    h.hindsight.fail_on = None
    h.run(HOUR)
    h.flush()
    assert h.text("d") == "one\ntwo"


@pytest.mark.parametrize("form", ["{}", '[{{"said": "{}"}}]'])
def test_a_redacted_append_that_hindsight_ran_twice_ends_as_one_copy(h, form):
    h.bank("PUT", body={})
    h.bank("PATCH", "/config", {"updates": {"memory_defense": defense("redact")}})
    h.append("d", form.format("first"))
    h.flush()
    h.hindsight.runs_twice = True
    h.append("d", form.format(SECRET))
    h.flush()
    assert h.text("d") == join([form.format("first"), form.format("[REDACTED:aws_access_key]")])
