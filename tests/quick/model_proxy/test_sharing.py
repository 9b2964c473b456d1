"""The config says what shares the GPU: several servers may, and some of a gateway's models may not."""

import pytest
from twisted.internet.defer import Deferred

from hsgate.config.loading import ConfigError, parse
from hsgate.gpu import servers
from hsgate.hindsight.http import Reply
from hsgate.web.exchange import json_reply
from tests.quick.model_proxy.steps import codes, is_all_done, proxied, totals
from tests.support.fake_model import MODEL, FakeModel
from tests.support.harness import HOUR
from tests.support.model_calls import extraction

LULLS = {"windows": [], "drain": {"idle_seconds": 60, "settle_seconds": 0}}
TWO = [MODEL, {"base_url": "http://chat", "listen": "8891"}]
GATEWAY = MODEL | {"elsewhere": ["claude-*"]}


def test_a_person_on_one_server_comes_before_work_on_another():
    h, memory, calls = proxied(model=TWO)
    chat, answer = FakeModel(h, server=1), calls.send(extraction("text"))
    h.run(5)
    chat.chat(100)
    h.run(100)
    assert (totals(h, "retain")["aborts"], memory.finished(), chat.finished()) == (1, [], ["person"])
    assert h.run(100, until=answer.ready)


def test_a_server_that_is_down_holds_no_call_to_another():
    h, memory, calls = proxied(model=TWO)
    memory.state, other = "off", FakeModel(h, server=1)
    calls.send(extraction("text"))
    h.run(1)
    assert h.run(20, until=other.chat(10, path="/background/v1/chat/completions").ready)


@pytest.mark.parametrize(("model", "aborts"), [("Claude-hosted", 0), ("local", 1)])
def test_a_chat_with_a_model_that_is_elsewhere_is_nobody(model, aborts):
    h, gateway, calls = proxied(model=GATEWAY)
    calls.send(extraction("text"))
    h.run(5)
    gateway.chat(100, model=model, padding="x" * 100_000)
    h.run(1)
    assert (totals(h, "retain")["aborts"], h.admin("status")["model"]["people"]) == (aborts, aborts)


def test_hindsight_on_a_card_of_its_own_waits_for_no_chat_after_a_restart_either():
    h, gateway, calls = proxied(model=GATEWAY, **LULLS)
    calls.fields["model"] = "claude-memory"
    h.append("d", "one")
    h.run(200)
    h.restart()
    gateway.chat(HOUR, model="local")
    h.append("d", "two")
    assert h.run(200, until=lambda: is_all_done(h))
    assert (codes(h), h.text("d")) == ([], "one\ntwo")


@pytest.mark.parametrize(("host", "status"), [("gpu.tail1.ts.net", 200), ("GPU.Tail1.ts.net:443", 200), ("a.org", 403)])
def test_a_host_name_can_be_allowed(host, status):
    h, model, _ = proxied(model=MODEL | {"allowed_hosts": ["*.ts.net"]})
    answer = model.ask("/v1/chat/completions", {}, {"Host": host})
    h.run(1)
    assert ((reply := answer()).status, b"model.allowed_hosts" in reply.body) == (status, status == 403)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: [{base_url: 'http://a'}, {base_url: 'http://b'}]", "model: give each server its own listen"),
        ("model: [{base_url: 'http://a'}, {listen: '1'}]", "model[1].base_url: missing"),
        ("model: {base_url: 'http://a', elsewhere: claude}", "model.elsewhere: write a list"),
        ("model: {base_url: 'http://a', allowed_hosts: ['https://a']}", "model.allowed_hosts[0]: write a name"),
        ("model: http://a", "model: write `key: value` pairs here, out of base_url"),
    ],
)
def test_a_mistake_in_the_list_is_named(text, message):
    with pytest.raises(ConfigError, match=f"^config: {message}".replace("[", r"\[")):
        parse(text.encode(), {})


def owned_by(*owners):
    return {"/v1/models": {"data": [{"id": "a", "owned_by": owner, "max_model_len": 9} for owner in owners]}}


ROUTER = {"/props?autoload=false&model=a": {"total_slots": 2, "default_generation_settings": {"n_ctx": 9}}}
COPIED = {"/api/ps": {"models": [{"name": "b:1", "digest": "d", "context_length": 9}]}}
COPIED["/api/tags"] = {"models": [{"name": "a:latest", "digest": "d"}]}
LM_STUDIO = {"/api/v0/models": {"data": [{"id": "a", "state": "loaded", "loaded_context_length": 9}]}}


@pytest.mark.parametrize(
    ("pages", "kind", "loaded"),
    [
        (owned_by("llamacpp") | ROUTER, "llama.cpp", servers.LoadedModel(9, 2)),
        (owned_by("llama-swap") | {"/running": {"running": [{"model": "a"}]}}, "llama-swap", servers.LoadedModel()),
        (owned_by("sglang"), "SGLang", servers.LoadedModel(9)),
        (owned_by("library") | COPIED, "Ollama", servers.LoadedModel(9)),
        (owned_by("organization_owner") | LM_STUDIO, "LM Studio", servers.LoadedModel(9)),
        (owned_by("vllm", "openai"), servers.ServerKind.OTHER, None),
    ],
)
def test_a_server_is_asked_about_the_model_in_question(pages, kind, loaded):
    async def get(path):
        return json_reply(pages[path]) if path in pages else Reply(404, b"")

    assert Deferred.fromCoroutine(servers.kind_of(get)).result == kind
    found = [Deferred.fromCoroutine(servers.loaded_model(kind, get, name)).result for name in "az"]
    assert found == [loaded, None]
