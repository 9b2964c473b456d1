"""Whole operations behind the model proxy: nothing fails, nothing starves, and nobody waits behind held work."""

from itertools import pairwise

import pytest

from testkit.bank import prose
from tests.quick.model_proxy.steps import codes, is_all_done, proxied, waiting
from tests.support.fake_ollama import FakeOllama
from tests.support.harness import ALWAYS, HOUR, NIGHT
from tests.support.model_calls import SHORTENING, extraction

AT_ONCE = {"windows": ALWAYS, "drain": {"settle_seconds": 0}}
AROUND_THE_GATE = b'{"items": [{"content": "Note %d"}], "async": true}'
each_setup = pytest.mark.parametrize(
    ("version", "provider"), [("1.2.0", "openai"), ("1.2.0", "ollama"), ("0.8.6", "openai"), ("0.8.6", "ollama")]
)
each_limit = pytest.mark.parametrize("permits", [1, 2, 32])


def running(h, model, name):
    assert h.run(HOUR, until=lambda: model.running() == [name])


def chat_in_mid_work(job, seconds, version, **calls):
    h, model, calls = proxied(version, calls={"seconds": 2} | calls, **AT_ONCE)
    h.append("lesson", "text")
    h.run(100)
    for name in "abc":
        h.append(name, name)
    running(h, model, job)
    h.run(3 * (job == "retain"))  # One append is stored by then.
    model.chat(seconds)
    return h, model, calls


def assert_nothing_failed(h, calls):
    assert h.run(600, until=lambda: is_all_done(h))
    assert ([h.text(name) for name in "abc"], h.metric("drain_failed_total"), calls.failures) == (list("abc"), 0, [])


@each_setup
@each_limit
@pytest.mark.parametrize("job", ["retain", "consolidation"])
@pytest.mark.slow
def test_a_chat_of_twenty_minutes_meets_no_call(version, provider, permits, job):
    h, model, calls = chat_in_mid_work(job, 1200, version, provider=provider, permits=permits)
    assert not h.run(1199, until=lambda: model.running() != ["person"])
    assert h.run(40, until=lambda: job in model.running())
    assert_nothing_failed(h, calls)
    assert (codes(h), calls.timeouts) == ([], 0)


@pytest.mark.parametrize("provider", ["openai", "ollama"])
@pytest.mark.parametrize("permits", [1, 32])
@pytest.mark.parametrize("job", ["retain", "consolidation"])
@pytest.mark.parametrize(("timeout", "tries"), [(1800, 4), (120, 4), (8, 2)])
@pytest.mark.slow
def test_a_chat_of_any_length_fails_nothing(provider, permits, job, timeout, tries):
    """With `ollama`, the gate has been told of a timeout of 1,800 s, which may be wrong."""
    calls = {"provider": provider, "permits": permits, "timeout": timeout, "tries": tries}
    h, _, calls = chat_in_mid_work(job, 3 * HOUR, "1.2.0", **calls)
    h.run(2.5 * HOUR, until=lambda: is_all_done(h))
    assert_nothing_failed(h, calls)


@each_limit
@pytest.mark.slow
def test_a_long_document_beside_a_long_chat_ends_within_hindsights_hour(permits):
    h, model, calls = proxied(calls={"permits": permits, "seconds": 20}, **AT_ONCE)
    h.replace("d", prose(165_000))
    running(h, model, "retain")
    model.chat(2 * HOUR)
    assert h.run(HOUR, until=lambda: h.text("d"))
    assert (model.finished().count("retain"), len(h.sent), calls.failures) == (55, 1, [])


@each_limit
@pytest.mark.parametrize("behind_held_work", [False, True])
def test_a_refresh_beside_a_chat_ends_within_hindsights_five_minutes(permits, behind_held_work):
    h, model, calls = proxied(calls={"permits": permits, "seconds": 10}, **AT_ONCE)
    h.append("first", "text")
    h.run(100)
    if behind_held_work:
        h.replace("d", prose(12_000))
        running(h, model, "retain")
    model.chat(HOUR)
    h.run(30)
    calls.refresh()
    h.run(300)
    assert (model.finished().count("refresh"), calls.failures) == (3, [])
    assert model.finished().count("retain") == 1 or permits < 32


