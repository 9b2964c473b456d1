"""One model server: what is known of it, and how a background call is best made there."""

import re
from dataclasses import dataclass, field
from functools import partial
from math import inf

from cachetools import LRUCache
from twisted.web.http_headers import Headers

from hsgate.config.settings import ModelSettings
from hsgate.core import Component
from hsgate.gpu import servers
from hsgate.gpu.clients import Incident
from hsgate.gpu.context import MOST_ANSWER_TOKENS, ServerKind
from hsgate.gpu.servers import LoadedModel
from hsgate.gpu.usage import ModelUsage
from hsgate.hindsight.http import Reply, Unavailable
from hsgate.model_proxy import streams
from hsgate.model_proxy.client import ModelClient, ModelRequest, OnEvent
from hsgate.model_proxy.concurrency import Concurrency
from hsgate.model_proxy.llama_cpp import Attempt, LlamaCpp
from hsgate.model_proxy.paths import is_ollamas_own
from hsgate.queue.model import Json
from hsgate.telemetry import logs

_LOOK_SECONDS = 10
_RETRY_WHILE_DOWN_SECONDS = 2
_LONGEST_FAILING_TRY = 25  # Seconds. A try makes two connections, each of which may take 10 s to fail.
_MOST_MODELS = 8
_NAMES_THE_STREAM = re.compile(rb"\bstream")
_NOTICE_AN_ABORT = (ServerKind.OLLAMA, ServerKind.VLLM, ServerKind.SGLANG)
_REPORT_PROGRESS = (ServerKind.LLAMA_CPP, ServerKind.LLAMA_SWAP)


