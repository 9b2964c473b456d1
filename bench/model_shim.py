"""Stands between Hindsight and a real model server whose model is too small to give Hindsight a valid answer.

Each real prompt is sent on, to generate as many tokens as a useful answer would have, and Hindsight gets the stand-in's
answer. So the server does the work that a real setup gives it, and Hindsight goes on as it would.
"""

import json
import re
import threading
import time
from contextlib import contextmanager

from testkit import model
from testkit.processes import client

TOKENS_A_FACT = 30
CHARACTERS_A_FACT = 300


def tokens_to_generate(kind, request):
    last = str(request["messages"][-1]["content"])
    if kind == "extraction":
        facts = len(last.rpartition("Content:")[2]) / CHARACTERS_A_FACT
    else:
        facts = len(re.findall(r"^\[F\d+\]", last, re.MULTILINE))
    return 10 + round(TOKENS_A_FACT * facts)


class Shim(model.Handler):
    def answer_chat(self, request):
        kind = "reflect" if request.get("tools") else model.answer(request)[0]
        if kind != "chat":
            path = "/hindsight" if self.server.is_proxy else ""
            body = {
                "messages": request["messages"],
                "ignore_eos": True,
                "max_tokens": tokens_to_generate(kind, request),
            }
            headers = {name.lower(): value for name, value in self.headers.items() if "x-stainless" in name.lower()}
            start = time.time()
            self.server.running.add(self)
            try:
                with client(self.server.url, timeout=float(headers["x-stainless-read-timeout"])) as http:
                    reply = http.post(f"{path}/v1/chat/completions", json=body, headers=headers)
            finally:
                self.server.running.remove(self)
            if reply.is_error:
                model.CONTROL["retry_after"] = reply.headers.get("retry-after")
                return self.send(reply.text, "application/json", reply.status_code)
            self.server.calls.append({"start": start, "end": time.time(), **reply.raise_for_status().json()["timings"]})
        return self.send(json.dumps(model.chat(request, [])[0]), "application/json")


@contextmanager
def shim(url):
    """Its `url` and `is_proxy` can be changed. Its `calls` have the server's own timings."""
    server = model.Server(("127.0.0.1", 0), Shim)
    server.calls, server.address = [], f"http://127.0.0.1:{server.server_port}"
    server.url, server.is_proxy, server.running = url, False, set()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
