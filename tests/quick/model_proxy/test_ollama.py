"""On Ollama, a lull never costs a person a reload."""

from functools import partial

import pytest

from tests.quick.model_proxy.steps import is_all_done, proxied
from tests.support.fake_model import FakeOllama
from tests.support.harness import ALWAYS, HOUR

LULLS = {"windows": [], "drain": {"idle_seconds": 60, "settle_seconds": 0}}


def on_ollama(settings=LULLS, **server):
    return proxied(server=partial(FakeOllama, **server), calls={"provider": "ollama"}, **settings)


def chat(h, ollama, model, **options):
    began, answer = h.now, ollama.chat(1, path="/api/chat", model=model, options=options)
    h.run(100, until=answer.ready)
    return h.now - began


@pytest.mark.parametrize(
    ("model", "options", "server", "reloads"),
    [
        ("memory:latest", {}, {}, False),
        ("memory:latest", {"temperature": 1}, {}, False),
        ("memory:latest", {"num_ctx": 8192}, {}, True),
        ("memory:latest", {}, {"context": 32768}, True),
        ("chat:latest", {}, {}, True),
    ],
)
def test_work_that_would_cost_a_reload_waits_for_a_much_longer_lull(model, options, server, reloads):
    h, ollama, _ = on_ollama(**server)
    h.append("lesson", "Its call shows what memory work loads.")
    h.run(200)
    chat(h, ollama, model, **options)
    for number in range(2):
        h.append("d", f"turn {number}")
        h.run(600)
        assert (h.admin("status")["reason"] == "reload", is_all_done(h)) == (reloads, not reloads)
        assert chat(h, ollama, model, **options) == 1
    h.run(1900)
    assert is_all_done(h)


def test_two_models_that_have_been_seen_to_fit_do_not_wait():
    h, ollama, _ = on_ollama(room=2)
    chat(h, ollama, "chat:latest")
    h.append("d", "one")
    h.run(HOUR)
    chat(h, ollama, "chat:latest")
    h.append("d", "two")
    h.run(200)
    assert (is_all_done(h), ollama.loads) == (True, ["chat:latest", "memory:latest"])


@pytest.mark.parametrize(("settings", "keep_alive"), [(LULLS, 300), ({"windows": ALWAYS}, 1e9)])
def test_it_goes_once_the_persons_model_has_been_unloaded_or_in_a_window(settings, keep_alive):
    h, ollama, _ = on_ollama(settings, keep_alive=keep_alive)
    chat(h, ollama, "chat:latest")
    h.append("d", "one")
    assert h.run(400, until=lambda: is_all_done(h))


@pytest.mark.parametrize(("model", "seconds"), [("memory:latest", 2 + 1), ("chat:latest", 10 + 1)])
def test_a_load_is_aborted_unless_the_person_needs_it_too(model, seconds):
    h, ollama, _ = on_ollama()
    h.append("d", "one")
    h.run(100, until=lambda: ollama.loads)
    h.run(8)
    assert (chat(h, ollama, model), ollama.finished()) == (pytest.approx(seconds), ["person"])
