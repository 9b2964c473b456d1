"""llama.cpp on the fake clock, with its slots and its cache of prompts. A token is one character.

It generates for several calls at once at the speeds in `curve`, and notices an abort only after a whole prompt.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import inf

from twisted.internet.defer import CancelledError, Deferred, succeed
from twisted.internet.error import ConnectionLost
from twisted.python.failure import Failure
from twisted.web.client import ResponseDone
from twisted.web.http_headers import Headers
from twisted.web.iweb import UNKNOWN_LENGTH

from tests.support.fake_model import OPENING, FakeModel, answer_to, cached_part, completion, rendered
from tests.support.harness import Response

GPU = {1: 28, 2: 51, 4: 93, 8: 158, 16: 170}
"""Tokens a second by calls at once. Up to 8 these are llama.cpp's published figures for a 7B model."""
CPU = {1: 17, 2: 18, 4: 21, 8: 21, 16: 21}
_SERVER = {"server": ["llama.cpp"]}
_MOST_CHECKPOINTS = 32


@dataclass(eq=False)
class Slot:
    held: str = ""
    checkpoints: list = field(default_factory=list)
    is_busy: bool = False
    life: object = None
    """The run of the gate that has made the slot busy."""


class FakeLlamaCpp(FakeModel):
    """A chat request gives the `answer` that is to be generated, or says that it `fails`."""

    def __init__(self, h, curve=GPU, slots=4, seconds_a_token=0.001, overhead=0.01, *, is_hybrid=False, **rest):
        """If it `is_hybrid`, it can go back only to a checkpoint, as with a sliding window too."""
        super().__init__(h, **rest)
        self.is_hybrid, self.context, self.most_checkpoints = is_hybrid, 50_000, 0
        self._curve, self._seconds_a_token, self._overhead = curve, seconds_a_token, overhead
        self.slots = [Slot() for _ in range(slots)]
        self.prefills = self.keeps_its_grammar = self.keeps_prompts = self.takes_drafts = True
        self.room_for = inf
        """How many calls its shared cache has room for. Those that find no idle slot wait for one."""
        self.evaluated = self.generated = self.most_at_once = 0
        self.batches, self.saved = [], []
        """The seconds of each batch, and the prompts that were saved for being cut by half or more."""
        for path, answer in {
            "/v1/models": lambda _: {"data": []},
            "/props?": lambda _: {
                "total_slots": slots,
                "default_generation_settings": {"n_ctx": self.context},
                "model_path": "hybrid" if self.is_hybrid else "plain",
            },
            "/apply-template": lambda request: {"prompt": self._rendered(request)},
            "/tokenize": self._tokenize,
        }.items():
            self._serve(path, lambda request, answer=answer: succeed(Response(200, answer(request), _SERVER)))
        self._serve("/completion", lambda request: Deferred.fromCoroutine(self._complete(request)))

    def _tokenize(self, request):
        tokens = [{"id": ord(each), "piece": each} for each in request["content"]]
        return {"tokens": tokens if request.get("with_pieces") else [each["id"] for each in tokens]}

    def running(self):
        return [*super().running(), *("background" for slot in self.slots if self._is_busy(slot))]

    def _is_busy(self, slot):
        """A call ends with the gate that has made it."""
        return slot.is_busy and not slot.life.dead

    def _rendered(self, request):
        *others, last = messages = request["messages"]
        if last.get("role") == "assistant" and self.prefills:
            return rendered(others) + last["content"]
        return rendered(messages)

    def _answer(self, request):
        if "seconds" in request and "answer" not in request:
            for slot in () if self.keeps_prompts else self.slots:
                slot.held = ""
            return super()._answer(request)
        if request.get("fails") or sum(map(self._is_busy, self.slots)) >= self.room_for:
            return self.h.sleep(0.1).addCallback(lambda _: Response(500, {"error": "Context size has been exceeded."}))
        if len(self._rendered(request)) >= self.context:
            return succeed(Response(400, {"error": {"type": "exceed_context_size_error"}}))
        if request["messages"][-1].get("role") == "assistant" and not self.takes_drafts:
            return succeed(Response(400, {"error": {"message": "Failed to initialize samplers"}}))
        if not request.get("stream"):
            return Deferred.fromCoroutine(self._chat(request, lambda _: None)).addCallback(partial(Response, 200))
        return succeed(_Stream(lambda send: self._chat(request, send), self.h.life))

    def _free(self, slot, life):
        slot.is_busy &= slot.life is not life

    async def _complete(self, request):
        life = self.h.life
        slot, cached = await self._evaluate("".join(map(chr, request["prompt"])))
        self._free(slot, life)
        return Response(200, {"timings": {"cache_n": cached}})

    async def _evaluate(self, prompt, last_message_at=0):
        """It takes the idle slot that has most of the prompt, or else the emptiest."""

        def shared(slot):
            return cached_part(slot.held, prompt)

        life = self.h.life
        while not (idle := [each for each in self.slots if not self._is_busy(each)]):
            await self.h.sleep(0.1)
        slot = max(idle, key=lambda each: (shared(each) * (shared(each) > len(prompt) / 10), -len(each.held)))
        if (cached := shared(slot)) < len(slot.held) / 2:
            self.saved.append(slot.held)
        if self.is_hybrid:
            cached = self._go_back_to_a_checkpoint(slot, cached, [last_message_at, len(prompt) - 4])
        slot.held, slot.is_busy, slot.life = prompt, True, life
        self.evaluated += len(prompt) - cached
        self.batches.append(self._overhead + (len(prompt) - cached) * self._seconds_a_token)
        try:
            await self.h.sleep(self.batches[-1])
        except CancelledError:
            self._free(slot, life)
            raise
        return slot, cached

    def _go_back_to_a_checkpoint(self, slot, shared, new):
        kept = [each for each in slot.checkpoints if each <= shared]
        cached = shared if shared == len(slot.held) else max(kept, default=0)
        kept = kept if len(kept) < _MOST_CHECKPOINTS else kept[:1]
        slot.checkpoints = sorted({*kept, *(at for at in new if at >= cached and at > 0)})
        self.most_checkpoints = max(self.most_checkpoints, len(slot.checkpoints))
        return cached

    async def _chat(self, request, send):
        prompt, life = self._rendered(request), self.h.life
        draft = prompt.rpartition(OPENING)[2]
        whole = answer_to(request)[len(draft) if self.keeps_its_grammar else 0 :]
        text = whole[: request.get("max_tokens")]
        slot, cached = await self._evaluate(prompt, len(rendered(request["messages"][:-1])) - len(OPENING))
        try:
            send({"prompt_progress": {"cache": cached}})
            for start in range(0, len(text), 10):
                piece, at_once = text[start : start + 10], max(sum(map(self._is_busy, self.slots)), 1)
                self.most_at_once = max(self.most_at_once, at_once)
                speed = self._curve[min(level for level in self._curve if level >= at_once)]
                await self.h.sleep(len(piece) * at_once / speed)
                slot.held, self.generated = slot.held + piece, self.generated + len(piece)
                send({"choices": [{"index": 0, "delta": {"content": piece}}]})
        finally:
            self._free(slot, life)
        details = {"cached_tokens": cached}
        answer = completion(text, len(prompt), is_whole=text == whole, prompt_tokens_details=details)
        send(answer | {"choices": [{"index": 0, "finish_reason": answer["choices"][0]["finish_reason"]}]})
        return answer


class _Stream:
    version, code, phrase, length = (b"HTTP", 1, 1), 200, b"OK", UNKNOWN_LENGTH

    def __init__(self, produce, life):
        self._life, self._produce, self.headers = life, produce, Headers({"content-type": ["text/event-stream"]})

    def deliverBody(self, protocol):
        async def run():
            ending = ConnectionLost()
            with suppress(CancelledError):
                await self._produce(send)
                ending = ResponseDone()
            if not self._life.dead:
                protocol.connectionLost(Failure(ending))

        def send(event):
            if self._life.dead:
                raise CancelledError
            protocol.dataReceived(b"data: %b\n\n" % json.dumps(event).encode())

        protocol.makeConnection(self)
        self._running = Deferred.fromCoroutine(run())

    def stopProducing(self):
        self._running.cancel()
