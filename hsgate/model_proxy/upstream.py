"""Which kind of server the model proxy stands in front of, and how a background call is best made there."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from math import inf

from twisted.internet.defer import Deferred
from twisted.web.http_headers import Headers

from hsgate.core import Component
from hsgate.gpu.arbiter import Arbiter
from hsgate.gpu.people import Harm
from hsgate.gpu.usage import ModelUsage
from hsgate.hindsight.http import Reply, Unavailable, within
from hsgate.hindsight.jobs import ModelJob
from hsgate.model_proxy import streams
from hsgate.model_proxy.client import ModelClient, ModelRequest, OnEvent
from hsgate.model_proxy.concurrency import Concurrency
from hsgate.model_proxy.llama_cpp import Attempt, LlamaCpp
from hsgate.model_proxy.paths import is_ollamas_own
from hsgate.model_proxy.reloads import Load, LoadedModels, load_for
from hsgate.queue.model import Json
from hsgate.telemetry import logs

_MOST_TOKENS = 16_384  # Beyond the prompt's own number.
_LOOK_SECONDS = 10
_NAMES_THE_STREAM = re.compile(rb"\bstream")


class Server(Enum):
    LLAMA_CPP = auto()
    OLLAMA = auto()
    VLLM_OR_SGLANG = auto()
    OTHER = auto()


@dataclass(kw_only=True, eq=False)
class ModelServer(Component):
    client: ModelClient
    arbiter: Arbiter
    usage: ModelUsage
    parallel: int | None
    """The user's own limit on calls at once."""
    kind: Server | None = None
    """None until it has been asked, and again once it has been down."""
    models: LoadedModels = field(default_factory=LoadedModels)
    concurrency: Concurrency = field(default_factory=Concurrency)
    llama_cpp: LlamaCpp | None = None
    _was_away: bool = False
    _headers: Headers = field(default_factory=Headers)

    async def identify(self, headers: Headers) -> None:
        """Find out which server it is, with a call's key. Raises `Unavailable` only if nothing listens."""
        self._headers, kind = headers, Server.OTHER
        self.concurrency, self.llama_cpp = Concurrency(), None
        try:
            listed = await self._get(b"/v1/models")
            if is_llama_cpp(listed.headers):
                kind = Server.LLAMA_CPP
                self._use_llama_cpp((await self._get(b"/props")).json())
            elif re.search(rb'"owned_by":\s*"(vllm|sglang)"', listed.body):
                kind = Server.VLLM_OR_SGLANG
            elif await self._list_loaded_models():
                kind = Server.OLLAMA
        except Unavailable as failure:
            if failure.never_sent:
                raise
        self.kind = kind
        self._note_models()

    def _use_llama_cpp(self, properties: Json) -> None:
        context = (properties.get("default_generation_settings") or {}).get("n_ctx") or inf
        self.llama_cpp = LlamaCpp(self.core, client=self.client, context_tokens=context)
        if slots := properties.get("total_slots"):
            self.concurrency = Concurrency(slots - 1)  # One slot is left to people.

    async def look_at_loaded_models(self) -> None:
        if self.kind is Server.OLLAMA and self.models.of_people:
            await self._list_loaded_models()
            self._note_models()

    async def see_if_it_is_back(self) -> None:
        """After people have found nothing listening, keep status true even while nobody tries again."""
        service = self.usage.service
        if Harm.CHAT_FAILED not in service.harms:
            return
        try:
            await self._get(b"/v1/models")
        except Unavailable:
            self._was_away = True
            service.note_harm(Harm.CHAT_FAILED, self.clock.seconds(), times=0)
        else:
            if self._was_away:
                self._was_away = False
                service.note_mended(Harm.CHAT_FAILED)

    def note_load_of_a_person(self, load: Load) -> None:
        self.models.note_person(load)
        self._note_models()

    def note_load_of_a_job(self, job: ModelJob, load: Load) -> None:
        self.models.of_memory[job] = load
        self._note_models()

    def _note_models(self) -> None:
        self.arbiter.note_reloads(reloads=self.kind is Server.OLLAMA and self.models.memory_would_reload)

    @property
    def most_at_once(self) -> int:
        return self.parallel or self.concurrency.limit

    @property
    def aborts_are_cheap(self) -> bool:
        return self.llama_cpp is not None and self.llama_cpp.aborts_are_cheap

    def seconds_to_warm_a_slot(self, cached_tokens: int) -> float:
        """What evaluating those tokens again would take. It is known only on llama.cpp."""
        return cached_tokens * self.llama_cpp.sizer.seconds_a_token if self.llama_cpp else 0

    async def answer(self, attempt: Attempt) -> Reply:
        """Make a call. Cancelling this closes the connection."""
        fields, generate = await self.client.fields_of(attempt.request.body), partial(self._generate, attempt)
        if self.llama_cpp:
            return await self.llama_cpp.answer(attempt, fields, generate)
        if self.kind is Server.OLLAMA and (load := load_for(fields)) and fields.keys() & {"messages", "prompt"}:
            await within(self.settings().proxy_timeout_seconds, self.clock, self._load(load, attempt.request))
        reply = await generate(fields, 0, lambda _: None)
        if self.kind is Server.OTHER and is_llama_cpp(reply.headers):  # A gateway has passed its answer on.
            self.kind = Server.LLAMA_CPP
            self._use_llama_cpp({})
        return reply

    async def _generate(self, attempt: Attempt, fields: Json, drafted: int, on_event: OnEvent) -> Reply:
        request, is_bounded = attempt.request, attempt.is_bounded
        most_tokens = _MOST_TOKENS + len(request.body) // 4 - drafted
        notices_an_abort = self.kind in (Server.OLLAMA, Server.VLLM_OR_SGLANG)
        streamed = streams.as_stream(request.uri, fields, with_progress=self.kind is Server.LLAMA_CPP)
        if streamed and not notices_an_abort:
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

    async def _load(self, load: Load, call: ModelRequest) -> Reply:
        """Have Ollama load a model with an empty request. An abort would cancel the load, so it spares a person's."""

        def abort(_: object) -> None:
            if not self.models.is_needed_by_a_person(load):
                asking.cancel()

        request = call.with_json({"model": load.model, "options": load.options, "stream": False}, b"/api/generate")
        asking = Deferred.fromCoroutine(self.client.ask(request))
        loaded: Deferred[Reply] = Deferred(abort)
        asking.addBoth(lambda outcome: None if loaded.called else loaded.callback(outcome))
        return await loaded

    async def _list_loaded_models(self) -> bool:
        listed = (await self._get(b"/api/ps")).json().get("models")
        if isinstance(listed, list) and not self.arbiter.state.people.running:  # A person's model may be yet to load.
            self.models.note_loaded([each for each in listed if isinstance(each, dict) and "name" in each])
        return isinstance(listed, list)

    async def _get(self, uri: bytes) -> Reply:
        return await self.client.ask(ModelRequest(b"GET", uri, self._headers), _LOOK_SECONDS)


def is_llama_cpp(headers: Headers) -> bool:
    return headers.getRawHeaders(b"server", [b""])[0] == b"llama.cpp"


def _bounded(request: Json, uri: bytes, most: int, server: Server | None) -> Json:
    """A request with its limit on tokens lowered. Only Ollama gets a new one: vLLM refuses any beyond its context."""

    def lowered(limit: object) -> int:
        return limit if isinstance(limit, int) and 0 < limit < most else most

    if is_ollamas_own(uri):
        options = request.get("options") or {}
        return request | {"options": options | {"num_predict": lowered(options.get("num_predict"))}}
    names = request.keys() & {"max_tokens", "max_completion_tokens"} | (
        {"max_tokens"} if server is Server.OLLAMA else set()
    )
    return request | {name: lowered(request.get(name)) for name in names}
