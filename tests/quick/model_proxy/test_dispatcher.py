"""Hindsight's background calls give way to people, and none fails for it."""

import pytest
from twisted.internet.defer import succeed

from hsgate.model_proxy.admission import MOST_WAITING
from tests.support.fake_model import MODEL, OWN_CLIENT, FakeModel, ModelCalls
from tests.support.harness import ALWAYS, HOUR, NIGHT, Harness, Response

DAY = 24 * HOUR
PATIENT = MODEL | {"timeout_seconds": DAY}


def proxied(version="1.2.0", **settings):
    h = Harness(prepare=lambda hindsight: setattr(hindsight, "version", version), **{"model": PATIENT} | settings)
    h.run(1)
    return h, FakeModel(h)


def codes(h):
    return [problem["code"] for problem in h.admin("status")["problems"]]


def test_a_call_is_aborted_for_a_person_and_waits_longer_each_time():
    h, model = proxied()
    answer = model.call("retain", 50, timeout=DAY)
    h.run(10)
    for quiet in (30, 60, 120):
        model.call(None, 5)
        assert model.running() == ["person"]
        h.run(5 + quiet - 1)
        assert (model.running(), h.admin("status")["model"]["waiting"]) == ([], {"quiet": 1})
        h.run(11)
        assert model.running() == ["retain"]
    h.run(50)
    assert answer().json()["choices"][0]["message"]["content"] == "an answer"
    totals = h.admin("status")["model"]["jobs"]["retain"]
    assert [totals[key] for key in ("calls", "seconds", "aborts", "wasted_seconds", "evaluated_tokens")] == [
        1,
        80,
        3,
        30,
        100,
    ]
    h.run(30)
    h.restart()
    assert h.metric('model_aborts_total{model_job="retain"}') == 3


def test_only_a_request_that_generates_text_is_a_person():
    h, model = proxied()
    model.call("retain", 50, timeout=DAY)
    h.run(1)
    for method, path in (("GET", "/v1/models"), ("POST", "/v1/embeddings"), ("GET", "/retain/v1/models")):
        assert h.ask(method, path, {}, to_model=True).status == 200
    assert [stream.aborted for stream in model.streams] == [False]


@pytest.mark.parametrize("parallel", [1, 3])
def test_calls_take_turns(parallel):
    h, model = proxied(model=PATIENT | {"parallel": parallel})
    answers = [model.call("retain", 10, timeout=DAY) for _ in range(6)]
    h.run(1)
    assert len(model.running()) == parallel
    h.run(60 / parallel)
    assert [answer().status for answer in answers] == [200] * 6


@pytest.mark.parametrize("who", ["person", "retain"])
def test_a_client_that_leaves_frees_the_model(who):
    h, model = proxied()
    answer = model.call(who if who == "retain" else None, 50)
    h.run(1)
    answer.leave()
    assert ([stream.aborted for stream in model.streams], h.admin("status")["model"]["people"]) == ([True], 0)


@pytest.mark.parametrize("count", [1, 4, 20])
def test_no_extraction_times_out_or_is_deferred_however_long_a_person_chats(count):
    h, model = proxied(model=MODEL)
    model.call(None, HOUR)
    answers = [model.call("retain", 5) for _ in range(count)]
    h.run(119)
    assert [answer().status for answer in answers] == [200] * count
    assert "HINDSIGHT_API_RETAIN_LLM_TIMEOUT" in h.admin("status")["verdict"]["advice"]
    assert h.metric('model_let_through_total{model_job="retain"}') == count
    model.call("retain", 5, timeout=3000)
    assert codes(h) == []


def test_a_running_call_that_is_too_near_its_timeout_to_abort_is_counted_once():
    h, model = proxied(model=MODEL)
    answer = model.call("retain", 100)
    h.run(70)
    for _ in range(2):
        model.call(None, 5)
        h.run(20)
    assert (answer().status, h.metric('model_let_through_total{model_job="retain"}')) == (200, 1)
    assert "model_timeout" in codes(h)


def test_a_refresh_is_let_through_before_its_operation_runs_out():
    h, model = proxied(model=MODEL)
    answer = model.call("refresh", 5, timeout=DAY, tools=[{}])
    h.run(100)
    assert not answer.ready()
    h.run(150)
    assert (answer().status, "HINDSIGHT_API_REFLECT_WALL_TIMEOUT" in h.admin("status")["verdict"]["advice"]) == (
        200,
        True,
    )


@pytest.mark.parametrize(
    ("version", "options", "is_deferred"),
    [
        ("1.2.0", {}, True),
        ("0.9.2", {}, True),
        ("0.8.6", {}, False),
        ("1.2.0", {"headers": {}, "timeout": None}, False),
        ("1.2.0", {"headers": OWN_CLIENT | {"X-Stainless-Raw-Response": "true"}}, False),
        ("1.2.0", {"tools": [{}]}, False),
    ],
)
def test_outside_the_window_a_consolidation_is_deferred_or_else_held(version, options, is_deferred):
    h, model = proxied(version, drain={"poll_interval_seconds": 600})
    h.skip_to(NIGHT - HOUR)
    answer = model.call("consolidation", 5, **{"timeout": DAY} | options)
    h.run(HOUR - 1)
    assert (model.streams, answer.ready()) == ([], is_deferred)
    h.run(10)
    reply = answer()
    assert (reply.status, reply.headers.get("retry-after")) == ((429, "300") if is_deferred else (200, None))


