"""Single calls: how each gives way, waits, and gets its answer."""

import pytest
from twisted.internet.defer import succeed

from hsgate.model_proxy.admission import MOST_WAITING
from tests.quick.model_proxy.steps import codes, proxied, totals, waiting
from tests.support.fake_model import MODEL
from tests.support.harness import ALWAYS, HOUR, NIGHT, Response
from tests.support.model_calls import CONSOLIDATION, REFLECT, REFRESH, extraction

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
    measures = ("calls", "seconds", "aborts", "wasted_seconds", "evaluated_tokens")
    assert [totals(h, "background")[key] for key in measures] == [1, 110, 6, 60, 100]
    h.run(30)
    h.restart()
    assert h.metric('model_aborts_total{model_job="background"}') == 6


def test_another_program_waits_for_no_window_ends_no_lull_and_is_never_refused():
    h, model, _ = proxied(windows=[], drain={"idle_seconds": 60, "settle_seconds": 0})
    model.chat(5 * HOUR)
    answer = model.chat(5, **PROGRAM)
    h.append("d", "once")
    h.run(5 * HOUR)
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
        ("/hindsight/v1/chat/completions", {"messages": [{"content": "A prompt of a later release"}]}, True),
    ],
)
def test_what_counts_as_a_person_and_runs_at_once(path, body, is_a_person):
    h, model, _ = proxied()
    model.chat(50, **PROGRAM)
    h.run(1)
    assert (model.ask(path, body)().status, model.streams[0].aborted) == (200, is_a_person)


def test_a_reflect_that_quotes_the_marks_is_a_person():
    _, model, calls = proxied()
    calls.send([REFLECT[0], f"{CONSOLIDATION[0]} {extraction('text')[1]} You are writing a document called"])
    assert model.running() == ["call"]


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


@pytest.mark.parametrize("texts", [extraction("around the gate"), REFRESH], ids=["a retain", "a refresh"])
def test_what_nobody_would_bring_back_is_let_through_before_it_times_out(texts):
    h, model, calls = proxied("1.1.0")
    model.chat(HOUR)
    answer = calls.send(texts)
    h.run(99)
    assert model.running() == ["person"]
    h.run(20)
    job = "refresh" if texts is REFRESH else "retain"
    assert (answer().status, totals(h, job)["let_through"]) == (200, 1)


@pytest.mark.parametrize("prefix", ["/hindsight", "/consolidation"])
@pytest.mark.parametrize(
    ("version", "provider", "status"), [("1.2.0", "openai", 429), ("0.8.6", "openai", 403), ("1.2.0", "ollama", 403)]
)
def test_outside_the_window_a_consolidation_is_refused_at_once(version, provider, status, prefix):
    h, model, calls = proxied(version, calls={"provider": provider, "prefix": prefix})
    answer = calls.send(CONSOLIDATION)
    h.run(0)
    reply = answer()
    assert (reply.status, reply.headers.get("retry-after"), model.streams) == (
        status,
        "300" * (status == 429) or None,
        [],
    )


@pytest.mark.parametrize(("version", "status"), [("1.2.0", 429), ("1.1.0", 200)])
def test_a_refresh_is_deferred_only_on_a_release_that_is_known_to_park_it(version, status):
    h, _, calls = proxied(version)
    answer = calls.send(REFRESH)
    h.run(11)
    assert answer().status == status


def test_a_hindsight_that_only_retries_is_not_deferred_again():
    h, _, calls = proxied()
    statuses = []
    for _ in range(3):
        answer = calls.send(REFRESH)
        h.run(11)
        statuses.append(answer().status)
    assert statuses == [429, 429, 200]


@pytest.mark.parametrize("asking", ["flush", "consolidate"])
def test_work_that_was_asked_for_goes_when_it_comes_back(asking):
    h, _, calls = proxied(calls={"seconds": 25})
    h.bank("PUT", body={})
    calls.send(CONSOLIDATION)
    h.run(1)
    h.admin("flush") if asking == "flush" else h.bank("POST", "/consolidate", {})
    h.run(300)
    statuses = []
    for rest in (0, 20, 60):
        h.run(rest)
        answer = calls.send(CONSOLIDATION, f"after {rest}")
        h.run(26)
        statuses.append(answer().status)
    assert statuses == [200, 200, 429]


def test_busy_signals_and_recalls_are_heeded_between_calls():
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
    assert (len(model.streams), waiting(h)) == (3, {"recall": 1})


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
    h.gate.model_proxy.stop_background_calls()
    assert [answer().status for answer in held] == [429, 503, 503]
    h.run(100)
    assert (person().status, len(model.streams)) == (200, 1)


def test_held_calls_go_when_hindsight_stops():
    h, model, calls = proxied(windows=ALWAYS)
    model.chat(HOUR)
    answer = calls.send(CONSOLIDATION)
    h.run(10)
    h.wire.down = True
    h.run(3)
    assert answer().status == 429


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
