"""On llama.cpp, a prompt goes in slices, an aborted answer resumes, and calls run as many at once as pays."""

import json
from functools import partial

import pytest

from hsgate.model_proxy import drafts, llama_cpp
from hsgate.model_proxy.concurrency import Concurrency, Finished
from hsgate.model_proxy.slices import tokens_to_evaluate_again
from tests.quick.model_proxy.steps import is_all_done, proxied, totals
from tests.support.fake_llama_cpp import CPU, GPU, FakeLlamaCpp
from tests.support.fake_model import MODEL
from tests.support.harness import ALWAYS, HOUR

INSTRUCTIONS = "Extract SIGNIFICANT facts from text. " * 15
ANSWER = json.dumps({"facts": [f"fact {number}" for number in range(100)]})
JSON = {"response_format": {"type": "json_object"}}
PROGRAM = "/background/v1/chat/completions"


def on_llama_cpp(settings=None, **server):
    return proxied(server=partial(FakeLlamaCpp, **server), **settings or {})[:2]


def ask(model, text="text", path=PROGRAM, **fields):
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": text}]
    return model.ask(path, {"messages": messages, "answer": ANSWER} | JSON | fields)


def extract(model, number):
    text = f"Extract facts from the following chunk.\n\nChunk: 1/1\nEvent Date: Unknown\n\nContent:\n{number}"
    return ask(model, text, "/hindsight/v1/chat/completions", answer="a" * 200, response_format=None)


def chat_until(h, model, done, gap=5):
    for _ in range(200):
        if h.run(gap, until=done):
            return
        model.chat(1)
    raise AssertionError("the call never ended")


def content_of(answer):
    return answer.json()["choices"][0]["message"]["content"]


def test_a_call_that_is_longer_than_any_gap_finishes_with_true_counts_and_little_waste():
    h, model = on_llama_cpp()
    answer = ask(model)
    chat_until(h, model, answer.ready, gap=8)
    reply, prompt = answer(), len(f"{INSTRUCTIONS}text<assistant>")
    assert (content_of(reply), model.generated) == (ANSWER, len(ANSWER))
    assert [reply.json()["usage"][key] for key in ("prompt_tokens", "completion_tokens")] == [prompt, len(ANSWER)]
    total = totals(h, "background")
    assert (total["evaluated_tokens"], total["aborts"] > 5) == (prompt, True)
    assert 0 < total["wasted_seconds"] < 0.15 * total["seconds"]


@pytest.mark.parametrize(
    ("events", "tokens", "lost"),
    [
        ("a|bc|d", "a|bc|d", 0),
        ("abc|d", "a|bc|d", 0),
        ("a|b|c|d", "a|bc|d", 2),
        ("a|b|c|d|e|f", "ab|c|d|ef", 4),
        ("a|bc", " a|bc", 0),
    ],
)
def test_a_draft_is_cached_only_until_the_tokenizer_splits_it_otherwise(events, tokens, lost):
    assert tokens_to_evaluate_again(*([len(each) for each in text.split("|")] for text in (events, tokens))) == lost


def test_what_the_cache_lacks_of_a_draft_goes_in_slices(monkeypatch):
    h, model = on_llama_cpp(seconds_a_token=0.01)
    answer = ask(model)
    h.run(60, until=lambda: model.generated >= 200)
    model.chat(1)
    (slot,) = (each for each in model.slots if each.held.startswith(INSTRUCTIONS))
    slot.held, model.batches = slot.held[:-100], []
    monkeypatch.setattr(llama_cpp, "tokens_to_evaluate_again", lambda *_: 100)
    h.run(200, until=answer.ready)
    assert (content_of(answer()), max(model.batches) < 0.2) == (ANSWER, True)


def test_a_limit_on_tokens_holds_for_the_whole_answer():
    h, model = on_llama_cpp()
    answer = ask(model, max_tokens=300)
    chat_until(h, model, answer.ready)
    assert content_of(answer()) == ANSWER[:300]


