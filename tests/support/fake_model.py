"""A model server on the fake clock, of no kind that the gate knows, and what the fakes of real ones share."""

import json
from dataclasses import dataclass
from math import inf

from twisted.internet.defer import fail, succeed
from twisted.internet.error import ConnectionLost, ConnectionRefusedError
from twisted.python.failure import Failure
from twisted.web.client import ResponseDone
from twisted.web.http_headers import Headers
from twisted.web.iweb import UNKNOWN_LENGTH

from hsgate.queue.bodies import common_prefix
from tests.support.harness import Response

MODEL = {"base_url": "http://model", "timeout_seconds": 1800}
TOKENS_A_SECOND = 50
_TOKEN = b'data: {"choices": [{"index": 0, "delta": {"role": "assistant", "content": "a"}}]}\n\n'
_END = b'data: {"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 100, "completion_tokens": 2}}\n\n'


OPENING = "<assistant>"


def rendered(messages):
    """A chat's prompt. A token is one character."""
    return "".join(OPENING * (each.get("role") == "assistant") + each["content"] for each in messages) + OPENING


def cached_part(held, prompt):
    return min(common_prefix(held.encode(), prompt.encode()), len(prompt) - 1)


def answer_to(request):
    """A request may give the `answer` that is to be generated."""
    return request.get("answer", "a" * 20)


def completion(text, prompt_tokens, *, is_whole, **usage):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}}
    usage |= {"prompt_tokens": prompt_tokens, "completion_tokens": len(text), "total_tokens": prompt_tokens + len(text)}
    return {"choices": [choice | {"finish_reason": "stop" if is_whole else "length"}], "usage": usage}


@dataclass
class Stream:
    """A call at the model server, which is also its response and that response's transport.

    The request says how many `seconds` it takes, and whether it `stalls` or `loops` meanwhile.
    """

    server: "FakeModel"
    request: dict
    ended: float = inf
    aborted: bool = False

    version, code, phrase, length = (b"HTTP", 1, 1), 200, b"OK", UNKNOWN_LENGTH

    def __post_init__(self):
        self.name, self.began = self.request["name"], self.server.h.now
        self.headers, self._life = Headers({"content-type": ["text/event-stream"]}), self.server.h.life

    def deliverBody(self, protocol):
        self._protocol = protocol
        protocol.makeConnection(self)
        self._go_on()

    def _go_on(self):
        left = self.began + self.request["seconds"] - self.server.h.now
        self._timer = self._life.callLater(min(left, 60), self._finish if left <= 60 else self._send_tokens)

    def _send_tokens(self):
        self._go_on()
        if not self.request.get("stalls"):
            self._protocol.dataReceived(_TOKEN * (60 * TOKENS_A_SECOND if self.request.get("loops") else 1))

    def _finish(self):
        self.ended = self.server.h.now
        self._protocol.dataReceived(_TOKEN + _END)
        self._protocol.connectionLost(Failure(ResponseDone()))

    def stopProducing(self):
        if self.is_running:
            self._timer.cancel()
            self.ended, self.aborted = self.server.h.now, True
            self._protocol.connectionLost(Failure(ConnectionLost()))

    @property
    def is_running(self):
        return self.ended == inf and not self._life.dead


class FakeModel:
    def __init__(self, h, server=0):
        self.h, self.streams, self._number = h, [], server
        self._base_url = h.settings.model[server].base_url if h.settings.model else MODEL["base_url"]
        self.requests = []
        """The chat requests that have come."""
        self.refused = 0
        self.state = "up"
        """It may also be `off` or `loading`."""
        for path in ("/v1/chat/completions", "/api/chat", "/api/generate", "/v1/images/generations"):
            self._serve(path, self._answer)
        self._serve("/v1/models", lambda _: succeed(Response(200, {"data": []})))
        for path in ("/api/ps", "/api/v0/models"):
            self._serve(path, lambda _: succeed(Response(404, {})))

    def _serve(self, path, answer):
        def page(headers):
            if self.state == "off":
                self.refused += 1
                return fail(ConnectionRefusedError())
            if self.state == "loading":
                return succeed(Response(503, {"error": {"message": "Loading model"}}))
            request = json.loads(self.h.wire.last_body or "{}")
            self.requests += [request] if "messages" in request else []
            return answer(request)

        self.h.wire.pages[self._base_url + path] = page

    def _answer(self, request):
        if "seconds" not in request or request.get("max_tokens") == 1:
            return succeed(Response(200, {}))
        self.streams.append(stream := Stream(self, request))
        return succeed(stream)

    def ask(self, path, body, headers=None):
        return self.h.begin("POST", path, body, headers, to_model=True, server=self._number)

    def chat(self, seconds, name="person", path="/v1/chat/completions", **fields):
        return self.ask(path, {"name": name, "seconds": seconds, "messages": [{"content": "Hello"}], **fields})

    def running(self):
        return [stream.name for stream in self.streams if stream.is_running]

    def finished(self):
        return [stream.name for stream in self.streams if stream.ended < inf and not stream.aborted]
