"""Seeing that a server has cut one of Hindsight's prompts, and seeing that its context has grown since.

Ollama drops the beginning of a prompt that does not fit, which is where Hindsight's instructions are, and answers 200.
The answer is passed on, as it would be with no gate. The drain then waits, so that no more writes meet the same fate.
"""

from dataclasses import asdict, dataclass, replace
from math import inf

from hsgate.core import Component
from hsgate.gpu.arbiter import Arbiter
from hsgate.gpu.context import Cut, MemoryModel, ServerKind
from hsgate.gpu.usage import ModelUsage
from hsgate.hindsight.http import Reply
from hsgate.hindsight.jobs import ModelJob, texts_of
from hsgate.model_proxy.calls import BackgroundCall, CallTable
from hsgate.model_proxy.client import ModelRequest
from hsgate.model_proxy.streams import Tokens, tokens_of
from hsgate.model_proxy.upstream import ModelServer, model_named_in
from hsgate.queue.model import Json
from hsgate.telemetry import logs

_MOST_KEPT_AT_THE_START = 32  # Ollama keeps `num_keep` tokens there, which is 4 unless a model says otherwise.
_MANY_CHARACTERS_A_TOKEN = 6
_CLEARLY_MORE = 1.25
_SECONDS_BETWEEN_LOADS = 600


def has_overflowed(tokens: Tokens, context: int) -> bool:
    """Whether the prompt and its answer cannot both have been in the context. An answer that looped is no sign."""
    return tokens.prompt >= context or (tokens.prompt + tokens.generated > context and not tokens.reached_limit)


def ollama_may_have_cut(texts: list[str], tokens: Tokens, context: int) -> bool:
    """Ollama counts only what it has kept. That is half of its context, or else the first and the latest messages."""
    is_half = 0 <= tokens.prompt - context // 2 <= _MOST_KEPT_AT_THE_START
    return is_half or (len(texts) > 2 and sum(map(len, texts)) > _MANY_CHARACTERS_A_TOKEN * tokens.prompt > 0)


def memory_model_of(server: ModelServer, fields: Json) -> MemoryModel:
    options = options if isinstance(options := fields.get("options"), dict) else {}
    limit, num_ctx = fields.get("max_tokens") or fields.get("max_completion_tokens"), options.get("num_ctx")
    return MemoryModel(
        server=server.config.base_url,
        kind=server.kind or ServerKind.OTHER,
        name=model_named_in(fields),
        num_ctx=num_ctx if isinstance(num_ctx, int) else None,
        max_tokens=limit if isinstance(limit, int) else None,
    )


@dataclass(kw_only=True, eq=False)
class CutWatch(Component):
    """Is shown each answer to Hindsight's background calls, and tells the arbiter of a cut and of its end."""

    servers: dict[str, ModelServer]
    """By their base URLs."""
    calls: CallTable
    arbiter: Arbiter
    usage: ModelUsage
    _loaded_at: float = -inf

    def note_extraction(self, model: MemoryModel) -> None:
        self.usage.extraction = model
        self.arbiter.note_extraction(is_elsewhere=self.servers[model.server].config.is_elsewhere(model.name))

    def note_restart_of_hindsight(self, server: ModelServer, probe: Json) -> None:
        cut, model = self.arbiter.state.cut, memory_model_of(server, probe)
        if cut and (cut.name, cut.num_ctx) != (model.name, model.num_ctx):
            self.arbiter.note_cut(None)

    async def examine(self, call: BackgroundCall, reply: Reply) -> None:
        try:
            await self._examine(call, reply)
        except Exception as error:
            logs.crash("request_error", error)

    async def _examine(self, call: BackgroundCall, reply: Reply) -> None:
        fields, server = await call.server.client.fields_of(call.request.body), call.server
        model = await self._with_its_context(memory_model_of(server, fields))
        if call.job is ModelJob.RETAIN:
            self.note_extraction(model)
        if not (reply.ok and model.context):
            return
        texts, tokens = texts_of(fields), tokens_of(reply.body)
        is_in_doubt = model.kind is ServerKind.OLLAMA and ollama_may_have_cut(texts, tokens, model.context)
        if has_overflowed(tokens, model.context) or (is_in_doubt and await self._is_longer(model, texts, tokens)):
            logs.warn("model_prompt_cut", job=call.job, context=model.context)
            self.arbiter.note_cut(Cut(at=self.clock.seconds(), **asdict(model)))

    async def see_if_the_context_has_grown(self) -> None:
        """Ollama shows a context only for a loaded model, and a person may have loaded it with their own."""
        if not (cut := self.arbiter.state.cut):
            return
        server = self.servers[cut.server]
        if cut.kind is ServerKind.OLLAMA:
            loaded = await server.loaded_model(cut.name)
            is_unchanged = loaded is not None and loaded.context == cut.context
            if is_unchanged or self.clock.seconds() < self._loaded_at + _SECONDS_BETWEEN_LOADS:
                return
            self._loaded_at = self.clock.seconds()
            if not await self._ask_ollama(cut, []):  # With no messages, it only loads the model.
                return
        await self._with_its_context(cut)

    async def _with_its_context(self, model: MemoryModel) -> MemoryModel:
        loaded = await self.servers[model.server].loaded_model(model.name)
        context, cut = loaded.context if loaded else None, self.arbiter.state.cut
        if cut and (cut.server, cut.name) == (model.server, model.name) and (context or 0) > (cut.context or 0):
            logs.info("model_context_grown", context=context)
            self.arbiter.note_cut(None)
        return replace(model, context=context)

    async def _is_longer(self, model: MemoryModel, texts: list[str], counted: Tokens) -> bool:
        """Whether a prompt is longer than was counted. Told not to cut it, Ollama refuses it or counts it all."""
        reply = await self._ask_ollama(model, [{"role": "user", "content": "\n".join(texts)}])
        if reply is None:
            return False
        is_refused = reply.status == 400 and b"context" in reply.body
        return is_refused or tokens_of(reply.body).prompt > _CLEARLY_MORE * counted.prompt

    async def _ask_ollama(self, model: MemoryModel, messages: list[Json]) -> Reply | None:
        server, options = self.servers[model.server], {"num_ctx": model.num_ctx} if model.num_ctx else {}
        fields = {"model": model.name, "messages": messages, "stream": False, "truncate": False}
        request = ModelRequest(b"POST", b"/api/chat", server.headers)
        asking = self.calls.make_own_call(server, request.with_json(fields | {"options": options | {"num_predict": 1}}))
        return (await asking).reply