def test_a_draft_outlasts_hindsights_timeout():
    calls = {"answer": ANSWER, "provider": "silent", "timeout": 120}
    h, model, calls = proxied(server=FakeLlamaCpp, calls=calls, windows=ALWAYS)
    h.hindsight.configs["b"] = {"enable_observations": False}
    calls.seconds_to_consolidate = list
    h.replace("d", "once")
    assert h.run(HOUR, until=lambda: model.generated > 500)
    model.chat(HOUR)
    assert h.run(2 * HOUR, until=lambda: h.text("d"))
    assert (len(h.sent), model.generated) == (1, len(ANSWER))
    assert calls.timeouts == 1


@pytest.mark.parametrize("lacks", ["prefills", "keeps_its_grammar", "keeps_prompts"])
def test_where_an_abort_is_not_cheap_the_answer_is_still_right_and_short_gaps_are_left_alone(lacks):
    h, model = on_llama_cpp()
    setattr(model, lacks, False)
    for _ in range(2):
        answer, before = ask(model), model.generated
        assert h.run(HOUR, until=lambda before=before: model.generated > before + 100)
        model.chat(1)
        assert h.run(HOUR, until=answer.ready)
        assert content_of(answer()) == ANSWER
    model.chat(1)
    ask(model)
    before = len(model.batches)
    h.run(30)
    assert len(model.batches) == before


def test_a_resume_that_the_template_refuses_is_tried_once():
    h, model = on_llama_cpp()
    model.takes_drafts = False
    for _ in range(3):
        answer, before = ask(model), model.generated
        assert h.run(HOUR, until=lambda before=before: model.generated > before + 100)
        model.chat(1)
        h.run(2 * HOUR)
        assert content_of(answer()) == ANSWER
    assert [each["messages"][-1].get("role") for each in model.requests if each.get("stream")].count("assistant") == 1


def test_a_server_that_was_loading_is_asked_again_and_so_is_one_with_another_model():
    h, model = on_llama_cpp()
    model.state, answer = "loading", extract(model, 0)
    h.run(10)
    model.state, are_cheap = "up", []
    for number in range(1, 3):
        assert h.run(HOUR, until=answer.ready)
        are_cheap.append(h.admin("status")["model"]["aborts_are_cheap"])
        model.is_hybrid, answer = True, extract(model, number)
    assert are_cheap == [True, False]


def test_with_no_host_cache_the_instructions_are_evaluated_again_only_after_a_person():
    h, model = on_llama_cpp()
    model.keeps_prompts = False
    for _ in range(2):
        answer, before = ask(model), model.generated
        h.run(HOUR, until=lambda before=before: model.generated > before + 100)
        model.chat(1)
        h.run(HOUR, until=answer.ready)
    before = model.evaluated
    for number in range(3):
        assert h.run(HOUR, until=ask(model, str(number)).ready)
    assert model.evaluated - before < len(INSTRUCTIONS)


@pytest.mark.parametrize("fields", [{"tools": [{"type": "function"}]}, {"grammar": "root ::= .*"}])
def test_a_call_that_cannot_resume_starts_afresh_after_the_usual_wait(fields):
    h, model = on_llama_cpp()
    answer = ask(model, **fields)
    h.run(HOUR, until=lambda: model.generated == 100)
    model.chat(1)
    h.run(30)
    assert model.generated == 100
    h.run(HOUR, until=answer.ready)
    assert (content_of(answer()), model.generated) == (ANSWER, 100 + len(ANSWER))


@pytest.mark.parametrize(
    ("schema", "rest", "is_valid"),
    [
        ({"required": ["a"]}, "1}", True),
        ({"required": ["b"]}, "1}", False),
        ({}, '{"a": 1}', False),
        ({"$ref": "#/nowhere"}, "1}", False),
        ({"type": 5}, "1}", False),
    ],
)
def test_a_resumed_answer_is_checked_against_its_format(schema, rest, is_valid):
    request = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    answer = {"choices": [{"finish_reason": "stop", "message": {"content": rest}}]}
    assert (drafts.completed(request, drafts.Draft('{"a": '), answer) is not None) == is_valid


