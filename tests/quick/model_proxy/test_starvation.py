"""Beside an agent that never rests, memory work goes on, and takes a tenth of the agent's time at most."""

import pytest
from twisted.internet.defer import succeed

from tests.quick.model_proxy.steps import is_all_done, proxied
from tests.support.harness import ALWAYS, HOUR, NIGHT, Harness, Response

IN_LULLS = {"windows": [], "drain": {"idle_seconds": 60, "settle_seconds": 0}}
IN_A_WINDOW = {"windows": ALWAYS, "drain": {"settle_seconds": 0}}


def agent_works(h, model, seconds, *, call, every, until=lambda: False):
    end = h.now + seconds
    while h.now < end and not until():
        model.chat(call)
        h.run(every)
    return until()


def seconds_beside_people(model):
    """The time for which a person's call shared the model with any other."""

    def spans(of_people):
        chosen = [each for each in model.streams if (each.name == "person") == of_people]
        return union([(each.began, min(each.ended, model.h.now)) for each in chosen])

    return sum(max(min(a[1], b[1]) - max(a[0], b[0]), 0) for a in spans(True) for b in spans(False))


def union(spans):
    joined = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1][1] = max(joined[-1][1], end)
        else:
            joined.append([start, end])
    return joined


@pytest.mark.parametrize("settings", [IN_LULLS, IN_A_WINDOW], ids=["lulls", "a window"])
def test_after_half_an_hour_work_takes_every_gap(settings):
    h, model, _ = proxied(**settings)
    model.chat(1)
    for number in range(5):
        h.replace(f"note {number}", "text")
    assert not agent_works(h, model, 1750, call=1, every=25, until=lambda: h.sent)
    assert agent_works(h, model, 300, call=1, every=25, until=lambda: is_all_done(h))
    assert seconds_beside_people(model) == 0


@pytest.mark.parametrize("why", ["max_age", "flush", "urgent"])
def test_a_call_that_fits_no_gap_runs_to_its_end_beside_the_agent(why):
    drain = {"max_age_seconds": 30 if why == "max_age" else None}
    h, model, _ = proxied(calls={"seconds": 12}, windows=[], drain=drain, urgent=[{"bank": "b"}] * (why == "urgent"))
    model.chat(1)
    h.append("d", "once")
    if why == "flush":
        h.admin("flush")
    assert agent_works(h, model, 170, call=1, every=9, until=lambda: h.text("d"))


@pytest.mark.parametrize("settings", [IN_LULLS, IN_A_WINDOW], ids=["lulls", "a window"])
@pytest.mark.parametrize("timeout", [120, 1800])
@pytest.mark.slow
def test_with_no_gaps_a_backlog_gets_its_tenth_and_no_more(settings, timeout):
    h, model, calls = proxied(calls={"timeout": timeout}, **settings)
    model.chat(5)
    for number in range(100):
        h.replace(f"note {number}", f"text {number}")
    agent_works(h, model, 1800, call=20, every=20)
    assert seconds_beside_people(model) == 0
    agent_works(h, model, 1.5 * HOUR, call=20, every=20)
    share = seconds_beside_people(model) / (1.5 * HOUR)
    assert share <= 0.105
    assert share > 0.08 or is_all_done(h)  # With a short timeout, a batch's calls come due together.
    assert calls.failures == []


def test_another_program_gets_its_tenth_too():
    h, model, _ = proxied()
    model.chat(HOUR)
    answer = model.chat(5, name="program", path="/background/v1/chat/completions")
    h.run(1800 + 120)
    assert answer().status == 200


def test_a_free_night_earns_people_no_day_without_memory_work():
    h, model, _ = proxied(**IN_A_WINDOW)
    for number in range(100):
        h.replace(f"note {number}", f"text {number}")
    assert h.run(HOUR, until=lambda: is_all_done(h))
    model.chat(HOUR)
    h.append("d", "once")
    h.admin("flush")
    assert h.run(130, until=lambda: h.text("d"))


@pytest.mark.parametrize("choice", ["busy signal", "shut window", "pause"])
def test_waiting_does_not_override_the_users_own_choice(choice):
    busy = [{"url": "http://gpu", "metric": "busy"}] * (choice == "busy signal")
    h, model, _ = proxied(busy=busy, **({"start": NIGHT - 3 * HOUR} if choice == "shut window" else IN_LULLS))
    h.wire.pages["http://gpu"] = lambda _: succeed(Response(200, b"busy 1\n"))
    if choice == "pause":
        h.admin("pause")
    model.chat(1)
    h.append("d", "once")
    assert not agent_works(h, model, 2 * HOUR, call=1, every=46, until=lambda: h.sent)


@pytest.mark.slow
def test_an_old_backlog_that_has_had_its_lulls_still_gives_way_to_a_chat():
    h, model, _ = proxied(calls={"seconds": 60}, **IN_LULLS)
    for number in range(300):
        h.replace(f"note {number}", f"text {number}")
    assert not h.run(2400, until=lambda: is_all_done(h))
    model.chat(1200)
    assert not h.run(1199, until=lambda: model.running() != ["person"])


def test_urgent_work_lends_its_priority_to_the_operation_that_is_held_before_it():
    h, model, _ = proxied(urgent=[{"tag": "now"}], **IN_A_WINDOW)
    h.append("d", "once")
    h.run(60, until=model.running)
    model.chat(HOUR)
    h.replace("alert", "text", tags=["now"])
    assert h.run(500, until=lambda: h.text("alert"))


def test_with_the_proxy_an_agents_own_recall_does_not_hold_its_next_step():
    h, model, _ = proxied()
    h.bank("PUT", body={})
    h.bank("POST", "/memories/recall", {"query": "q"})
    answer = model.chat(1, name="program", path="/background/v1/chat/completions")
    h.run(1.5)
    assert answer().status == 200


def test_without_the_proxy_recalls_keep_work_from_a_lull_for_ten_quiet_times_at_most():
    h = Harness(**IN_LULLS)
    h.append("d", "once")
    began = h.now
    while not h.sent and h.now < began + HOUR:
        h.bank("POST", "/memories/recall", {"query": "q"})
        h.run(45)
    assert 300 <= h.hindsight.retains[0][0] - began <= 310
