"""Once a server has cut a prompt, status says so, and the drain waits until the context has grown."""

from functools import partial

import pytest

from hsgate.cli.links import LinkState, room_for_prompts
from hsgate.gpu.context import MemoryModel, ServerKind
from tests.quick.model_proxy.steps import codes, is_all_done, proxied
from tests.support.fake_ollama import FakeOllama
from tests.support.harness import ALWAYS, HOUR
from tests.support.model_calls import extraction


def after_a_cut(provider="ollama", **server):
    ollama = partial(FakeOllama, context=4096, keep_alive=300, **server)
    h, ollama, calls = proxied(server=ollama, calls={"provider": provider, "seconds": 1}, windows=ALWAYS)
    answer = calls.send(extraction("x" * 5000))
    h.run(60)
    assert answer().status == 200
    h.replace("d", "text")
    h.run(HOUR)
    return h, ollama


@pytest.mark.parametrize("provider", ["ollama", "openai"])
@pytest.mark.parametrize("keeps_half", [True, False])
def test_the_drain_waits_until_the_context_has_grown_across_a_restart_too(provider, keeps_half):
    h, ollama = after_a_cut(provider, keeps_half=keeps_half)
    h.restart()
    h.run(HOUR)
    status = h.admin("status")
    assert (status["verdict"]["code"], status["reason"], h.sent) == ("small_context", "small_context", [])
    assert "4,096" in status["verdict"]["text"]
    ollama.restart(16384)
    assert h.run(700, until=lambda: is_all_done(h))
    assert "small_context" not in codes(h)


def test_a_persons_own_larger_context_is_not_taken_for_hindsights():
    h, ollama = after_a_cut()
    ollama.chat(1, path="/api/chat", model="memory", options={"num_ctx": 32768})
    h.run(HOUR)
    assert (codes(h)[0], h.sent) == ("small_context", [])


def test_a_flush_goes_all_the_same_and_ends_the_wait():
    h, _ = after_a_cut()
    h.admin("flush")
    assert h.run(100, until=lambda: is_all_done(h))
    assert "small_context" not in codes(h)


@pytest.mark.parametrize(("size", "seconds", "is_cut"), [(1910, 1, False), (3800, 10, True), (3800, 1e6, False)])
def test_a_prompt_of_half_the_context_or_a_loop_is_no_cut_but_an_answer_that_overflows_is(size, seconds, is_cut):
    h, ollama, calls = proxied(server=partial(FakeOllama, context=4096), calls={"provider": "ollama"})
    calls.send(extraction("x" * size), seconds=seconds)
    h.run(HOUR)
    assert (len(ollama.requests), "small_context" in codes(h)) == (2 if size == 1910 else 1, is_cut)


@pytest.mark.parametrize(
    ("kind", "seen", "state", "cure"),
    [
        (ServerKind.OLLAMA, {"context": 4096}, LinkState.BROKEN, "OLLAMA_CONTEXT_LENGTH=16384"),
        (ServerKind.OLLAMA, {"context": 4096, "num_ctx": 4096}, LinkState.BROKEN, "LLM_OLLAMA_NUM_CTX=16384"),
        (ServerKind.OLLAMA, {}, LinkState.NOT_SEEN, "OLLAMA_CONTEXT_LENGTH=16384"),
        (ServerKind.LLAMA_CPP, {"context": 4096}, LinkState.BROKEN, "-c 16384"),
        (ServerKind.LLAMA_CPP, {"context": 8192}, LinkState.WORKS, ""),
        (ServerKind.VLLM, {"context": 4096}, LinkState.BROKEN, "--max-model-len 16384"),
        (ServerKind.VLLM, {"context": 16384}, LinkState.BROKEN, "RETAIN_MAX_COMPLETION_TOKENS=12288"),
        (ServerKind.VLLM, {"context": 16384, "max_tokens": 12288}, LinkState.WORKS, ""),
        (ServerKind.VLLM, {"context": 32768, "max_tokens": 64000}, LinkState.WORKS, ""),
        (ServerKind.OTHER, {}, LinkState.NOT_SEEN, ""),
    ],
)
def test_check_gives_the_exact_setting(kind, seen, state, cure):
    link = room_for_prompts(MemoryModel(server="http://model", kind=kind, **seen))
    assert (link.state, cure in link.cure, bool(link.cure)) == (state, True, bool(cure))
