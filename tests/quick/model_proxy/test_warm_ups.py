"""A person comes back to a warm model, and a costly reload needs a longer lull."""

import json
from functools import partial

import pytest

from hsgate.model_proxy.client import ModelRequest
from hsgate.model_proxy.conversations import Conversation
from tests.quick.model_proxy.steps import is_all_done, proxied, totals
from tests.support.fake_model import FakeModel
from tests.support.fake_ollama import FakeOllama
from tests.support.fake_vllm import FakeVllm
from tests.support.harness import ALWAYS, HOUR

LULLS = {"windows": [], "drain": {"idle_seconds": 60, "settle_seconds": 0}}


def on_ollama(settings=LULLS, **server):
    return proxied(server=partial(FakeOllama, **server), calls={"provider": "ollama"}, **settings)[:2]


def chat(h, ollama, model="chat", **options):
    """The seconds that a turn of one second takes."""
    began, answer = h.now, ollama.chat(1, path="/api/chat", model=model, options=options, stream=True)
    h.run(100, until=answer.ready)
    return pytest.approx(h.now - began, abs=0.1)


def drain_once(h, text="text"):
    h.append("d", text)
    assert h.run(2 * HOUR, until=lambda: is_all_done(h))
    h.run(30)


@pytest.mark.parametrize("settings", [LULLS, {"windows": ALWAYS, "drain": {"settle_seconds": 0}}])
@pytest.mark.parametrize(
    ("model", "options", "server", "reloads"),
    [
        ("memory", {}, {}, False),
        ("memory", {"temperature": 1}, {"context": 8192}, False),
        ("chat", {}, {"room": 2}, False),
        ("memory", {"num_ctx": 8192}, {}, True),
        ("chat", {}, {}, True),
    ],
)
def test_a_person_finds_their_model_loaded_and_a_costly_reload_needs_a_longer_lull(
    settings, model, options, server, reloads
):
    h, ollama = on_ollama(settings, **server)
    chat(h, ollama, model, **options)
    drain_once(h)
    assert chat(h, ollama, model, **options) == 1
    h.append("d", "more")
    h.run(280)
    status = h.admin("status")
    assert (status["reason"] == "reload", is_all_done(h)) == (reloads, not reloads)
    assert status["model"]["reload_seconds"] == pytest.approx(10 * reloads, abs=0.2)
    assert ("away for 5 min" in str(status["lines"])) == reloads
    assert h.run(100, until=lambda: is_all_done(h))


@pytest.mark.parametrize("pause", [5, 100])
@pytest.mark.slow
def test_beside_a_person_who_is_always_back_before_the_warm_up_work_goes_on_and_costs_them_a_tenth_at_most(pause):
    h, ollama = on_ollama(load_seconds=30)
    chat(h, ollama)
    began, lost = h.now, 0
    for number in range(30):
        h.append(f"d{number}", "text")
    while h.now < began + 2 * HOUR:
        lost += chat(h, ollama).expected - 1
        h.run(pause)
    assert (len(h.sent) > 1, 0 < lost < 0.1 * 2 * HOUR) == (True, True)


def test_a_flush_does_not_wait_for_the_longer_lull():
    h, ollama = on_ollama()
    chat(h, ollama)
    drain_once(h)
    chat(h, ollama)
    h.append("d", "more")
    h.admin("flush")
    assert h.run(60, until=lambda: is_all_done(h))


@pytest.mark.parametrize(("model", "keep_alive"), [("chat", 30), ("big:cloud", 1e9)])
def test_a_model_that_was_not_loaded_here_is_not_warmed_up(model, keep_alive):
    h, ollama = on_ollama(keep_alive=keep_alive)
    chat(h, ollama, model)
    drain_once(h)
    assert totals(h, "warm_up")["calls"] == 0


def test_nothing_is_sent_again_through_a_gateway():
    h, gateway, _ = proxied(server=FakeModel, **LULLS)
    gateway.chat(1, model="m")
    drain_once(h)
    assert [each["name"] for each in gateway.requests].count("person") == 1


@pytest.mark.parametrize("caches", [True, False])
def test_a_warm_up_that_has_not_helped_is_not_repeated_until_the_conversation_has_doubled(caches):
    h, vllm, _ = proxied(server=partial(FakeVllm, caches=caches), **LULLS)
    seen = []
    for size in (3000, 4000, 9000):
        vllm.ask("/v1/chat/completions", {"model": "m", "messages": [{"role": "user", "content": "x" * size}]})
        h.run(20)
        drain_once(h)
        seen.append(totals(h, "warm_up")["calls"])
    assert (seen, h.admin("status")["model"]["reload_seconds"]) == ([2, 2, 4], 0)


def test_a_conversation_goes_again_under_its_own_key_and_is_not_stored(capsys):
    h, ollama = on_ollama()
    body = {"model": "chat", "messages": [{"role": "user", "content": "a secret"}]}
    ollama.ask("/api/chat", body, {"Authorization": "Bearer theirs"})
    h.run(20)
    drain_once(h)
    keys = [headers.get("authorization") for _, target, headers in h.wire.requests if target.endswith("/api/chat")]
    assert (keys[-2:], ollama.requests[-1]["messages"][0]) == (["Bearer theirs"] * 2, body["messages"][0])
    assert "a secret" not in "".join([*h.disk.db.iterdump(), str(h.admin("status")), *capsys.readouterr()])


def test_a_person_aborts_a_warm_up_and_it_is_not_sent_again():
    h, ollama = on_ollama()
    chat(h, ollama)
    h.append("d", "text")
    assert h.run(HOUR, until=lambda: len(ollama.loads) == 3)
    assert chat(h, ollama, "other") == 11
    h.run(HOUR)
    assert ollama.loads == ["chat:latest", "memory:latest", "chat:latest", "other:latest"]


def events(*values):
    return "".join(f"data: {json.dumps(value)}\n\n" for value in values)


@pytest.mark.parametrize(
    ("path", "answer", "text"),
    [
        ("/v1/chat/completions", events(*({"choices": [{"delta": {"content": each}}]} for each in "ab")), "ab"),
        ("/v1/chat/completions", '{"choices": [{"message": {"content": "ab"}}]}', "ab"),
        ("/v1/chat/completions", '{"choices": [{"message": {"content": "a", "tool_calls": [{}]}}]}', None),
        ("/v1/chat/completions", "\x1f not an answer", None),
        ("/v1/messages", '{"content": [{"type": "thinking"}, {"type": "text", "text": "ab"}]}', "ab"),
        (
            "/v1/messages",
            events({"index": 0, "content_block": {"text": "a"}}, {"index": 0, "delta": {"text": "b"}}),
            "ab",
        ),
        ("/api/chat", '{"message": {"content": "a"}}\n{"message": {"content": "b"}}\n{"done": true}\n', "ab"),
        ("/v1/responses", "{}", None),
    ],
)
def test_the_answer_is_part_of_the_conversation_in_each_form(path, answer, text):
    conversation = Conversation(ModelRequest(b"POST", path.encode(), None), bytearray(answer.encode()))
    again = json.loads(conversation.for_one_token({"messages": [], "stream": True}).body)
    assert [each["content"] for each in again["messages"]] == ([text, "."] if text else [])
    limit = again.get("max_tokens") or again.get("max_output_tokens") or again["options"]["num_predict"]
    assert (limit, again["stream"]) == (1, False)
