"""The fake Hindsight's calls through the model proxy, with its permits, worker slots, timeouts and retries."""

from contextlib import suppress
from math import inf

from twisted.internet.defer import Deferred, DeferredSemaphore, TimeoutError, gatherResults, succeed

from tests.support.fake_hindsight import facts_in
from tests.support.fake_llama_cpp import GPU, FakeLlamaCpp
from tests.support.harness import Response

TIMEOUT, TRIES, WORKER_SLOTS = 120, 4, 10
CONSOLIDATION = ["You keep a long-term memory. New facts arrive.", "Existing observations"]
REFRESH = ['You are a reflection agent.\n## Additional Context\nYou are writing a document called "Bees".', "Who?"]
REFLECT = ["You are a reflection agent.", "Who?"]


def extraction(text, date=None, chunk=1):
    when = "Unknown" if date in (None, "unset") else f"Monday ({date})"
    head = f"Extract facts from the following chunk.\n\nChunk: {chunk}/9\nEvent Date: {when}\nContext: none"
    return ["Give each fact a fact_type.", f"{head}\n\nContent:\n{text}"]


class ModelCalls:
    """Each retain and consolidation first makes its model calls, and fails as Hindsight would if one does."""

    def __init__(self, model, seconds=10, *, permits=32, provider="openai", prefix="/hindsight", **fields):
        self._model, self._h, self._provider, self._prefix = model, model.h, provider, prefix
        self._permits, self._slots = DeferredSemaphore(permits), DeferredSemaphore(WORKER_SLOTS)
        self.seconds, self.fields = seconds, fields
        self.unfinished = self.longest_connection = 0
        self.exported_at = None
        self._h.hindsight.before_work = self._begin
        for bank in "bc":
            pages, path = self._h.wire.pages, f"/v1/default/banks/{bank}"
            pages[f"{path}/reflect"] = lambda _: Deferred.fromCoroutine(self._reflect())
            pages[f"{path}/transfer/export"] = self._export

    @property
    def longest_call(self):
        """On llama.cpp, a call is slower beside others."""
        return self.seconds * (1.5 if isinstance(self._model, FakeLlamaCpp) else 1)

    def send(self, texts, name="call", key="k", **fields):
        """One try of a call, as `Harness.begin`."""
        body = {"name": name, "seconds": self.seconds, "model": "memory:latest"} | self.fields | fields
        if isinstance(self._model, FakeLlamaCpp) and name != "reflect":
            body.setdefault("answer", "a" * int(body["seconds"] * GPU[1]))
        body["messages"] = [
            {"role": role, "content": text} for role, text in zip(("system", "user"), texts, strict=True)
        ]
        if self._provider == "ollama":
            return self._model.ask(f"{self._prefix}/api/chat", body | {"options": {"num_batch": 512}})
        headers = {"X-Stainless-Lang": "python", "X-Stainless-Read-Timeout": TIMEOUT, "Authorization": key}
        return self._model.ask(f"{self._prefix}/v1/chat/completions", body, headers)

    def refresh(self):
        return Deferred.fromCoroutine(self._in_a_slot(self._call(REFRESH, f"refresh {self._slots.tokens}")))

    async def _in_a_slot(self, work):
        async with self._slots:
            return await work

    async def _reflect(self):
        statuses = [(await self._call(REFLECT, "reflect", seconds=1))[0] for _ in range(2)]
        return Response(200 if statuses == [200, 200] else 500, {"text": "An answer."})

    def _export(self, _):
        self._slots.run(lambda: setattr(self, "exported_at", self._h.now))
        return succeed(Response(202, {}))

    async def _call(self, texts, name, **fields):
        """The status of a call's last try, or None if that had no answer, and the seconds for which it is deferred."""
        h, is_own_client = self._h, self._provider == "openai"
        for backoff in (1, 2, 4, 0):
            async with self._permits:
                reply = None if h.life.dead or not h.gate.running else await self._try(texts, name, fields)
            status = reply and reply.status
            if status == 429 and is_own_client and h.hindsight.version != "0.8.6":
                return status, int(reply.headers["retry-after"])
            if status == 200 or (status == 403 and is_own_client):
                break
            await h.sleep(backoff)
        return status, 0

    async def _try(self, texts, name, fields):
        began, answer = self._h.now, self.send(texts, name, **fields)
        with suppress(TimeoutError):
            await answer.when_ready.addTimeout(TIMEOUT, self._h.clock)
        self.longest_connection = max(self.longest_connection, self._h.now - began)
        return answer() if answer.ready() else answer.leave()

    def _begin(self, op):
        if op.kind != "file_convert_retain" and not op.forgotten:
            seconds, op.due = op.due - op.created, inf
            self.unfinished += 1
            self._h.clock.callLater(0, lambda: Deferred.fromCoroutine(self._work(op, seconds)))

    async def _work(self, op, then):
        await (self._in_a_slot(self._extract(op)) if op.body else self._consolidate(op))
        op.due = self._h.now + then
        self.unfinished -= 1
        self._h.hindsight.advance()

    def seconds_to_extract(self, item):
        """The length of each call."""
        return [self.seconds] * facts_in(item["content"])

    def seconds_to_consolidate(self):
        return [self.seconds]

    async def _extract(self, op):
        async def call(item, number, seconds):
            texts = extraction(item["content"][:99], item.get("timestamp"), number)
            if (status := (await self._call(texts, "retain", seconds=seconds))[0]) != 200:
                op.failed_calls[item.get("document_id")] = status

        calls = [call(item, *chunk) for item in op.body["items"] for chunk in enumerate(self.seconds_to_extract(item))]
        await gatherResults(list(map(Deferred.fromCoroutine, calls)))

    async def _consolidate(self, op):
        left = self.seconds_to_consolidate()
        facts = self._h.hindsight.unconsolidated
        while left and facts[op.bank] and not (op.child_cancelled_at or op.forgotten):
            texts = [CONSOLIDATION[0], f"{op.bank} {facts[op.bank]} {len(left)}"]
            status, deferred = await self._in_a_slot(self._call(texts, "consolidation", seconds=left[0]))
            if status == 200:
                left.pop(0)
            elif deferred:
                op.retry_at = self._h.now + deferred
                await self._h.sleep(deferred)
                op.retry_at = None
            else:
                op.failed_calls[None] = status
                return
