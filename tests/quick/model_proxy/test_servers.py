"""One suite for the model servers that people run. `make test` runs it on fakes, and `make servers` on real ones."""

import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest

from testkit import model_servers
from testkit.processes import GateProcess, client, free_port, wait_for
from tests.support.fake_llama_cpp import FakeLlamaCpp
from tests.support.fake_model import MODEL
from tests.support.fake_ollama import FakeOllama
from tests.support.fake_vllm import FakeVllm
from tests.support.harness import Harness

CHAT, EXTRACTION = "/v1/chat/completions", "Extract SIGNIFICANT facts from text. "
WORDS = ["the", "bees", "make", "honey", "from", "flowers", "in", "summer", "and", "rest", "all", "winter"]
FACTS = {"type": "array", "items": {"enum": ["Bees make honey from flowers", "Bees rest all winter"]}}
SCHEMA = {"type": "object", "properties": {"facts": FACTS | {"minItems": 24, "maxItems": 24}}, "required": ["facts"]}
DRAIN, SMALL_CONTEXT = {"quiet_seconds": 0.3}, 1024
FAKES = {
    "llama.cpp-plain": FakeLlamaCpp,
    "llama.cpp-one-slot": partial(FakeLlamaCpp, slots=1),
    "llama.cpp-hybrid": partial(FakeLlamaCpp, is_hybrid=True),
    "ollama-0.24": partial(FakeOllama, context=SMALL_CONTEXT, keeps_half=False),
    "ollama-0.33": partial(FakeOllama, context=SMALL_CONTEXT),
    "vllm": partial(FakeVllm, context=8192),
}
ARE_REAL = bool(os.environ.get("HSGATE_REAL_SERVERS"))


def real_servers():
    options = {"llama.cpp": {"context": 8192, "counts_checkpoints": True}, "ollama": {"context": SMALL_CONTEXT}}
    found = {n: partial(make, **options.get(n.split("-")[0], {})) for n, make in model_servers.available().items()}
    assert found, model_servers.__doc__
    if plain := found.get("llama.cpp-plain"):
        found["llama.cpp-one-slot"] = partial(plain, "-np", "1", "--cache-ram", "0")
    return found


SERVERS = real_servers() if ARE_REAL else FAKES


class WithAFake:
    def __init__(self, make):
        self._h = Harness(model=MODEL, drain=DRAIN)
        self.server, self.sleep = make(self._h), self._h.run

    def text(self, tokens):
        return "".join(self.chance.choices("abcdefgh ", k=tokens))

    def begin(self, path, body):
        answer = self.server.ask(path, body)
        return lambda: self.wait_for(answer.ready) or answer().json()

    def wait_for(self, condition):
        assert self._h.run(1200, until=condition)

    def status(self):
        return self._h.admin("status")


class WithARealOne:
    def __init__(self, server, gate, url, threads):
        self.server, self._gate, self._url, self._threads, self.sleep = server, gate, url, threads, time.sleep

    def text(self, tokens):
        return " ".join(self.chance.choices(WORDS, k=tokens))

    def begin(self, path, body):
        asking = self._threads.submit(client(self._url, timeout=300).post, path, json=body)
        return lambda: asking.result().json()

    def wait_for(self, condition):
        wait_for(condition, 120)

    def status(self):
        return self._gate.admin("status")


@pytest.fixture(scope="module", params=list(SERVERS))
def server(request):
    with SERVERS[request.param]() if ARE_REAL else nullcontext(SERVERS[request.param]) as running:
        yield request.param, running


@pytest.fixture
def stage(server, tmp_path, request):
    """A new gate in front of the server. Each test has words of its own, so that it finds nothing cached."""

    def named(stage):
        stage.name, stage.chance = name, random.Random(request.node.name)
        return stage

    name, running = server
    if not ARE_REAL:
        yield named(WithAFake(running))
        return
    address = f"127.0.0.1:{free_port()}"
    model = {"base_url": running.url, "listen": address}
    gate = GateProcess(tmp_path, f"http://127.0.0.1:{free_port()}", model=model, drain=DRAIN)
    with gate, ThreadPoolExecutor() as threads:
        yield named(WithARealOne(running, gate, f"http://{address}", threads))
    assert "_error " not in gate.log


def chat(*texts, **fields):
    roles = ["system", *["user", "assistant"] * len(texts)]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return {"model": model_servers.MODEL, "messages": messages, "max_tokens": 5, "stream": False} | fields


def ask(stage, prefix, *texts, **fields):
    return stage.begin(prefix + CHAT, chat(*texts, **fields))()


def evaluated_by(stage, action):
    before = stage.server.evaluated
    action()
    return stage.server.evaluated - before


def totals(stage, job):
    return stage.status()["model"]["jobs"][job]


def codes(stage):
    return [problem["code"] for problem in stage.status()["problems"]]


