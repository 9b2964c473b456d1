"""What the model proxy relies on in a real llama.cpp server with its default flags. It needs no Hindsight."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from testkit import llama
from testkit.processes import GateProcess, client, free_port, wait_for

pytestmark = pytest.mark.skipif(not llama.is_available(), reason=llama.NEEDS)
WORDS = ["the", "bees", "make", "honey", "from", "flowers", "in", "summer", "and", "rest", "all", "winter"]
FACTS = {"type": "array", "items": {"enum": ["Bees make honey from flowers", "Bees rest all winter"]}}
SCHEMA = {"type": "object", "properties": {"facts": FACTS | {"minItems": 40, "maxItems": 40}}, "required": ["facts"]}


def words(count, seed):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


@pytest.fixture
def proxy(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    with llama.llama_server("--metrics") as server:
        model, drain = {"base_url": server, "listen": address}, {"quiet_seconds": 0.3}
        with GateProcess(tmp_path, f"http://127.0.0.1:{free_port()}", model=model, drain=drain) as gate:
            yield gate, client(f"http://{address}", timeout=300)


def ask(http, prefix, system, user, **fields):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    return http.post(f"{prefix}/v1/chat/completions", json={"messages": messages} | fields).raise_for_status().json()


def evaluated(http):
    lines = http.get("/metrics").text.splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith("llamacpp:prompt_tokens_total"))


def test_an_answer_that_is_aborted_again_and_again_is_whole_and_truly_counted(proxy):
    gate, http = proxy
    fields = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}, "max_tokens": 2000}
    question = words(300, 0), "List facts about bees as JSON."
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(ask, http, "/background", *question, **fields)
        while not answer.done():
            wait_for(lambda: answer.done() or gate.admin("status")["model"]["running"])
            time.sleep(0.7)  # The gap between two turns.
            ask(http, "", "Be brief.", "Hello", max_tokens=2)
    content, usage = answer.result()["choices"][0]["message"]["content"], answer.result()["usage"]
    assert len(json.loads(content)["facts"]) == 40
    assert usage["prompt_tokens"] == ask(http, "", *question, max_tokens=1)["usage"]["prompt_tokens"]
    tokens = http.post("/tokenize", json={"content": content}).json()["tokens"]
    assert usage["completion_tokens"] == pytest.approx(len(tokens), rel=0.15)
    totals = gate.admin("status")["model"]["jobs"]["background"]
    assert (totals["aborts"] >= 4, totals["calls"]) == (True, 1)


def test_a_persons_prompt_and_the_instructions_stay_cached(proxy):
    _, http = proxy
    conversation, instructions = words(200, 1), words(300, 2)
    ask(http, "", conversation, "Hello", max_tokens=1)
    before = evaluated(http)
    for number in range(3):
        ask(http, "/background", instructions, words(400, number + 3), max_tokens=5)
    assert evaluated(http) - before < 300 + 3 * 450
    assert ask(http, "", conversation, "Goodbye", max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"] > 200