@pytest.mark.parametrize(("version", "status"), [("1.2.0", 429), ("1.1.0", 200)])
def test_a_refresh_is_deferred_only_on_a_release_that_is_known_to_park_it(version, status):
    h, model = proxied(version)
    answer = model.call("refresh", 5)
    h.run(120)
    assert answer().status == status


def test_a_hindsight_that_only_retries_is_not_deferred_again():
    h, model = proxied()
    first = model.call("consolidation", 5)
    h.run(1)
    again = model.call("consolidation", 5)
    h.run(119)
    assert (first().status, again().status) == (429, 200)


@pytest.mark.parametrize("asking", ["flush", "consolidate"])
def test_work_that_was_asked_for_goes_when_it_comes_back(asking):
    h, model = proxied()
    h.bank("PUT", body={})
    model.call("consolidation", 5)
    h.run(1)
    h.admin("flush") if asking == "flush" else h.bank("POST", "/consolidate", {})
    h.run(300)
    statuses = []
    for rest in (0, 20, 60):
        h.run(rest)
        answer = model.call("consolidation", 25, name=f"after {rest}")
        h.run(26)
        statuses.append(answer().status)
    assert statuses == [200, 200, 429]


def test_a_pause_holds_a_consolidation_in_an_open_window():
    h, model = proxied("0.8.6", windows=ALWAYS)
    h.admin("pause")
    answer = model.call("consolidation", 5, timeout=DAY)
    h.run(600)
    assert h.admin("status")["model"]["waiting"] == {"paused": 1}
    h.admin("resume")
    h.run(11)
    assert answer().status == 200


def test_busy_signals_and_recalls_are_heeded_between_calls():
    def page(_):
        return succeed(Response(200, b"busy %d\n" % (is_busy or bool(model.running()))))

    h, model = proxied(busy=[{"url": "http://gpu", "metric": "busy"}])
    h.wire.pages["http://gpu"], is_busy = page, False
    for _ in range(4):
        model.call("retain", 10, timeout=DAY)
    h.run(15)
    is_busy = True
    h.run(100)
    assert (len(model.streams), h.admin("status")["model"]["waiting"]) == (2, {"busy": 2})
    is_busy = False
    h.run(60, until=model.running)
    h.bank("POST", "/memories/recall", {"query": "q"})
    h.run(20)
    assert (len(model.streams), h.admin("status")["model"]["waiting"]) == (3, {"recall": 1})


def test_only_so_many_calls_wait():
    h, model = proxied(most_connections=1000)
    model.call("retain", 1)
    h.run(2)
    model.call(None, HOUR)
    for _ in range(MOST_WAITING + 5):
        model.call("retain", 1000, timeout=1e9)
    h.run(0, until=lambda: len(model.running()) > 1)
    assert h.admin("status")["model"]["waiting"] == {"person": MOST_WAITING}


def test_time_spent_held_is_not_work():
    h, model = proxied(windows=ALWAYS, drain={"op_deadline_seconds": 100, "op_poll_interval_seconds": 5})
    ModelCalls(model, lambda _: [10], DAY)
    h.append("d", "once")
    h.run(5)
    model.call(None, 2000)
    h.run(2200)
    assert (h.text("d"), h.metric("drain_timeout_total"), codes(h)) == ("once", 0, [])
    assert 20 <= h.meta("retain_forecast")["seconds"] < 45


def test_no_operation_starts_while_a_person_chats():
    h, model = proxied(windows=ALWAYS)
    model.call(None, 100)
    h.append("d", "once")
    h.run(129)
    assert (h.sent, h.admin("status")["reason"]) == ([], "person")
    h.run(10)
    assert h.text("d") == "once"


def test_an_urgent_write_is_not_held_behind_a_consolidation_that_waits_for_the_window():
    h, model = proxied("0.8.6", windows=[{"start": "12:00", "end": "12:01"}], urgent=[{"tag": "now"}])
    ModelCalls(model, lambda _: [70], DAY)
    h.append("d", "once")
    h.run(200)
    assert h.admin("status")["model"]["waiting"] == {"outside_window": 1}
    h.append("e", "urgent", tags=["now"])
    h.run(200)
    assert h.text("e") == "urgent"


@pytest.mark.parametrize("as_a_person", [False, True])
def test_status_notices_calls_that_do_not_come(as_a_person):
    h, model = proxied(windows=ALWAYS)
    h.hindsight.delay = 10
    h.append("d", "once")
    h.run(1)
    if as_a_person:
        model.call(None, 5)
    h.run(60)
    assert codes(h) == ["model_as_person" if as_a_person else "model_bypassed"]
    model.call("retain", 1)
    assert codes(h) == []


def test_a_chat_works_with_a_full_queue_and_no_hindsight():
    h, model = proxied()
    h.disk.fill()
    h.wire.down, uses = True, h.disk.uses
    model.call(None, 1, padding="x" * 2_000_000)
    assert (model.running(), h.disk.uses) == (["person"], uses)