@pytest.mark.parametrize(
    ("seconds_a_token", "overhead", "longest"), [(0.0004, 0.015, 0.06), (0.036, 0.012, 0.09), (0.002, 0.06, 0.19)]
)
def test_a_slice_is_short_on_any_machine_and_mostly_work(seconds_a_token, overhead, longest):
    h, model = on_llama_cpp(seconds_a_token=seconds_a_token, overhead=overhead)
    assert h.run(HOUR, until=ask(model, "x" * int(8 / seconds_a_token)).ready)
    assert max(model.batches[1:]) <= longest  # The first is the trial of a dozen tokens, once for a model.
    assert model.evaluated * seconds_a_token >= 0.6 * sum(model.batches)


def test_the_instructions_are_evaluated_once_and_no_used_prompt_crowds_the_servers_memory():
    h, model = on_llama_cpp()
    for number in range(4):
        assert h.run(HOUR, until=ask(model, f"{number}" * 3000).ready)
    assert (model.evaluated < len(INSTRUCTIONS) + 4 * 3050, max(model.batches) < 0.06) == (True, True)
    assert [prompt for prompt in model.saved if len(prompt) > 12] == []


def run_extractions(h, model, number):
    for start in range(0, number, 64):
        answers = [extract(model, each) for each in range(start, start + 64)]
        assert h.run(HOUR, until=lambda answers=answers: all(answer.ready() for answer in answers))
        assert {answer().status for answer in answers} == {200}
    return h.admin("status")["model"]["parallel"]


@pytest.mark.parametrize(("curve", "slots", "knee"), [(GPU, 32, 8), (GPU, 3, 2), (CPU, 32, 1)])
def test_on_a_simulated_server_it_finds_the_knee(curve, slots, knee):
    h, model = on_llama_cpp(curve=curve, slots=slots, seconds_a_token=0.0001)
    assert (run_extractions(h, model, 192), max(model.batches) < 0.06) == (knee, True)


def test_a_slot_that_is_dear_to_warm_is_not_tried_for_a_small_backlog():
    h, model = on_llama_cpp(seconds_a_token=0.06)
    run_extractions(h, model, 64)
    assert model.most_at_once == 1


def test_a_call_that_fails_for_want_of_room_goes_again_with_fewer():
    h, model = on_llama_cpp(slots=32, seconds_a_token=0.0001)
    model.room_for = 2
    assert run_extractions(h, model, 64) == 2


def test_one_bad_prompt_does_not_pin_the_number_of_calls_at_once():
    h, model = on_llama_cpp(slots=32, seconds_a_token=0.0001)
    assert run_extractions(h, model, 192) == 8
    others, bad = [extract(model, number) for number in range(4)], ask(model, fails=True)
    assert h.run(HOUR, until=lambda: all(each.ready() for each in (bad, *others)))
    assert (bad().status, h.admin("status")["model"]["parallel"]) == (500, 8)


def test_the_users_own_number_is_kept():
    h, model = on_llama_cpp({"model": MODEL | {"parallel": 3}}, curve=CPU)
    assert (run_extractions(h, model, 64), model.most_at_once) == (3, 3)


@pytest.mark.parametrize(("seconds", "limit"), [(0.2, 4), (0.3, 2)])
def test_it_falls_back_when_peoples_first_tokens_suffer(seconds, limit):
    concurrency = Concurrency(4)
    for _ in range(50):
        concurrency.note_finished(Finished(10 / GPU[concurrency.limit], 10, concurrency.limit))
    for _ in range(3):
        concurrency.note_first_token(0.1, aborted=0)
        concurrency.note_first_token(seconds, aborted=4)
    assert concurrency.limit == limit


def test_the_drain_uses_the_gaps_between_turns():
    h, model, _ = proxied(server=FakeLlamaCpp, calls={"answer": "a" * 200}, windows=ALWAYS)
    h.replace("lesson", "text")
    h.run(100)
    model.chat(1)
    h.replace("d", "once")
    chat_until(h, model, lambda: is_all_done(h), gap=6)
    assert h.text("d") == "once"
