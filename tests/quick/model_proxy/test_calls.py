"""Single calls: how each gives way, waits, and gets its answer."""

import json

import pytest
from twisted.internet.defer import Deferred, succeed
from twisted.internet.task import deferLater

from hsgate.model_proxy.admission import MOST_WAITING
from tests.quick.model_proxy.steps import codes, proxied, totals, waiting
from tests.support.fake_model import MODEL
from tests.support.harness import ALWAYS, HOUR, NIGHT, Response
from tests.support.model_calls import CONSOLIDATION, REFLECT, REFRESH, SHORTENING, extraction

PROGRAM = {"name": "program", "path": "/background/v1/chat/completions"}


def test_a_call_runs_in_the_first_gap_that_is_long_enough_however_often_it_was_aborted():
    h, model, _ = proxied()
    answer = model.chat(50, **PROGRAM)
    h.run(10)
    for _ in range(6):
        model.chat(5)
        assert model.running() == ["person"]
        h.run(5 + 29)
        assert (model.running(), waiting(h)) == ([], {"person": 1})
        h.run(11)
        assert model.running() == ["program"]
    h.run(50)
    assert answer().json()["choices"][0]["message"]["content"] == "a"
    measures = ("calls", "seconds", "aborts", "wasted_seconds", "evaluated_or_cached_tokens")
    assert [totals(h, "background")[key] for key in measures] == [1, 110, 6, 60, 100]
    h.run(30)
    h.restart()
    assert h.metric('model_aborts_total{model_job="background"}') == 6


def test_another_program_waits_for_no_window_ends_no_lull_and_waits_out_a_chat():
    h, model, _ = proxied(windows=[], drain={"idle_seconds": 60, "settle_seconds": 0})
    model.chat(1500)
    answer = model.chat(5, **PROGRAM)
    h.append("d", "once")
    h.run(1500)
    assert not answer.ready()
    h.run(61)
    assert (answer().status, len(h.sent)) == (200, 1)


@pytest.mark.parametrize(
    ("path", "body", "is_a_person"),
    [
        ("/v1/images/generations", {"prompt": "bees"}, True),
        ("/api/generate", {"model": "m", "prompt": "Hello"}, True),
        ("/api/generate", {"model": "m", "keep_alive": -1}, False),
        ("/api/chat", {"model": "m", "messages": []}, False),
        ("/hindsight/v1/chat/completions", {"messages": [{"content": "Say 'ok'"}]}, False),
        ("/hindsight/v1/chat/completions", {"messages": [{"content": "A prompt of a later release"}]}, False),
    ],
)
def test_what_counts_as_a_person_and_runs_at_once(path, body, is_a_person):
    h, model, _ = proxied()
    model.chat(50, **PROGRAM)
    h.run(1)
    assert (model.ask(path, body)().status, model.streams[0].aborted) == (200, is_a_person)


QUOTED = "\n".join([*CONSOLIDATION, *extraction("text"), *REFRESH, "You are integrating *new information*"])


@pytest.mark.parametrize(
    ("texts", "job"),
    [
        ([REFLECT[0], QUOTED], None),
        ([REFLECT[0], f"## Memory Bank Context\nName: b\n\n## Retrieved Data\n{QUOTED}"], None),
        ([REFLECT[0], f"## Memory Bank Context\nName: b\n{REFRESH[0].partition('.')[2]}"], "refresh"),
        ([SHORTENING[0], "You reconcile long-term memory observations. A NEW observation"], None),
        (extraction(QUOTED), "retain"),
        ([CONSOLIDATION[0], QUOTED], "consolidation"),
        ([REFRESH[0], QUOTED], "refresh"),
    ],
)
def test_a_mark_counts_only_where_hindsight_puts_it(texts, job):
    h, _, calls = proxied()
    calls.send(texts)
    h.run(11)
    assert [name for name, its in h.admin("status")["model"]["jobs"].items() if its["calls"]] == ([job] if job else [])


def test_a_reflect_whose_context_is_a_refreshs_is_not_held():
    h, model, calls = proxied()
    model.chat(HOUR)
    h.wire.pages["/v1/default/banks/b/reflect"] = lambda _: Deferred()
    h.begin("POST", "/v1/default/banks/b/reflect", {"query": "Who?"})
    h.run(1)
    calls.send(REFRESH)
    assert model.running() == ["person", "call"]


