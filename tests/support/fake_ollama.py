"""Ollama on the fake clock. It loads and unloads models, caches one prompt for each, and cuts what does not fit."""

from dataclasses import dataclass
from math import inf

from twisted.internet.defer import Deferred, DeferredLock, succeed
from twisted.web.iweb import UNKNOWN_LENGTH

from tests.support.fake_model import TOKENS_A_SECOND, FakeModel, Stream, answer_to, cached_part, completion, rendered
from tests.support.harness import Response


@dataclass
class Runner:
    options: tuple
    held: str = ""
    used_at: float = inf


class FakeOllama(FakeModel):
    def __init__(self, h, room=1, context=16384, keep_alive=inf, load_seconds=10, *, keeps_half=True, **rest):
        """From 0.30 it `keeps_half` of its context of a prompt that is too long, and before that all of it."""
        super().__init__(h, **rest)
        self.context, self._room, self._keep_alive = context, room, keep_alive
        self._load_seconds, self._keeps_half = load_seconds, keeps_half
        self._runners, self._loading = {}, DeferredLock()
        self.evaluated = 0
        self.loads = []
        """The models whose loads have begun."""
        for path in ("/api/ps", "/api/tags"):
            self._serve(path, lambda _: succeed(Response(200, {"models": self._listed()})))
        self._serve("/v1/chat/completions", lambda request: self._answer(request, is_native=False))

    def restart(self, context):
        self.context, self._runners = context, {}

    def _listed(self):
        runners = self._runners.items()
        self._runners = {name: each for name, each in runners if self.h.now < each.used_at + self._keep_alive}
        return [{"name": name, "context_length": each.options[0]} for name, each in self._runners.items()]

    def _answer(self, request, *, is_native=True):
        return Deferred.fromCoroutine(self._load_and_answer(request, is_native))

    async def _load_and_answer(self, request, is_native):
        name, options = request["model"], request.get("options", {})
        name, context = name if ":" in name else f"{name}:latest", options.get("num_ctx", self.context)
        if name.endswith(":cloud"):
            return Response(200, {})
        runner = await self._loaded(name, (context, options.get("num_batch")))
        runner.used_at = self.h.now + request.get("seconds", 0)
        if not request.get("messages"):
            return Response(200, {"done_reason": "load"})
        prompt = rendered(request["messages"])
        if len(prompt) >= context:
            if request.get("truncate") is False:
                return Response(400, {"error": "the input length exceeds the context length"})
            prompt = prompt[-(context // 2 + 2 if self._keeps_half else context) :]
        new, runner.held = len(prompt) - cached_part(runner.held, prompt), prompt
        self.evaluated += new
        whole = "a" * int(request["seconds"] * TOKENS_A_SECOND) if "seconds" in request else answer_to(request)
        text = whole[: options.get("num_predict") or request.get("max_tokens")]
        await self._work(request, len(text) / TOKENS_A_SECOND + (0 if "seconds" in request else new / 1000))
        runner.held += text
        if not is_native:
            return Response(200, completion(text, len(prompt), is_whole=text == whole))
        counts = {"prompt_eval_count": len(prompt), "eval_count": len(text)}
        reason = "stop" if text == whole else "length"
        answer = Response(200, {"message": {"content": text}, "done": True, "done_reason": reason, **counts})
        answer.length = UNKNOWN_LENGTH if request.get("stream") else answer.length
        return answer

    async def _work(self, request, seconds):
        stream = Stream(self, {"name": "chat"} | request, aborted=True)
        self.streams += [stream] if seconds > 1 / TOKENS_A_SECOND else []
        try:
            await self.h.sleep(seconds)
            stream.aborted = False
        finally:
            stream.ended = self.h.now

    async def _loaded(self, name, options):
        """A load is cancelled with the request that began it."""
        self._listed()
        async with self._loading:
            if name not in self._runners or self._runners[name].options != options:
                self.loads.append(name)
                others = [pair for pair in self._runners.items() if pair[0] != name]
                self._runners = dict(others[max(len(others) + 1 - self._room, 0) :])
                await self.h.sleep(self._load_seconds)
                self._runners[name] = Runner(options)
            return self._runners[name]