def test_a_call_that_nobody_waits_for_ends_no_lull():
    h, model, calls = proxied(windows=[], drain={"idle_seconds": 60, "settle_seconds": 0})
    h.append("d", "once")
    h.run(40)
    calls.send(SHORTENING)
    assert h.run(25, until=lambda: h.sent)
    assert "call" in model.finished()


def test_a_model_that_is_slower_than_hindsights_timeouts_does_each_call_once():
    h, model, _ = proxied(calls={"seconds": 2000, "timeout": 1200}, **AT_ONCE)
    h.append("d", "once")
    assert h.run(3 * HOUR, until=lambda: is_all_done(h))
    assert (h.text("d"), [stream.name for stream in model.streams]) == ("once", ["retain", "consolidation"])


@each_setup
@each_limit
@pytest.mark.parametrize("chats", [False, True])
@pytest.mark.slow
def test_a_reflect_waits_for_one_call_each_time_that_it_needs_a_permit(version, provider, permits, chats):
    """Directly it waits as long. It has two calls of a second, and the document's others have had their permits."""
    h, model, calls = proxied(version, calls={"provider": provider, "permits": permits}, **AT_ONCE)
    h.replace("d", prose(3000 * permits))
    running(h, model, "retain")
    if chats:
        model.chat(1000)
    began = h.now
    assert h.bank("POST", "/reflect", {"query": "Who?"}).status == 200
    assert h.now - began <= 2 * (10 + 1) + 1
    assert h.run(HOUR, until=lambda: is_all_done(h))
    assert (len(h.sent), calls.failures) == (1, [])


def test_a_reflect_in_a_long_queue_for_permits_has_all_of_them_used():
    """Directly, 20 calls of 10 s take 100 s with two permits. The first two go one at a time."""
    h, model, _ = proxied(calls={"permits": 2}, **AT_ONCE)
    h.replace("d", prose(3000 * 19))
    running(h, model, "retain")
    began = h.now
    assert h.bank("POST", "/reflect", {"query": "Who?"}).status == 200
    assert h.now - began < 120


def test_a_reflect_that_has_a_permit_frees_no_held_call():
    h, model, _ = proxied(**AT_ONCE)
    h.replace("d", prose(9000))
    running(h, model, "retain")
    model.chat(1000)
    for _ in range(3):
        h.bank("POST", "/reflect", {"query": "Who?"})
        h.run(30)
    assert [stream.name for stream in model.streams] == ["retain", "person", *["reflect"] * 6]


def test_a_reflect_that_goes_around_the_gate_gets_its_permit():
    h, model, calls = proxied(calls={"permits": 1}, **AT_ONCE)
    h.append("d", "once")
    running(h, model, "retain")
    model.chat(1000)
    h.run(100)
    answer = calls.reflect()
    assert h.run(30, until=lambda: answer.called)


@each_limit
@pytest.mark.parametrize("job", ["retain", "consolidation"])
@pytest.mark.parametrize("chats", [False, True])
def test_a_synchronous_retain_has_its_persons_priority(permits, job, chats):
    h, model, _ = proxied(calls={"permits": permits}, urgent=[{"synchronous": True}], **AT_ONCE)
    h.replace("long", prose(30_000))
    running(h, model, job)
    if chats:
        model.chat(HOUR)
    began = h.now
    assert h.replace("d", "now", envelope={"async": False}).headers["x-hindsight-gate"] == "applied"
    assert h.now - began <= 10 * (2 if permits == 1 else 1) + 5  # With one permit, it waits for a call.
    assert h.run(HOUR, until=lambda: is_all_done(h))


def test_an_export_gets_a_worker_slot():
    h, model, calls = proxied("1.0.0")
    h.bank("PUT", body={})
    model.chat(HOUR)
    for number in range(10):
        h.hindsight.handle("POST", f"/v1/default/banks/{number}/memories", {}, AROUND_THE_GATE % number)
    h.run(5)
    began = h.now
    h.bank("POST", "/transfer/export", {})
    h.run(100)
    assert calls.exported_at - began <= 10 + 5