@pytest.mark.parametrize(("seconds", "is_a_person"), [(0.5, False), (5, True)])
def test_a_get_that_is_answered_at_once_is_nobody(seconds, is_a_person):
    h, model, _ = proxied()
    h.wire.pages["http://model/api/v1/system-stats"] = lambda _: deferLater(h.clock, seconds, Response, 200, {})
    model.chat(50, **PROGRAM)
    h.run(1)
    answer = h.begin("GET", "/api/v1/system-stats", to_model=True)
    h.run(6)
    assert (answer().status, model.streams[0].aborted) == (200, is_a_person)


@pytest.mark.parametrize("padding", ["[" * 500 + "]" * 500, "[" + "0," * 1_000_000 + "0]"], ids=["deep", "many values"])
def test_a_body_past_a_retains_limits_is_relayed_unread(padding):
    h, model, calls = proxied()
    model.chat(HOUR)
    calls.send(extraction("text"), padding=json.loads(padding))
    h.run(1)
    assert (model.running(), waiting(h)) == (["person", "call"], {})


@pytest.mark.parametrize(("host", "status"), [("rebound.example", 403), ("[::1]:8890", 200), ("gpu.local", 200)])
def test_on_loopback_a_foreign_host_is_refused(host, status):
    _, model, _ = proxied()
    assert model.ask("/api/chat", {}, {"Host": host})().status == status


def test_a_persons_stream_that_stalls_ends():
    h, model, _ = proxied()
    model.chat(5 * HOUR, stalls=True)
    h.run(h.settings.proxy_timeout_seconds + 1)
    assert model.streams[0].aborted


@pytest.mark.parametrize("parallel", [1, 3])
def test_calls_take_turns(parallel):
    h, model, calls = proxied(model=MODEL | {"parallel": parallel})
    answers = [calls.send(extraction(f"text {number}")) for number in range(6)]
    h.run(1)
    assert len(model.running()) == parallel
    h.run(60 / parallel)
    assert [answer().status for answer in answers] == [200] * 6


@pytest.mark.parametrize("who", [{}, PROGRAM])
def test_a_client_that_leaves_frees_the_model(who):
    h, model, _ = proxied()
    answer = model.chat(50, **who)
    h.run(1)
    answer.leave()
    assert ([stream.aborted for stream in model.streams], h.admin("status")["model"]["people"]) == ([True], 0)


@pytest.mark.parametrize("back_after", [1, 100])
def test_a_retry_gets_the_answer_once_and_another_key_never(back_after):
    h, model, calls = proxied(model=MODEL | {"parallel": 2}, calls={"seconds": 50})
    first = calls.send(extraction("text"))
    h.run(10)
    first.leave()
    h.run(back_after)
    for key, generations in (("another key", 2), ("k", 2), ("k", 3))[back_after < 50 :]:
        answer = calls.send(extraction("text"), key=key)
        h.run(51)
        assert (answer().status, len(model.streams)) == (200, generations - (back_after < 50))


def test_a_call_that_times_out_keeps_its_place():
    h, model, calls = proxied()
    tries = [calls.send(extraction(name), name) for name in "a"]
    for name in "bc":
        h.run(1)
        tries.append(calls.send(extraction(name), name))
    tries[1].leave()
    h.run(1)
    calls.send(extraction("b"), "b")
    h.run(40)
    assert model.finished() == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("texts", "timeout", "held"),
    [
        (extraction("text"), 1800, 1500),
        (extraction("text"), 120, 100),
        (extraction("text"), 9000, 2400),
        (CONSOLIDATION, 1800, 1500),
        (CONSOLIDATION, 9000, 3600),
        (REFRESH, 1800, 60),
        (REFRESH, 30, 25),
    ],
)
def test_a_call_is_held_until_shortly_before_its_timeout_or_its_operations(texts, timeout, held):
    h, model, calls = proxied(calls={"timeout": timeout})
    model.chat(2 * HOUR)
    h.gate.scheduler.arbiter.note_overdue = lambda *_, **__: None  # Overdue work's share would come first.
    answer = calls.send(texts)
    h.run(held - 1)
    assert model.running() == ["person"]
    h.run(2)
    model.chat(1)
    h.run(10)
    assert answer().status == 200


def test_a_hang_up_corrects_a_timeout_that_is_not_stated_until_hindsight_restarts():
    h, model, calls = proxied(calls={"provider": "ollama", "seconds": 5})
    model.chat(HOUR)
    first = calls.send(extraction("first"))
    h.run(120)
    first.leave()
    h.run(1)
    answers = [calls.send(extraction(text)) for text in ("first", "second")]
    h.run(6)
    assert [answer.ready() for answer in answers] == [True, False]
    h.run(100)
    assert (answers[1]().status, h.admin("setup")["timeout"]) == (200, 120)
    model.ask("/hindsight/api/chat", {"messages": [{"content": "Say 'ok'"}]})
    later = calls.send(extraction("third"))
    h.run(1000)
    assert (later.ready(), h.admin("setup")["timeout"]) == (False, 1800)


