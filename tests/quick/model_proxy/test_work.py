"""Whole operations behind the model proxy: nothing fails, nothing starves, and nobody waits behind held work."""

from itertools import pairwise

import pytest

from testkit.bank import prose
from tests.quick.model_proxy.steps import codes, is_all_done, proxied, totals, waiting
from tests.support.fake_model import MODEL, FakeModel, FakeOllama
from tests.support.harness import ALWAYS, HOUR, NIGHT
from tests.support.model_calls import extraction

AT_ONCE = {"windows": ALWAYS, "drain": {"settle_seconds": 0}}
each_setup = pytest.mark.parametrize(
    ("version", "provider"), [("1.2.0", "openai"), ("1.2.0", "ollama"), ("0.8.6", "openai"), ("0.8.6", "ollama")]
)
each_limit = pytest.mark.parametrize("permits", [1, 2, 32])


def running(h, model, name):
    assert h.run(HOUR, until=lambda: model.running() == [name])


@each_setup
@each_limit
@pytest.mark.parametrize("job", ["retain", "consolidation"])
@pytest.mark.parametrize("seconds", [95, 104, 1000])
def test_a_chat_of_any_length_fails_nothing_and_meets_no_call(version, provider, permits, job, seconds):
    h, model, calls = proxied(version, calls={"provider": provider, "permits": permits, "seconds": 2}, **AT_ONCE)
    h.append("lesson", "text")
    h.run(100)
    for name in "abc":
        h.append(name, name)
    running(h, model, job)
    h.run(3 * (job == "retain"))  # One append is stored by then.
    model.chat(seconds)
    assert not h.run(seconds - 1, until=lambda: model.running() != ["person"])
    assert h.run(120, until=lambda: job in model.running())
    assert h.run(600, until=lambda: is_all_done(h))
    assert ([h.text(name) for name in "abc"], h.metric("drain_failed_total"), codes(h)) == (list("abc"), 0, [])
    assert calls.longest_connection < 120


def test_a_long_document_keeps_its_answers_from_one_gap_to_the_next():
    h, model, _ = proxied(model=MODEL | {"parallel": 1}, **AT_ONCE)
    h.replace("d", prose(165_000))
    for _ in range(6):
        h.run(200)
        model.chat(200)
        h.run(200)
    assert (bool(h.text("d")), model.finished().count("retain"), len(h.sent) > 3) == (True, 55, True)


def test_a_model_that_is_slower_than_hindsights_timeouts_does_each_call_once():
    h, model, _ = proxied(calls={"seconds": 2000}, **AT_ONCE)
    h.append("d", "once")
    assert h.run(3 * HOUR, until=lambda: is_all_done(h))
    assert (h.text("d"), [stream.name for stream in model.streams]) == ("once", ["retain", "consolidation"])


def test_a_retain_that_goes_around_the_gate_is_not_taken_for_the_drains():
    h, model, calls = proxied(**AT_ONCE)
    h.replace("d", "The drain's text", timestamp="unset")
    running(h, model, "retain")
    model.chat(HOUR)
    foreign = calls.send(extraction("Somebody else's text"))
    h.run(120)
    assert (foreign().status, totals(h, "retain")["deferrals"]) == (200, 1)


@each_setup
@each_limit
def test_a_reflect_waits_for_one_call_at_most(version, provider, permits):
    h, model, _ = proxied(version, calls={"provider": provider, "permits": permits}, **AT_ONCE)
    h.replace("d", prose(165_000))
    running(h, model, "retain")
    began = h.now
    assert h.bank("POST", "/reflect", {"query": "Who?"}).status == 200
    assert h.now - began <= 2 + 10 + 1
    assert h.run(HOUR, until=lambda: is_all_done(h))
    assert (model.finished().count("retain"), h.metric("drain_failed_total")) == (55, 0)


def test_a_reflect_that_has_a_permit_costs_no_refusal():
    h, model, _ = proxied(**AT_ONCE)
    h.replace("d", prose(9000))
    running(h, model, "retain")
    h.bank("POST", "/reflect", {"query": "Who?"})
    assert h.run(HOUR, until=lambda: is_all_done(h))
    assert len(h.sent) == 1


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
    assert h.now - began <= 10 + 10 + 5


def test_an_export_gets_a_worker_slot():
    h, model, calls = proxied("1.0.0")
    h.bank("PUT", body={})
    model.chat(HOUR)
    for _ in range(10):
        calls.refresh()
    h.run(5)
    began = h.now
    h.bank("POST", "/transfer/export", {})
    h.run(100)
    assert calls.exported_at - began <= 10


@each_setup
def test_hindsights_own_consolidation_is_found_and_runs_when_the_window_opens(version, provider):
    h, model, _ = proxied(version, calls={"provider": provider}, start=NIGHT - HOUR)
    h.hindsight.handle("POST", "/v1/default/banks/other/memories", {}, b'{"items": [{"content": "text"}]}')
    h.run(HOUR - 10)
    assert (model.streams, h.metric("consolidations_owed")) == ([], 1)
    assert h.run(70, until=lambda: is_all_done(h))


def test_a_consolidation_that_its_owner_began_is_finished_after_a_chat():
    h, model, _ = proxied(calls={"provider": "ollama"}, **AT_ONCE)
    h.hindsight.configs["b"] = {"enable_auto_consolidation": False}
    h.append("d", "once")
    h.run(300)
    assert (h.text("d"), is_all_done(h)) == ("once", False)
    model.chat(500)
    h.bank("POST", "/consolidate", {})
    assert h.run(500 + 120, until=lambda: is_all_done(h))


@pytest.mark.parametrize("job", ["retain", "consolidation"])
def test_a_model_that_is_off_costs_no_attempt_and_no_fact(job):
    h, model, _ = proxied("0.8.6", **AT_ONCE)
    h.append("d", "once")
    running(h, model, job)
    model.chat(5)
    model.state = "off"
    h.run(HOUR)
    assert ("outage" in codes(h), h.set_aside()) == (job == "retain", [])
    model.state = "up"
    assert h.run(2 * HOUR, until=lambda: is_all_done(h))
    assert h.text("d") == "once"


@pytest.mark.parametrize(("server", "provider"), [(FakeModel, "openai"), (FakeOllama, "ollama")])
def test_a_loop_costs_less_of_the_models_time_than_directly(server, provider):
    h, model, _ = proxied(server=server, calls={"provider": provider, "seconds": 1e6, "loops": True}, **AT_ONCE)
    h.append("d", "once")
    h.run(2 * HOUR)
    assert len(h.set_aside()) == 1
    assert sum(stream.ended - stream.began for stream in model.streams) < 30 * 60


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
    model.chat(100)
    h.append("d", "once")
    if flushes:
        h.admin("flush")
    h.run(100 + quiet - 1)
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


def test_a_single_write_has_its_consolidation_with_no_refusal():
    h, _ = backlog_of(1)
    assert h.run(120, until=lambda: is_all_done(h))
    assert totals(h, "consolidation")["deferrals"] == 0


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