@pytest.mark.parametrize("job", ["retain", "consolidation"])
@pytest.mark.slow
def test_a_model_that_is_off_costs_no_attempt_and_no_fact(job):
    h, model, _ = proxied("0.8.6", **AT_ONCE)
    h.append("d", "once")
    running(h, model, job)
    model.chat(5)
    model.state = "off"
    h.run(HOUR)
    assert h.set_aside() == []
    model.state = "up"
    assert h.run(2 * HOUR, until=lambda: is_all_done(h))
    assert h.text("d") == "once"


def test_an_answer_that_loops_ends_as_the_server_would_end_it():
    h, model, calls = proxied(calls={"seconds": 1e6, "loops": True})
    answer = calls.send(extraction("text"))
    h.run(400)
    (choice,) = answer().json()["choices"]
    assert (choice["finish_reason"], len(choice["message"]["content"]) > 16_384, model.running()) == (
        "length",
        True,
        [],
    )


def test_on_ollama_the_server_is_told_where_to_end_a_loop():
    h, _, calls = proxied(server=FakeOllama, calls={"provider": "ollama", "seconds": 1e6})
    answer = calls.send(extraction("text"))
    h.run(400)
    assert 16_384 < answer().json()["eval_count"] < 17_000


@pytest.mark.parametrize("job", ["retain", "consolidation"])
def test_a_kill_in_mid_call_costs_nothing(job):
    h, model, _ = proxied(calls={"seconds": 20}, **AT_ONCE)
    h.append("d", "once")
    running(h, model, job)
    h.life.dead = True
    h.run(85)
    h.restart()
    assert h.run(600, until=lambda: is_all_done(h))
    assert (h.text("d"), h.metric("drain_failed_total")) == ("once", 0)


def test_time_spent_held_is_not_work():
    h, model, _ = proxied(windows=ALWAYS, drain={"op_deadline_seconds": 50, "op_poll_interval_seconds": 5})
    h.append("d", "once")
    running(h, model, "retain")
    model.chat(60)
    h.run(200)
    assert (h.text("d"), h.metric("drain_timeout_total"), codes(h)) == ("once", 0, [])
    assert 20 <= h.meta("retain_forecast")["seconds"] < 45


@pytest.mark.parametrize(("flushes", "quiet"), [(False, 30), (True, 2)])
def test_no_operation_starts_while_a_person_chats(flushes, quiet):
    h, model, _ = proxied(windows=ALWAYS)
    model.chat(90)
    h.append("d", "once")
    if flushes:
        h.admin("flush")
    h.run(90 + quiet - 1)
    assert (h.sent, h.admin("status")["reason"], waiting(h)) == ([], "person", {})
    h.run(25)
    assert h.text("d") == "once"


def backlog_of(notes, version="1.2.0", **calls):
    """Each note is an operation of its own."""
    h, model, _ = proxied(version, calls=calls, drain={"batch_seconds": 0}, start=NIGHT - 60)
    for number in range(notes):
        h.replace(f"note {number}", "text")
    return h, model


@each_setup
@pytest.mark.parametrize("flushes", [False, True])
def test_a_backlog_is_consolidated_once_at_its_end(version, provider, flushes):
    h, model = backlog_of(8, version, provider=provider)
    if flushes:
        h.flush()
    assert h.run(600, until=lambda: is_all_done(h))
    assert (model.finished(), codes(h)) == (["retain"] * 8 + ["consolidation"], [])


@pytest.mark.parametrize("permits", [1, 2])
def test_a_held_consolidation_keeps_no_permit_from_the_next_write(permits):
    h, _ = backlog_of(8, permits=permits)
    assert h.run(60 + 8 * 25, until=lambda: is_all_done(h))


def test_in_a_long_backlog_observations_are_a_quarter_of_an_hour_behind_at_most():
    h, model = backlog_of(25, seconds=90)
    assert h.run(2 * HOUR, until=lambda: is_all_done(h))
    times = [NIGHT, *(stream.began for stream in model.streams if stream.name == "consolidation")]
    assert len(times) - 1 == 3
    assert max(later - earlier for earlier, later in pairwise(times)) < 20 * 60


def test_a_consolidation_that_somebody_asks_for_does_not_wait_for_the_backlog():
    h, model = backlog_of(20)
    h.run(200, until=lambda: len(model.finished()) == 2)
    h.bank("POST", "/consolidate", {})
    assert h.run(90, until=lambda: "consolidation" in model.finished())