@pytest.mark.parametrize("texts", [CONSOLIDATION, REFRESH])
def test_hindsights_own_work_waits_for_no_window(texts):
    h, _, calls = proxied()
    answer = calls.send(texts)
    h.run(11)
    assert answer().status == 200


@pytest.mark.parametrize("asking", ["flush", "consolidate"])
def test_work_that_was_asked_for_takes_a_short_gap(asking):
    h, model, calls = proxied()
    h.bank("PUT", body={})
    model.chat(10)
    calls.send(CONSOLIDATION)
    h.admin("flush") if asking == "flush" else h.bank("POST", "/consolidate", {})
    h.run(13)
    assert model.running() == ["call"]


def test_busy_signals_are_heeded_between_calls_and_recalls_are_not():
    def page(_):
        return succeed(Response(200, b"busy %d\n" % (is_busy or bool(model.running()))))

    h, model, _ = proxied(busy=[{"url": "http://gpu", "metric": "busy"}])
    h.wire.pages["http://gpu"], is_busy = page, False
    for _ in range(4):
        model.chat(10, **PROGRAM)
    h.run(15)
    is_busy = True
    h.run(100)
    assert (len(model.streams), waiting(h)) == (2, {"busy": 2})
    is_busy = False
    h.run(60, until=model.running)
    h.bank("POST", "/memories/recall", {"query": "q"})
    h.run(20)
    assert (len(model.streams), waiting(h)) == (4, {})


def test_only_so_many_calls_wait():
    h, model, _ = proxied(most_connections=1000)
    model.chat(HOUR)
    for _ in range(MOST_WAITING + 5):
        model.chat(1000, **PROGRAM)
    h.run(1)
    assert waiting(h) == {"person": MOST_WAITING}


@pytest.mark.parametrize("state", ["off", "loading"])
def test_a_call_waits_while_the_model_is_down_and_then_gets_the_servers_own_error(state):
    h, model, _ = proxied()
    model.state = state
    first = model.chat(5, **PROGRAM)
    h.run(51)
    assert waiting(h) == {"model_down": 1}
    h.run(60)
    assert first().status == (502 if state == "off" else 503)
    h.run(60)
    second = model.chat(5, **PROGRAM)
    h.run(50)
    model.state = "up"
    h.run(10)
    assert second().status == 200


def test_a_stall_ends_but_a_slow_call_does_not():
    h, model, _ = proxied()
    slow, stalled = (model.chat(2 * HOUR, **PROGRAM, stalls=stalls) for stalls in (False, True))
    h.run(2 * HOUR + h.settings.proxy_timeout_seconds + 1)
    assert (slow().status, stalled().status) == (200, 504)


def test_a_stop_starts_no_work_and_lets_people_finish():
    h, model, calls = proxied(windows=ALWAYS)
    person = model.chat(20)
    held = [calls.send(CONSOLIDATION), calls.send(extraction("text")), model.chat(5, **PROGRAM)]
    h.run(1)
    h.gate.model_proxy.dispatcher.stop()
    assert [answer().status for answer in held] == [503, 503, 503]
    h.run(100)
    assert (person().status, len(model.streams)) == (200, 1)


def test_held_calls_run_when_hindsight_stops():
    h, model, calls = proxied(windows=ALWAYS)
    model.chat(HOUR)
    answer = calls.send(CONSOLIDATION)
    h.run(10)
    h.wire.down = True
    h.run(15)
    assert answer().status == 200


@pytest.mark.parametrize("as_a_person", [False, True])
def test_status_notices_calls_that_do_not_come(as_a_person):
    h, model, calls = proxied(start=NIGHT)
    h.hindsight.delay, h.hindsight.before_work = 10, lambda op: None
    h.append("d", "once")
    h.run(60, until=lambda: h.sent)
    if as_a_person:
        model.chat(5)
    h.run(60)
    assert codes(h) == ["model_as_person" if as_a_person else "model_bypassed"]
    calls.send(extraction("text"))
    assert codes(h) == []


def test_a_chat_works_with_a_full_queue_and_no_hindsight():
    h, model, _ = proxied()
    h.disk.fill()
    h.wire.down, uses = True, h.disk.uses
    model.chat(1, padding="x" * 2_000_000)
    assert (model.running(), h.disk.uses) == (["person"], uses)