def test_memory_work_is_no_more_than_whole_prompts_would_be_and_is_truly_counted(stage):
    def extract(mark):
        """With no mark, the calls are relayed as they are."""
        instructions = mark + stage.text(500)
        answers[:] = [ask(stage, "/hindsight", instructions, stage.text(250)) for _ in range(3)]

    answers = []
    direct, checkpoints = evaluated_by(stage, lambda: extract("")), getattr(stage.server, "most_checkpoints", 0)
    through = evaluated_by(stage, lambda: extract(EXTRACTION))
    print(f"{stage.name}: {through:.0f} tokens against {direct:.0f}, and {checkpoints} checkpoints")
    assert 1000 < through <= 1.1 * direct
    assert getattr(stage.server, "most_checkpoints", 0) <= checkpoints + 1
    assert bool(checkpoints) == getattr(stage.server, "is_hybrid", False)

    total, prompts = totals(stage, "retain"), sum(answer["usage"]["prompt_tokens"] for answer in answers)
    assert total["evaluated_tokens"] + total["cached_tokens"] + total["evaluated_or_cached_tokens"] == prompts
    says_what_it_cached = stage.name.startswith("llama.cpp")
    assert total["evaluated_tokens"] == (pytest.approx(through, rel=0.06) if says_what_it_cached else 0)
    assert stage.status()["model"]["aborts_are_cheap"] == (stage.name in ("llama.cpp-plain", "llama.cpp-one-slot"))
    assert "small_context" not in codes(stage)


def test_after_memory_work_the_next_turn_evaluates_no_more_than_when_idle(stage):
    def next_turn(*, after_work):
        texts = [stage.text(500), "Tell me of bees."]
        texts += [ask(stage, "", *texts, max_tokens=30, temperature=0)["choices"][0]["message"]["content"], "And?"]
        if after_work:
            ask(stage, "/hindsight", EXTRACTION + stage.text(300), stage.text(100))
            stage.wait_for(lambda: stage.status()["model"]["reload_seconds"] is not None)
        return evaluated_by(stage, lambda: ask(stage, "", *texts))

    idle, after_work = next_turn(after_work=False), next_turn(after_work=True)
    print(
        f"{stage.name}: {after_work:.0f} against {idle:.0f}; {stage.status()['model']['reload_seconds']:.2f} s spared"
    )
    assert after_work <= (idle if stage.name != "vllm" else 128)  # On a CPU, vLLM caches whole blocks of that many.


def test_an_answer_that_is_aborted_again_and_again_is_whole(stage):
    fields = {"response_format": {"type": "json_schema", "json_schema": {"name": "facts", "schema": SCHEMA}}}
    fields |= {"max_tokens": 700, "answer": json.dumps({"facts": ["Bees rest all winter"] * 24}), "temperature": 0}
    question = stage.text(100), "List facts about bees as JSON, on one line."
    answer = stage.begin(f"/background{CHAT}", chat(*question, **fields))
    for _ in range(3):
        stage.wait_for(lambda: stage.status()["model"]["running"] or totals(stage, "background")["calls"])
        stage.sleep(0.1 if ARE_REAL and stage.server.is_hybrid else 0.7)  # Those models are tiny.
        ask(stage, "", "Be brief.", "Hello", max_tokens=2)
    whole, total = answer(), totals(stage, "background")
    assert len(json.loads(whole["choices"][0]["message"]["content"])["facts"]) == 24
    assert whole["usage"]["prompt_tokens"] == ask(stage, "", *question)["usage"]["prompt_tokens"]
    assert (total["aborts"] >= 2, total["calls"]) == (True, 1)


def test_more_calls_at_once_than_it_has_slots_all_get_their_answers(stage):
    answers = [stage.begin(CHAT, chat("Be brief.", stage.text(20), max_tokens=20, answer="a" * 20)) for _ in range(6)]
    assert ["choices" in answer() for answer in answers] == [True] * 6


def test_a_prompt_that_is_too_long_is_refused_or_is_seen_to_be_cut(stage):
    answer = ask(stage, "/hindsight", EXTRACTION, stage.text(stage.server.context + 100))
    if not stage.name.startswith("ollama"):
        assert ("error" in answer, "small_context" in codes(stage)) == (True, False)
        return
    stage.wait_for(lambda: "small_context" in codes(stage))
    assert "OLLAMA_CONTEXT_LENGTH=16384" in stage.status()["verdict"]["advice"]
    stage.server.restart(2 * SMALL_CONTEXT)
    stage.wait_for(lambda: "small_context" not in codes(stage))
    stage.server.restart(SMALL_CONTEXT)


def test_hindsights_own_form_costs_a_person_no_reload_on_ollama(stage):
    if not stage.name.startswith("ollama"):
        pytest.skip("Only Ollama has this form.")
    instructions, options = EXTRACTION + stage.text(300), {"options": {"num_batch": 512, "num_predict": 1}}
    ask(stage, "/hindsight", instructions, "one")
    again = chat(instructions, "two", **options)
    assert 0 < evaluated_by(stage, lambda: stage.begin("/hindsight/api/chat", again)()) < 50
