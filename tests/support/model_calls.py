"""The fake Hindsight's calls through the model proxy, with its permits, worker slots, timeouts and retries."""

from collections import Counter, defaultdict
from contextlib import suppress
from math import inf

from twisted.internet.defer import Deferred, DeferredLock, DeferredSemaphore, TimeoutError, gatherResults, succeed

from tests.support.fake_hindsight import facts_in
from tests.support.fake_llama_cpp import GPU, FakeLlamaCpp
from tests.support.harness import Response

WORKER_SLOTS, RETAIN_SECONDS, REFLECT_SECONDS = 10, 3600, 300
CONSOLIDATION = ["You keep a long-term memory. New facts arrive.", "Existing observations"]
REFRESH = ['You are a reflection agent.\n## Additional Context\nYou are writing a document called "Bees".', "Who?"]
SHORTENING = ["Rewrite the user's text so it fits within the requested token budget.", "Bees."]
REFLECT = ["You are a reflection agent.", "Who?"]


def extraction(text, date=None, chunk=1):
    when = "Unknown" if date in (None, "unset") else f"Monday ({date})"
    head = f"Extract facts from the following chunk.\n\nChunk: {chunk}/9\nEvent Date: {when}\nContext: none"
    return ["Extract SIGNIFICANT facts from text.", f"{head}\n\nContent:\n{text}"]


class ModelCalls:
    """Each retain and consolidation first makes its model calls, and fails as Hindsight would if one does."""

    def __init__(
        self, model, seconds=10, *, permits=32, provider="openai", prefix="/hindsight", timeout=1800, tries=4, **fields
    ):
        self._model, self._h, self._provider, self._prefix = model, model.h, provider, prefix
        self._permits, self._slots = DeferredSemaphore(permits), DeferredSemaphore(WORKER_SLOTS)
        self._consolidating = defaultdict(DeferredLock)
        self.seconds, self.fields, self.timeout, self._tries = seconds, fields, timeout, tries
        self.unfinished = self.timeouts = 0
        self.failures = []
        """The calls that Hindsight would have taken to its next provider, and the operations that ran out of time."""
        self.held_past_their_timeout = []
        """The calls that stated their timeout, and were not running at the model server when it came."""
        self.exported_at = None
        self.ahead_of_reflects = 0
        """How many calls were already waiting for one of Hindsight's permits, when a reflect asked for one."""
        self._h.hindsight.before_work, self._h.hindsight.open_requests = self._begin, Counter()
        for bank in "bc":
            pages, path = self._h.wire.pages, f"/v1/default/banks/{bank}"
            pages[f"{path}/reflect"] = lambda _: self.reflect()
            pages[f"{path}/transfer/export"] = lambda _, bank=bank: self._export(bank)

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
        headers = {"X-Stainless-Lang": "python", "X-Stainless-Read-Timeout": self.timeout, "Authorization": key}
        headers = {"Authorization": key} if self._provider == "silent" else headers  # It states no timeout.
        return self._model.ask(f"{self._prefix}/v1/chat/completions", body, headers)

    def refresh(self, bank="b"):
        """A refresh of two marked calls, and then the unmarked one that shortens its page."""

        async def refresh():
            op = self._h.hindsight.start(bank, "refresh_mental_model", inf)
            for number, texts in enumerate((REFRESH, REFRESH, SHORTENING)):
                await self._call(texts, "refresh", number=f"{op.id} {number}")
            self._end(op, op.created + REFLECT_SECONDS)

        return Deferred.fromCoroutine(self._in_a_slot(refresh()))

    def reflect(self):
        async def reflect():
            self._h.hindsight.open_requests["reflect"] += 1
            statuses = [await self._call(REFLECT, "reflect", seconds=1) for _ in range(2)]
            self._h.hindsight.open_requests["reflect"] -= 1
            return Response(200 if statuses == [200, 200] else 500, {"text": "An answer."})

        return Deferred.fromCoroutine(reflect())

    async def _in_a_slot(self, work):
        async with self._slots:
            return await work

    def _export(self, bank):
        def run():
            self.exported_at = self._h.now
            self._end(op)

        op = self._h.hindsight.start(bank, "export_bank", inf)
        op.needs_a_slot = True
        self._slots.run(run)
        return succeed(Response(202, {}))

    async def _call(self, texts, name, **fields):
        """The status of a call's last try, or None if that had no answer."""
        h = self._h
        for backoff in (1, 2, 4, 0)[-self._tries :]:
            self.ahead_of_reflects += len(self._permits.waiting) * (name == "reflect")
            async with self._permits:
                reply = None if h.life.dead or not h.gate.running else await self._try(texts, name, fields)
            if (status := reply and reply.status) == 200:
                return status
            await h.sleep(backoff)
        self.failures.append((name, status, h.now))
        return status

    async def _try(self, texts, name, fields):
        answer = self.send(texts, name, **fields)
        with suppress(TimeoutError):
            await answer.when_ready.addTimeout(self.timeout, self._h.clock)
        self.timeouts += not answer.ready()
        is_running = {name, "background"} & set(self._model.running())  # The fake llama.cpp knows no call's name.
        if not answer.ready() and self._provider == "openai" and not is_running:
            self.held_past_their_timeout.append((name, self._h.now))
        return answer() if answer.ready() else answer.leave()

    def _begin(self, op):
        if op.kind in ("batch_retain", "retain", "consolidation") and not op.forgotten:
            seconds, op.due = op.due - op.created, inf
            self.unfinished += 1
            self._h.clock.callLater(0, lambda: Deferred.fromCoroutine(self._work(op, seconds)))

    async def _work(self, op, then):
        if op.body:
            await self._in_a_slot(self._extract(op))
            self._end(op, op.created + RETAIN_SECONDS, then)
        else:
            async with self._consolidating[op.bank]:  # A bank's consolidations run one after another.
                await self._in_a_slot(self._consolidate(op))
                self._end(op, then=then)
                await self._h.sleep(then)
                self._h.hindsight.advance()
        self.unfinished -= 1

    def _end(self, op, limit=inf, then=0):
        if self._h.now > limit:
            self.failures.append((op.kind, "out of time", self._h.now))
        op.due = self._h.now + then
        self._h.hindsight.advance()

    def seconds_to_extract(self, item):
        """The length of each call."""
        return [self.seconds] * facts_in(item["content"])

    def seconds_to_consolidate(self):
        return [self.seconds]

    async def _extract(self, op):
        async def call(item, number, seconds):
            texts = extraction(item["content"][:99], item.get("timestamp"), number)
            if (status := await self._call(texts, "retain", seconds=seconds)) != 200:
                op.failed_calls[item.get("document_id")] = status

        calls = [call(item, *chunk) for item in op.body["items"] for chunk in enumerate(self.seconds_to_extract(item))]
        await gatherResults(list(map(Deferred.fromCoroutine, calls)))

    async def _consolidate(self, op):
        facts = self._h.hindsight.unconsolidated
        for number, seconds in enumerate(self.seconds_to_consolidate() if facts[op.bank] else ()):
            if op.child_cancelled_at or op.forgotten:
                return
            texts = [CONSOLIDATION[0], f"{op.bank} {facts[op.bank]} {number}"]
            if (status := await self._call(texts, "consolidation", seconds=seconds)) != 200:
                op.failed_calls[None] = status
                return
