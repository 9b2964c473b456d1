"""Model servers on the fake clock: one like llama.cpp, and one that follows the source of Ollama's scheduler."""

import json
from dataclasses import dataclass
from math import inf

from twisted.internet.defer import Deferred, fail, succeed
from twisted.internet.error import ConnectionLost, ConnectionRefusedError
from twisted.python.failure import Failure
from twisted.web.client import ResponseDone
from twisted.web.http_headers import Headers
from twisted.web.iweb import UNKNOWN_LENGTH

from tests.support.harness import Response

MODEL = {"base_url": "http://model", "timeout_seconds": 1800}
TOKENS_A_SECOND = 50
_TOKEN = b'data: {"choices": [{"index": 0, "delta": {"role": "assistant", "content": "a"}}]}\n\n'
_END = b'data: {"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 100, "completion_tokens": 2}}\n\n'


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
    def __init__(self, h):
        self.h, self.streams = h, []
        self.state = "up"
        """It may also be `off` or `loading`."""
        for path in ("/v1/chat/completions", "/api/chat", "/api/generate", "/v1/images/generations"):
            self._serve(path, self._answer)
        self._serve("/v1/models", lambda _: succeed(Response(200, {"data": []})))
        self._serve("/api/ps", lambda _: succeed(Response(404, {})))

    def _serve(self, path, answer):
        def page(headers):
            if self.state == "off":
                return fail(ConnectionRefusedError())
            if self.state == "loading":
                return succeed(Response(503, {"error": {"message": "Loading model"}}))
            return answer(json.loads(self.h.wire.last_body or "{}"))

        self.h.wire.pages[f"http://model{path}"] = page

    def _answer(self, request):
        if "seconds" not in request:
            return succeed(Response(200, {}))
        self.streams.append(stream := Stream(self, request))
        return succeed(stream)

    def ask(self, path, body, headers=None):
        return self.h.begin("POST", path, body, headers, to_model=True)

    def chat(self, seconds, name="person", path="/v1/chat/completions", **fields):
        return self.ask(path, {"name": name, "seconds": seconds, "messages": [{"content": "Hello"}], **fields})

    def running(self):
        return [stream.name for stream in self.streams if stream.is_running]

    def finished(self):
        return [stream.name for stream in self.streams if stream.ended < inf and not stream.aborted]


class FakeOllama(FakeModel):
    LOAD_SECONDS = 10

    def __init__(self, h, room=1, context=4096, keep_alive=inf):
        super().__init__(h)
        self._room, self._context, self._keep_alive = room, context, keep_alive
        self._runners, self._used_at = {}, {}
        self._loading = None
        self.loads = []
        """The models whose loads have begun."""
        self._serve("/api/ps", lambda _: succeed(Response(200, {"models": self._listed()})))

    def _listed(self):
        live = [name for name, at in self._used_at.items() if self.h.now < at + self._keep_alive]
        self._runners = {name: runner for name, runner in self._runners.items() if name in live}
        return [{"name": name, "context_length": runner[0]} for name, runner in self._runners.items()]

    def _answer(self, request):
        return Deferred.fromCoroutine(self._load_and_answer(request))

    async def _load_and_answer(self, request):
        name, options = request["model"], request.get("options", {})
        context = options.get("num_ctx", self._context)
        runner = (context, options.get("num_batch", 512 if context <= 4096 else 1024))
        self._listed()
        while self._loading:
            self._loading.append(turn := Deferred())
            await turn
        if self._runners.get(name) != runner:
            await self._load(name, runner)
        self._used_at[name] = self.h.now + request.get("seconds", 0)
        if "seconds" not in request:
            return Response(200, {"done_reason": "load"})
        self.streams.append(stream := Stream(self, request))
        most = options.get("num_predict", inf)
        tokens = min(request["seconds"] * TOKENS_A_SECOND, most)
        try:
            stream.aborted = True
            await self.h.sleep(tokens / TOKENS_A_SECOND)
            stream.aborted = False
        finally:
            stream.ended = self.h.now
        return Response(200, {"message": {"content": "a"}, "done": True, "eval_count": tokens})

    async def _load(self, name, runner):
        """It is cancelled with the request that began it."""
        self.loads.append(name)
        self._runners.pop(name, None)
        self._runners = dict(
            list(self._runners.items())[len(self._runners) + 1 - self._room :] if self._room > 1 else []
        )
        self._loading = waiting = [None]
        try:
            await self.h.sleep(self.LOAD_SECONDS)
            self._runners[name] = runner
        finally:
            self._loading = None
            for turn in waiting[1:]:
                self.h.clock.callLater(0, turn.callback, None)
