"""A model server on the fake clock, and the fake Hindsight's calls to it through the model proxy."""

import json
from dataclasses import dataclass
from math import inf

from twisted.internet.defer import succeed
from twisted.internet.error import ConnectionLost
from twisted.python.failure import Failure
from twisted.web.client import ResponseDone
from twisted.web.http_headers import Headers
from twisted.web.iweb import UNKNOWN_LENGTH

MODEL = {"base_url": "http://model"}
OWN_CLIENT = {"X-Stainless-Lang": "python"}
_EVENTS = [
    {"choices": [{"index": 0, "delta": {"role": "assistant", "content": "an "}}]},
    {"choices": [{"index": 0, "delta": {"content": "answer"}, "finish_reason": "stop"}]},
    {"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 2}},
]


@dataclass
class Stream:
    """A call at the model server, which is also its response and that response's transport."""

    server: "FakeModel"
    name: str
    began: float
    seconds: float
    ended: float = inf
    aborted: bool = False

    version, code, phrase, length = (b"HTTP", 1, 1), 200, b"OK", UNKNOWN_LENGTH

    def __post_init__(self):
        self.headers, self._life = Headers({"content-type": ["text/event-stream"]}), self.server.h.life

    def deliverBody(self, protocol):
        self._protocol = protocol
        protocol.makeConnection(self)
        self._timer = self._life.callLater(self.seconds, self._finish)

    def _finish(self):
        self.ended = self.server.h.now
        self._protocol.dataReceived(b"".join(b"data: %b\n\n" % json.dumps(event).encode() for event in _EVENTS))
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
        h.wire.pages["http://model/v1/chat/completions"] = self._answer
        h.wire.pages["http://model/v1/models"] = h.wire.pages["http://model/v1/embeddings"] = "{}"

    def _answer(self, headers):
        request = json.loads(self.h.wire.last_body)
        self.streams.append(stream := Stream(self, request["name"], self.h.now, request["seconds"]))
        return succeed(stream)

    def call(self, job, seconds, name=None, timeout=120, headers=OWN_CLIENT, **fields):
        """As `Harness.begin`. With no job, it is a person's."""
        path, stated = f"/{job}" if job else "", {"X-Stainless-Read-Timeout": timeout} if timeout else {}
        body = {"name": name or job or "person", "seconds": seconds, **fields}
        return self.h.begin("POST", f"{path}/v1/chat/completions", body, headers | stated, to_model=True)

    def running(self):
        return [stream.name for stream in self.streams if stream.is_running]


class ModelCalls:
    """Each retain and consolidation first makes its model calls in turn, and fails as Hindsight would if one does."""

    TRIES = 4

    def __init__(self, model, seconds, timeout):
        self._model, self._seconds, self._timeout = model, seconds, timeout
        self._h = model.h
        self.timed_out = self.unanswered = 0
        self._h.hindsight.before_work = self._begin

    def _begin(self, op):
        if op.kind != "file_convert_retain" and not op.forgotten:
            seconds, op.due = op.due - op.created, inf
            self.unanswered += 1
            self._h.clock.callLater(0, self._call, op, seconds, self._seconds(op), self.TRIES)

    def _call(self, op, then, seconds, tries):
        h, job = self._h, "retain" if op.body else "consolidation"
        if h.life.dead or not h.gate.running:
            return self._failed(op, then, seconds, tries)
        answer, deadline = self._model.call(job, seconds[0], op.id, self._timeout), h.now + self._timeout

        def look():
            if not answer.ready() and h.now < deadline:
                return h.clock.callLater(2, look)
            self.timed_out += not answer.ready()
            reply = answer()
            if reply is None:
                answer.leave() if not answer.ready() else None
                return self._failed(op, then, seconds, tries)
            if reply.status == 429 and not op.body:
                op.retry_at = h.now + int(reply.headers["retry-after"])
                return h.clock.callLater(op.retry_at - h.now, self._call, op, then, seconds, self.TRIES)
            assert reply.status == 200, reply
            return self._call(op, then, seconds[1:], self.TRIES) if seconds[1:] else self._end(op, then)

        return look()

    def _failed(self, op, then, seconds, tries):
        if tries > 1:
            return self._h.clock.callLater(2 ** (self.TRIES - tries), self._call, op, then, seconds, tries - 1)
        op.model_error = "Fact extraction failed: Connection error."
        return self._end(op, then)

    def _end(self, op, then):
        op.due, op.retry_at = self._h.now + then, op.retry_at if op.body else None
        self.unanswered -= 1
        self._h.hindsight.advance()
