"""Sending one background call to the model server, so that it can be aborted, and can neither loop nor stall."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto

from twisted.internet.defer import CancelledError, Deferred
from twisted.web.http_headers import Headers
from twisted.web.iweb import IResponse

from hsgate.core import Component
from hsgate.gpu.usage import ModelUsage
from hsgate.hindsight.http import Reply, Unavailable, collect, read_whole, response_to, within
from hsgate.hindsight.jobs import ModelJob
from hsgate.model_proxy import streams
from hsgate.model_proxy.paths import is_ollamas_own
from hsgate.model_proxy.reloads import Load, LoadedModels, load_for
from hsgate.queue.model import Json, object_in
from hsgate.web.exchange import json_reply
from hsgate.web.relay import Relay, SmallBody

LARGEST_ANSWER = 64 << 20
"""The most bytes of an answer as it comes, which for a stream is a few hundred bytes a token."""
_MOST_TOKENS = 16_384  # Beyond the prompt's own number.
_LOOK_SECONDS = 10
_NAMES_THE_STREAM = re.compile(rb"\bstream")


class Server(Enum):
    LLAMA_CPP = auto()
    OLLAMA = auto()
    VLLM_OR_SGLANG = auto()
    OTHER = auto()


@dataclass(frozen=True, slots=True)
class ModelRequest:
    method: bytes
    uri: bytes
    headers: Headers = field(repr=False)
    body: bytes = field(repr=False)


class Looped(Exception):
    def __init__(self, tokens: int) -> None:
        super().__init__(f"The model seems to loop: it generated {tokens:,} tokens, and hsgate stopped it.")


def error_reply(message: str, status: int, **headers: str) -> Reply:
    return json_reply({"error": {"message": message, "type": "hsgate", "code": status}}, status, **headers)


def reply_to_failure(failure: Unavailable) -> Reply:
    return error_reply(f"hsgate could not reach the model server: {failure.cause}", 504 if failure.timed_out else 502)


@dataclass(kw_only=True, eq=False)
class ModelServer(Component):
    relay: Relay
    usage: ModelUsage
    kind: Server | None = None
    """None until it has been asked, and again once it has been down."""
    models: LoadedModels = field(default_factory=LoadedModels)
    _headers: Headers = field(default_factory=Headers)

    async def identify(self, headers: Headers) -> None:
        """Find out which server it is, with a call's key. Raises `Unavailable` only if nothing listens."""
        self._headers, kind = headers, Server.OTHER
        try:
            listed = await self._get(b"/v1/models")
            if _is_llama_cpp(listed.headers):
                kind = Server.LLAMA_CPP
            elif re.search(rb'"owned_by":\s*"(vllm|sglang)"', listed.body):
                kind = Server.VLLM_OR_SGLANG
            elif await self._list_loaded_models():
                kind = Server.OLLAMA
        except Unavailable as failure:
            if failure.never_sent:
                raise
        self.kind = kind
        self._note_models()

    async def look_at_loaded_models(self) -> None:
        if self.kind is Server.OLLAMA and self.models.of_people:
            await self._list_loaded_models()
            self._note_models()

    def note_load_of_a_person(self, load: Load) -> None:
        self.models.note_person(load)
        self._note_models()

    def note_load_of_a_job(self, job: ModelJob, load: Load) -> None:
        self.models.of_memory[job] = load
        self._note_models()

    def _note_models(self) -> None:
        self.usage.reloads = self.kind is Server.OLLAMA and self.models.memory_would_reload

    async def answer(self, request: ModelRequest, on_progress: Callable[[], None], *, is_bounded: bool) -> Reply:
        """Make a call. Cancelling this closes the connection. `on_progress` is called as more prompt is kept."""
        fields, most_tokens = object_in(request.body), _MOST_TOKENS + len(request.body) // 4
        silence = self.settings().proxy_timeout_seconds
        if self.kind is Server.OLLAMA and (load := load_for(fields)) and fields.keys() & {"messages", "prompt"}:
            await within(silence, self.clock, self._load(load, request.headers))

        notices_an_abort = self.kind in (Server.OLLAMA, Server.VLLM_OR_SGLANG)
        streamed = streams.as_stream(request.uri, fields, with_progress=self.kind is Server.LLAMA_CPP)
        if streamed and not notices_an_abort:
            assembly = streams.Assembly(streamed[0], most_tokens if is_bounded else None)
            reply = await self._exchange(request, json.dumps(streamed[1]).encode(), silence, assembly, on_progress)
            if reply.ok or assembly.has_begun or not _NAMES_THE_STREAM.search(reply.body):
                return reply

        # An answer that is not streamed shows nothing until its end, so it gets a second more for each token.
        bounded = _bounded(fields, request.uri, most_tokens, self.kind) if is_bounded and fields else fields
        body = request.body if bounded == fields else json.dumps(bounded).encode()
        reply = await self._exchange(request, body, silence + (0 if fields.get("stream") else most_tokens))
        if is_bounded and streams.tokens_of(reply.body).generated >= most_tokens:
            raise Looped(most_tokens)
        return reply

    async def _exchange(
        self,
        request: ModelRequest,
        body: bytes,
        silence: float,
        assembly: streams.Assembly | None = None,
        on_progress: Callable[[], None] = lambda: None,
    ) -> Reply:
        """Send a request, and read its answer until that ends or is silent for too long."""
        pieces: list[bytes] = []

        def take(data: bytes) -> None:
            timer.reset(silence)
            if not assembly or not assembly.has_begun:
                pieces.append(data)
                return
            assembly.feed(data)
            if assembly.is_reading_prompt:
                on_progress()
            elif assembly.has_looped:
                reading.cancel()

        async def read() -> Reply:
            response = await self._send(request.method, request.uri, request.headers, body)
            media_type = response.headers.getRawHeaders(b"content-type", [b""])[0].lower()
            if not (assembly and response.code == 200 and media_type.startswith(b"text/event-stream")):
                await collect(response, take, LARGEST_ANSWER)
                return Reply(response.code, b"".join(pieces), response.headers)
            assembly.has_begun = True
            with suppress(Unavailable):  # The assembly shows whether it is whole, or has ended in an error.
                await collect(response, take, LARGEST_ANSWER)
            if (result := assembly.result()) is None:
                raise Unavailable("its answer was cut short")
            response.headers.setRawHeaders(b"content-type", [b"application/json"])
            return Reply(result[0], json.dumps(result[1]).encode(), response.headers)

        reading: Deferred[Reply] = Deferred()
        timer = self.clock.callLater(silence, reading.cancel)
        reading.addCallback(lambda _: Deferred.fromCoroutine(read())).callback(Reply(0, b""))
        try:
            return await reading
        except CancelledError:
            if assembly and assembly.has_looped:
                raise Looped(assembly.events) from None
            if not timer.active():
                raise Unavailable(f"it has been silent for {silence:g} s", timed_out=True) from None
            raise
        finally:
            if timer.active():
                timer.cancel()

    async def _load(self, load: Load, headers: Headers) -> Reply:
        """Have Ollama load a model with an empty request. An abort would cancel the load, so it spares a person's."""

        def abort(_: object) -> None:
            if not self.models.is_needed_by_a_person(load):
                asking.cancel()

        body = json.dumps({"model": load.model, "options": load.options, "stream": False}).encode()
        asking = Deferred.fromCoroutine(self._ask(b"POST", b"/api/generate", headers, body))
        loaded: Deferred[Reply] = Deferred(abort)
        asking.addBoth(lambda outcome: None if loaded.called else loaded.callback(outcome))
        return await loaded

    async def _list_loaded_models(self) -> bool:
        listed = (await self._get(b"/api/ps")).json().get("models")
        if isinstance(listed, list) and not self.usage.people.running:  # A person's model may be yet to load.
            self.models.note_loaded([each for each in listed if isinstance(each, dict) and "name" in each])
        return isinstance(listed, list)

    async def _get(self, uri: bytes) -> Reply:
        return await within(_LOOK_SECONDS, self.clock, self._ask(b"GET", uri, self._headers, b""))

    async def _ask(self, method: bytes, uri: bytes, headers: Headers, body: bytes) -> Reply:
        return await read_whole(await self._send(method, uri, headers, body), LARGEST_ANSWER)

    async def _send(self, method: bytes, uri: bytes, headers: Headers, body: bytes) -> IResponse:
        response = await response_to(self.relay.request(method, uri, headers.copy(), SmallBody(body) if body else None))
        if self.kind is Server.OTHER and _is_llama_cpp(response.headers):  # A gateway has passed its answer on.
            self.kind = Server.LLAMA_CPP
        return response


def _is_llama_cpp(headers: Headers) -> bool:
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