@dataclass(kw_only=True, eq=False)
class ModelServer(Component):
    """The runner makes its calls through this. Before each, it asks the server what it has loaded."""

    config: ModelSettings
    client: ModelClient
    usage: ModelUsage
    kind: ServerKind | None = None
    headers: Headers = field(default_factory=Headers)
    """Those of the last background call, whose key the gate's own questions use."""
    concurrency: Concurrency = field(default_factory=Concurrency)
    down_since: float = inf
    down_until: float = -inf
    """When to try it again."""
    _is_identified: bool = False
    _llama_cpp: LRUCache[LoadedModel, LlamaCpp] = field(default_factory=lambda: LRUCache(_MOST_MODELS))
    """What has been learnt of each model's cache and template. A router has several."""
    _last_llama_cpp: LlamaCpp | None = None
    _was_away: bool = False

    async def loaded_model(self, name: str | None, headers: Headers | None = None) -> LoadedModel | None:
        get, loaded = partial(self._get, headers or self.headers), None
        try:
            if not self._is_identified:
                self.kind = await servers.kind_of(get)
            loaded = await servers.loaded_model(self.kind, get, name)
        except Unavailable as failure:
            if failure.never_sent:
                self._is_identified = False
                return None
            self.kind = self.kind or ServerKind.OTHER
        self._is_identified = loaded is not None or self.kind is ServerKind.OTHER
        return loaded

    def note_down(self, *, is_down: bool) -> None:
        now = self.clock.seconds()
        if is_down != (self.down_since < inf):
            logs.warn("model_down") if is_down else logs.info("model_up")
        self.down_since = min(self.down_since, now) if is_down else inf
        self.down_until = now + _RETRY_WHILE_DOWN_SECONDS if is_down else -inf
        if is_down:  # It may come back with other flags, or as another server.
            self._is_identified = False
            self._llama_cpp.clear()

    def note_other_use(self) -> None:
        """Note a request that is no background work, and so may push background prompts out of the cache."""
        for llama_cpp in self._llama_cpp.values():
            llama_cpp.note_other_use()

    async def see_if_it_is_back(self) -> None:
        """After people have found nothing listening, keep status true even while nobody tries again."""
        clients = self.usage.clients
        if Incident.CHAT_FAILED not in clients.incidents:
            return
        try:
            await self._get(self.headers, "/v1/models")
        except Unavailable:
            self._was_away = True
            clients.note_incident(Incident.CHAT_FAILED, self.clock.seconds(), times=0)
        else:
            if self._was_away:
                self._was_away = False
                clients.note_resolved(Incident.CHAT_FAILED)

    @property
    def seen_down_until(self) -> float:
        """When the next try will have failed if the server is still down. A try that lasts longer is being answered."""
        return self.down_until + _LONGEST_FAILING_TRY

    @property
    def most_at_once(self) -> int:
        return self.config.parallel or self.concurrency.limit

    @property
    def aborts_are_cheap(self) -> bool:
        return self._last_llama_cpp is not None and self._last_llama_cpp.aborts_are_cheap

    def seconds_to_warm_a_slot(self, cached_tokens: int) -> float:
        """What evaluating those tokens again would take. It is known only where prompts go in slices."""
        return cached_tokens * self._last_llama_cpp.sizer.seconds_a_token if self._last_llama_cpp else 0

    async def answer(self, attempt: Attempt) -> Reply:
        """Make a call. Cancelling this closes the connection."""
        fields, generate = await self.client.fields_of(attempt.request.body), partial(self._generate, attempt)
        if attempt.is_warm_up:
            self.note_other_use()
            return await generate(fields, 0, lambda _: None)
        self.headers = attempt.request.headers
        loaded = await self.loaded_model(model_named_in(fields))
        if not (loaded and self.kind is ServerKind.LLAMA_CPP):
            self._last_llama_cpp = None
            return await generate(fields, 0, lambda _: None)
        if loaded not in self._llama_cpp:
            self._llama_cpp[loaded] = LlamaCpp(self.core, client=self.client, context_tokens=loaded.context or inf)
            self.concurrency = Concurrency((loaded.slots or 1) - 1)  # One slot is left to people.
        self._last_llama_cpp = self._llama_cpp[loaded]
        return await self._last_llama_cpp.answer(attempt, fields, generate)

    async def _generate(self, attempt: Attempt, fields: Json, drafted: int, on_event: OnEvent) -> Reply:
        request, is_bounded = attempt.request, attempt.is_bounded
        most_tokens = MOST_ANSWER_TOKENS + len(request.body) // 4 - drafted
        streamed = streams.as_stream(request.uri, fields, with_progress=self.kind in _REPORT_PROGRESS)
        if streamed and self.kind not in _NOTICE_AN_ABORT:
            assembly = streams.Assembly(streamed[0], most_tokens if is_bounded else None)
            reply = await self.client.ask(request.with_json(streamed[1]), None, assembly, on_event)
            if assembly.has_looped:
                logs.warn("model_looped", tokens=most_tokens)
            if reply.ok or drafted or assembly.has_begun or not _NAMES_THE_STREAM.search(reply.body):
                return reply

        # An answer that is not streamed shows nothing until its end, so it gets a second more for each token.
        bounded = _bounded(fields, request.uri, most_tokens, self.kind) if is_bounded and fields else fields
        silence = self.settings().proxy_timeout_seconds + (0 if fields.get("stream") else most_tokens)
        reply = await self.client.ask(request if bounded == fields else request.with_json(bounded), silence)
        if is_bounded and streams.tokens_of(reply.body).generated >= most_tokens:
            logs.warn("model_looped", tokens=most_tokens)
        return reply

    async def _get(self, headers: Headers, path: str) -> Reply:
        return await self.client.ask(ModelRequest(b"GET", path.encode(), headers), _LOOK_SECONDS)


def model_named_in(request: Json) -> str | None:
    return name if isinstance(name := request.get("model"), str) else None


def _bounded(request: Json, uri: bytes, most: int, server: ServerKind | None) -> Json:
    """A request with its limit on tokens lowered. Only Ollama gets a new one: vLLM refuses any beyond its context."""

    def lowered(limit: object) -> int:
        return limit if isinstance(limit, int) and 0 < limit < most else most

    if is_ollamas_own(uri):
        options = request.get("options") or {}
        return request | {"options": options | {"num_predict": lowered(options.get("num_predict"))}}
    names = request.keys() & {"max_tokens", "max_completion_tokens"} | (
        {"max_tokens"} if server is ServerKind.OLLAMA else set()
    )
    return request | {name: lowered(request.get(name)) for name in names}
