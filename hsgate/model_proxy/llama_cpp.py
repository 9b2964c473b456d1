"""A background call on llama.cpp, where an abort need cost nothing: its prompt goes in slices, and its answer resumes.

Whatever the server does not support, or turns out not to keep, is left out, and the call goes as on any other server.

A hybrid or sliding-window model cannot go back to just any token, so the server saves checkpoints of it, two for each
request. Slices would crowd out the checkpoint after Hindsight's instructions, which every call would then evaluate
again. Such a model gets whole prompts, and a person may have to wait for one batch of them.
"""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from itertools import cycle, islice

from twisted.internet.defer import CancelledError, DeferredLock

from hsgate.core import Component
from hsgate.hindsight.http import Reply
from hsgate.model_proxy import drafts
from hsgate.model_proxy.client import ModelClient, ModelRequest, OnEvent
from hsgate.model_proxy.drafts import Draft
from hsgate.model_proxy.slices import Assumption, CachedPrompt, CachedPrompts, SliceSizer, tokens_to_evaluate_again
from hsgate.model_proxy.streams import Assembly, tokens_of
from hsgate.queue.model import Json

_CHAT = b"/v1/chat/completions"
_CHANGE_THE_CACHE = {"lora", "cache_prompt", "id_slot"}
_TRY_AGAIN_SECONDS = 3600
_TRIAL_TOKENS = 12
_MARGIN = 16  # Tokens that the server may evaluate again, though it has them.


