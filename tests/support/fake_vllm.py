"""vLLM on the fake clock. It caches every prompt, does not say so, and refuses a `max_tokens` that does not fit."""

from twisted.internet.defer import Deferred, succeed

from tests.support.fake_model import TOKENS_A_SECOND, FakeModel, answer_to, cached_part, completion, rendered
from tests.support.harness import Response


class FakeVllm(FakeModel):
    def __init__(self, h, context=32768, *, caches=True, **rest):
        super().__init__(h, **rest)
        self.context, self.evaluated, self._caches, self._held = context, 0, caches, [""]
        listed = {"data": [{"id": "m", "owned_by": "vllm", "max_model_len": context}]}
        self._serve("/v1/models", lambda _: succeed(Response(200, listed)))

    def _answer(self, request):
        return Deferred.fromCoroutine(self._chat(request))

    async def _chat(self, request):
        prompt, whole = rendered(request["messages"]), answer_to(request)
        if len(prompt) + request.get("max_tokens", 1) > self.context:
            return Response(400, {"error": {"message": "max_tokens cannot be greater than max_model_len"}})
        text, new = whole[: request.get("max_tokens")], len(prompt) - max(cached_part(x, prompt) for x in self._held)
        self.evaluated += new
        self._held += [prompt + text] * self._caches
        await self.h.sleep(new / 1000 + len(text) / TOKENS_A_SECOND)
        return Response(200, completion(text, len(prompt), is_whole=text == whole, prompt_tokens_details=None))
