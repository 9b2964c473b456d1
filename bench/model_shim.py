"""Stands between Hindsight and a real model server whose model is too small to give Hindsight a valid answer.

Each real prompt is sent on, to generate as many tokens as a real answer has, and Hindsight gets a scripted answer with
facts and observations. So the server does the work that a real set-up gives it, and Hindsight goes on as it would.
`bench/mix.py` checks the sizes against a model that really answers.
"""

import json
import re
import threading
import time
from contextlib import contextmanager

from hsgate.hindsight.jobs import job_of
from testkit import model, model_servers
from testkit.processes import client

TOKENS_A_FACT = {"extraction": 195, "consolidation": 170}
_LONGEST_REAL_ANSWER = 600
WORDS_A_FACT, WORDS_FOR_A_FACT = 24, 50


def scripted(request):
    """A call's kind, its number of facts, and its answer: a fact for every few lines, and an observation for each."""
    kind, answer = model.answer(request)
    last = str(request["messages"][-1]["content"])
    if kind == "extraction":
        words = re.findall(r"\w+", last.rpartition("Content:")[2])
        starts = range(0, max(len(words) - WORDS_A_FACT, 1), WORDS_FOR_A_FACT)
        facts = [answer["facts"][0] | {"what": " ".join(words[start : start + WORDS_A_FACT])} for start in starts]
    elif kind == "consolidation":
        lasting = {"about": "user", "kind": "lasting", "existing": [], "adds": "yes"}
        listed = re.findall(r"^\[(F\d+)\] ?([\w ]*)", last, re.MULTILINE)
        facts = [lasting | {"fact_id": name, "new": [text]} for name, text in listed]
    else:
        return kind, 0, answer
    return kind, len(facts), answer | {"facts": facts}


class Shim(model.Handler):
    def answer_chat(self, request):
        kind, facts, answer = scripted(request)
        whole = model.chat(request, [])[0]
        whole["choices"][0]["message"]["content"] = json.dumps(answer)
        if self.server.url and job_of(request):
            sized = {"ignore_eos": True, "max_tokens": max(facts * TOKENS_A_FACT.get(kind, 0), 10)}
            bounded = request | dict.fromkeys(["max_tokens", "max_completion_tokens"], _LONGEST_REAL_ANSWER)
            body = bounded if self.server.is_real else {"messages": request["messages"]} | sized
            reply = self.send_on(body | {"model": model_servers.MODEL})
            if reply.is_error:
                return self.send(reply.text, "application/json", reply.status_code)
            (choice,) = reply.json()["choices"]
            if self.server.is_real and choice["finish_reason"] == "length":  # A small model may loop.
                facts = 0
            elif self.server.is_real:
                whole = reply.json()
                facts = len(json.loads(choice["message"]["content"])["facts"]) if kind == "extraction" else facts
            usage = reply.json()["usage"]
            evaluated = usage["prompt_tokens"] - (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
            counts = {"facts": facts, "evaluated": evaluated, "generated": usage["completion_tokens"]}
            self.server.calls.append({"kind": kind, "start": self.start, "end": time.time()} | counts | usage)
        return self.send(json.dumps(whole), "application/json")

    def send_on(self, body):
        headers = {name.lower(): value for name, value in self.headers.items() if "x-stainless" in name.lower()}
        self.start = time.time()
        self.server.running.add(self)
        try:
            with client(self.server.url, timeout=float(headers["x-stainless-read-timeout"])) as http:
                return http.post("/v1/chat/completions", json=body, headers=headers)
        finally:
            self.server.running.remove(self)


@contextmanager
def shim():
    """With no `url`, it answers by itself. If `is_real`, Hindsight gets the model's own answer."""
    server = model.Server(("127.0.0.1", 0), Shim)
    server.calls, server.address = [], f"http://127.0.0.1:{server.server_port}"
    server.url, server.is_real, server.running = None, False, set()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