@dataclass
class Progress:
    """What a call has achieved, across its aborts."""

    draft: Draft = field(default_factory=Draft)
    cached_tokens: int | None = None
    """How much of its prompt the server had when it first began."""


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One run of a call, until its answer or an abort."""

    request: ModelRequest
    progress: Progress
    is_bounded: bool
    gives_way: bool
    is_warm_up: bool
    on_progress: Callable[[], None]
    """Called when an abort would lose nothing of what has been done."""
    on_waste: Callable[[float], None]
    """Called with seconds that had been kept, and are lost after all."""


Generate = Callable[[Json, int, OnEvent], Awaitable[Reply]]
"""Sends a chat request, whose answer has so many tokens already."""


@dataclass(kw_only=True, eq=False)
class LlamaCpp(Component):
    """Runs background calls for one model on llama.cpp, and remembers what the server's cache holds of them.

    `ModelServer` hands it each call.
    """

    client: ModelClient
    context_tokens: float
    sizer: SliceSizer = field(default_factory=SliceSizer)
    _cached: CachedPrompts = field(default_factory=CachedPrompts)
    _feeding: DeferredLock = field(default_factory=DeferredLock)
    """One call feeds its prompt at a time. Each request clears the idle slots, and a slot is idle between slices."""
    _takes_slices: Assumption = field(default_factory=Assumption)
    _keeps_prompts: Assumption = field(default_factory=Assumption)
    _resumes: Assumption = field(default_factory=Assumption)
    _goes_back_freely: bool | None = None
    """Whether the model needs no checkpoints. None until it has been tried."""
    _refuses_drafts: bool = False
    _tried_again_at: float = 0

    @property
    def aborts_are_cheap(self) -> bool:
        return bool(self._goes_back_freely and self._takes_slices and self._keeps_prompts and self._may_resume)

    @property
    def _may_resume(self) -> bool:
        return bool(self._resumes) and not self._refuses_drafts

    def note_other_use(self) -> None:
        self._cached.note_other_use(are_kept=bool(self._keeps_prompts))

    async def answer(self, attempt: Attempt, fields: Json, generate: Generate) -> Reply:
        if self.clock.seconds() > self._tried_again_at + _TRY_AGAIN_SECONDS:
            self._tried_again_at = self.clock.seconds()
            for assumption in (self._takes_slices, self._keeps_prompts, self._resumes):
                assumption.allow_another_try()
        progress = attempt.progress
        is_worth_it = self._takes_slices and (attempt.gives_way or progress.draft)
        prompt = await self._prompt_of(attempt, fields) if is_worth_it else None
        if prompt is None:
            return await generate(fields, 0, lambda stream: attempt.on_progress() if stream.is_reading_prompt else None)
        reply = (
            await self._resume(attempt, fields, prompt, generate)
            if progress.draft and not self._refuses_drafts
            else None
        )
        if reply is None:
            attempt.on_waste(progress.draft.seconds)
            progress.draft = Draft()
            reply = await self._generate(attempt, fields, prompt, 0, generate)
        if not (reply.ok and (answer := reply.json()) and progress.cached_tokens is not None):
            return reply
        return replace(reply, body=json.dumps(drafts.as_one_call(answer, len(prompt), progress.cached_tokens)).encode())

    async def _resume(self, attempt: Attempt, fields: Json, prompt: list[int], generate: Generate) -> Reply | None:
        """The whole answer, or None if the call must start afresh."""
        draft, whole = attempt.progress.draft, None
        if tokens := await self._prompt_of(attempt, drafts.with_draft(fields, draft), draft):
            drafted, began = len(tokens) - len(prompt), self.clock.seconds()
            reply = await self._generate(attempt, drafts.with_draft(fields, draft, drafted), tokens, drafted, generate)
            whole = drafts.completed(fields, draft, reply.json()) if reply.ok else None
            self._refuses_drafts = reply.status == 400  # As Gemma's template does, which wants a fence around JSON.
            attempt.on_waste(0 if whole else self.clock.seconds() - began)
        self._resumes.note(held=whole is not None)
        return replace(reply, body=json.dumps(whole).encode()) if whole else None

    async def _prompt_of(self, attempt: Attempt, fields: Json, draft: Draft | None = None) -> list[int] | None:
        """A request's tokens. None if the server does not give them, or would refuse them, or would end the draft."""
        if not can_be_sliced(attempt.request.uri, fields):
            return None
        text = (await self._post(attempt, b"/apply-template", fields)).get("prompt")
        if not isinstance(text, str) or (draft and not draft.is_left_open_in(text)):
            return None
        asked = {"model": fields.get("model"), "content": text, "add_special": True}
        tokens: list[int] = (await self._post(attempt, b"/tokenize", asked)).get("tokens") or []
        return tokens if 0 < len(tokens) < self.context_tokens else None

    async def _generate(
        self, attempt: Attempt, fields: Json, tokens: list[int], drafted: int, generate: Generate
    ) -> Reply:
        """Feed the prompt, and then ask for the answer. An abort adds what has been generated to the draft."""
        await self._feeding.acquire()
        slot, shared = self._cached.take(tokens)
        keeps_drafts = (self._may_resume and drafts.is_resumable(fields)) or bool(drafted)
        stream: Assembly | None = None

        def on_event(assembly: Assembly) -> None:
            nonlocal stream
            if stream is None:
                stream, slot.tokens = assembly, tokens
                self._feeding.release()
            if attempt.progress.cached_tokens is None:
                attempt.progress.cached_tokens = assembly.cached_tokens
            if self._keeps_prompts and not assembly.is_reading_prompt and keeps_drafts:
                attempt.on_progress()

        began, fed = 0.0, 0
        try:
            fed = await self._feed(attempt, fields, tokens, slot, shared, is_resumed=bool(drafted))
            began = self.clock.seconds()
            reply = await generate(fields, drafted, on_event)
            slot.is_finished, slot.generated = True, tokens_of(reply.body).generated
            return reply
        except CancelledError:
            if stream:
                slot.generated, slot.draft_texts = stream.events, stream.texts
            if stream and keeps_drafts:
                progress = attempt.progress
                progress.draft = progress.draft.followed_by(stream.message, self.clock.seconds() - began)
            raise
        finally:
            if stream is None:
                self._feeding.release()
            elif stream.cached_tokens is not None and (fed or drafted):
                assumption = self._takes_slices if fed else self._keeps_prompts
                assumption.note(held=stream.cached_tokens >= (fed or shared) - _MARGIN)
            self._cached.put(slot)

    async def _feed(
        self, attempt: Attempt, fields: Json, tokens: list[int], slot: CachedPrompt, shared: int, *, is_resumed: bool
    ) -> int:
        """Bring a slot to all of a prompt but its last token. Returns how many it then has, or 0 if none were sent."""
        progress, is_own = attempt.progress, bool(shared) and shared == len(slot.tokens) and not slot.is_finished
        if self._goes_back_freely is None:
            await self._try_going_back(attempt, fields, tokens)
        if not self._goes_back_freely:
            return 0
        if is_own and is_resumed and slot.draft_texts:  # The slot has the draft too.
            if not (lost := await self._lost_tokens_of_draft(attempt, fields, slot.draft_texts)):
                return 0
            shared = max(shared, len(tokens) - lost)
        slot.draft_texts = []
        for other in self._cached.finished():
            await self._step_back(attempt, fields, other, other.instructions)
        if shared and not is_own:
            slot.instructions = shared
            await self._step_back(attempt, fields, slot, shared)

        slot.tokens, slot.is_finished, fed, is_first = tokens[:shared], False, shared, True
        while fed < len(tokens) - 1:
            end, began = min(fed + self.sizer.next_size(), len(tokens) - 1), self.clock.seconds()
            cached = await self._evaluate(attempt, fields, tokens[:end])
            if cached is None:
                self._takes_slices.note(held=False)
                return 0
            if progress.cached_tokens is None:
                progress.cached_tokens = cached
            if is_first and is_own and shared:
                self._keeps_prompts.note(held=cached >= shared - _MARGIN)
            elif not is_first:  # The first may have waited for the server to load the prompt.
                self.sizer.note(end - fed, self.clock.seconds() - began)
            slot.tokens, slot.generated, fed, is_first = tokens[:end], 0, end, False
            if self._keeps_prompts:
                attempt.on_progress()
        return 0 if is_first else fed

    async def _lost_tokens_of_draft(self, attempt: Attempt, fields: Json, texts: list[str]) -> int:
        asked = {"model": fields.get("model"), "content": "".join(texts), "with_pieces": True}
        pieces = [token["piece"] for token in (await self._post(attempt, b"/tokenize", asked)).get("tokens") or ()]
        return tokens_to_evaluate_again(list(map(_size_of, texts)), list(map(_size_of, pieces))) if pieces else 0

    async def _try_going_back(self, attempt: Attempt, fields: Json, tokens: list[int]) -> None:
        """Send a few tokens, and then half of them. A model with checkpoints has none there, and starts again."""
        trial = list(islice(cycle(reversed(tokens)), _TRIAL_TOKENS))  # Reversed, they begin no prompt in the cache.
        await self._evaluate(attempt, fields, trial)
        cached = await self._evaluate(attempt, fields, trial[: _TRIAL_TOKENS // 2])
        if cached is None:
            self._takes_slices.note(held=False)
        else:
            self._goes_back_freely = cached > 0

    async def _step_back(self, attempt: Attempt, fields: Json, slot: CachedPrompt, length: int) -> None:
        """Shorten a cached prompt. If the server turns out to have lost it, further steps would only cost work."""
        for step in slot.steps_back_to(length):
            slot.tokens, slot.generated = slot.tokens[:step], 0
            cached = await self._evaluate(attempt, fields, slot.tokens)
            if cached is None or cached < step - _MARGIN:
                return

    async def _evaluate(self, attempt: Attempt, fields: Json, tokens: list[int]) -> int | None:
        """Have the server evaluate tokens. Returns how many of them it had cached, or None if it has refused."""
        asked = {"model": fields.get("model"), "prompt": tokens, "n_predict": 0, "response_fields": ["timings"]}
        cached: int | None = (await self._post(attempt, b"/completion", asked)).get("timings", {}).get("cache_n")
        return cached

    async def _post(self, attempt: Attempt, path: bytes, value: Json) -> Json:
        uri = attempt.request.uri.removesuffix(_CHAT) + path
        given = {name: each for name, each in value.items() if each is not None}
        reply = await self.client.ask(attempt.request.with_json(given, uri))
        if reply.status == 404:  # A gateway in front of the server may not pass this path on.
            self._takes_slices.note(held=False)
        return reply.json() if reply.ok else {}


def _size_of(piece: str | list[int]) -> int:
    """The bytes of a text, or of a token. The server gives a token that is only a part of a character as its bytes."""
    return len(piece.encode(errors="replace") if isinstance(piece, str) else piece)


def can_be_sliced(uri: bytes, fields: Json) -> bool:
    """Whether a request is a chat of text alone, which uses the server's cache as a slice does."""
    messages = fields.get("messages")
    if not (uri.endswith(_CHAT) and isinstance(messages, list) and messages) or fields.keys() & _CHANGE_THE_CACHE:
        return False
    return all(isinstance(each, dict) and isinstance(each.get("content"), str | None) for each in messages)
