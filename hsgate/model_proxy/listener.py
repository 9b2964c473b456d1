"""The model proxy's HTTP: people's requests are relayed at once, and Hindsight's go to the dispatcher."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf

from cachetools import LRUCache
from twisted.internet.defer import CancelledError, Deferred, TimeoutError

from hsgate.config.settings import ModelSettings
from hsgate.core import Component
from hsgate.gpu.usage import PERSON, Measure, ModelUsage
from hsgate.hindsight.http import LOOP_DETECTED, VIA, Reply, Unavailable
from hsgate.hindsight.jobs import CALL_TIMEOUT, ModelJob
from hsgate.hindsight.monitor import Monitor
from hsgate.model_proxy.dispatcher import Dispatcher
from hsgate.model_proxy.paths import read_path
from hsgate.model_proxy.streams import Tokens, tokens_of
from hsgate.model_proxy.upstream import ModelServer
from hsgate.telemetry import logs
from hsgate.web.exchange import header, json_reply, send
from hsgate.web.relay import Relay
from hsgate.web.server import GateRequest

_PROBE, _LARGEST_PROBE = b"Say 'ok'", 1024  # Hindsight sends it as it starts, and waits for the answer.


def error_reply(message: str, status: int, **headers: str) -> Reply:
    return json_reply({"error": {"message": message, "type": "hsgate", "code": status}}, status, **headers)


def reply_to_failure(failure: Unavailable) -> Reply:
    return error_reply(f"hsgate could not reach the model server: {failure.cause}", 504 if failure.timed_out else 502)


@dataclass(kw_only=True, eq=False)
class Listener(Component):
    relay: Relay
    server: ModelServer
    dispatcher: Dispatcher
    usage: ModelUsage
    monitor: Monitor
    model: ModelSettings
    _deferred_until: LRUCache[bytes, float] = field(default_factory=lambda: LRUCache(256))
    """When each deferred call is due back, by the digest of its body."""

    def largest_body(self, method: bytes, uri: bytes) -> int:
        limits = self.settings().limits
        return limits.retain_body_bytes if read_path(method, uri).generates else limits.passthrough_body_bytes

    def keeps_in_memory(self, method: bytes, uri: bytes) -> bool:
        """Whether a body stays in memory, as a chat's does so that it works on a full disk."""
        path = read_path(method, uri)
        return path.generates and path.job is None

    def handle(self, request: GateRequest) -> None:
        path = read_path(request.method, request.uri)
        request.uri = path.uri
        if not path.uri.startswith(b"/"):
            send(request, error_reply("The request's target must be a path.", 400))
        elif VIA in header(request, b"via"):
            send(request, error_reply("hsgate's `model.base_url` leads to an hsgate.", LOOP_DETECTED))
        elif path.generates and path.job is None:
            self._relay_for_a_person(request)
        elif path.generates and path.job and not (request.size <= _LARGEST_PROBE and _PROBE in request.body()):
            self._dispatch(request, path.job)
        else:
            self.relay.forward(request)

    def _relay_for_a_person(self, request: GateRequest) -> None:
        def ended(_: object) -> None:
            now = self.clock.seconds()
            self.usage.people = self.usage.people.ended(now)
            self.usage.add(PERSON, Measure.CALLS)
            self.usage.add(PERSON, Measure.SECONDS, now - began)
            self.dispatcher.decide_after(0)

        began = self.clock.seconds()
        self.usage.people = self.usage.people.began(began, self.settings().drain.quiet_seconds)
        request.notifyFinish().addBoth(ended)
        self.relay.forward(request)
        if self.usage.running:
            self.dispatcher.decide()

    def _dispatch(self, request: GateRequest, job: ModelJob) -> None:
        exchange = _Exchange(request, self)
        request.notifyFinish().addErrback(lambda _: self.dispatcher.remove(exchange))
        timeout = _stated_timeout(request) or self.model.timeout_seconds or CALL_TIMEOUT
        self.dispatcher.add(exchange, job, timeout, size=request.size, can_defer=self._can_defer(request, job))

    def _can_defer(self, request: GateRequest, job: ModelJob) -> bool:
        """Whether Hindsight takes a 429 for this call as a deferral. Anywhere else it is an ordinary failure.

        Hindsight's own OpenAI client takes it well, in a call with no tools. LiteLLM's asks for the raw response.
        """
        is_own_client = header(request, b"x-stainless-lang") and not header(request, b"x-stainless-raw-response")
        if not (is_own_client and self.monitor.last_version and job in self.monitor.capabilities.deferred_jobs):
            return False
        # A call that is back early has only been retried, as it is if Hindsight's longest backoff has been raised.
        is_back_early = self.clock.seconds() < self._deferred_until.get(_digest(request), -inf)
        return request.uri.endswith(b"/chat/completions") and not (is_back_early or b'"tools":' in request.body())

    def note_deferral(self, request: GateRequest, seconds: float) -> None:
        self._deferred_until[_digest(request)] = self.clock.seconds() + seconds / 2


@dataclass(frozen=True, eq=False)
class _Exchange:
    request: GateRequest
    listener: Listener

    async def run(self, on_progress: Callable[[], None]) -> Tokens:
        listener, timeout = self.listener, self.listener.settings().proxy_timeout_seconds
        answering = Deferred.fromCoroutine(listener.server.answer(self.request, on_progress))
        try:
            reply = await answering.addTimeout(timeout, listener.clock)
            tokens = tokens_of(reply.body)
        except CancelledError:
            raise
        except TimeoutError:
            reply, tokens = reply_to_failure(Unavailable(f"no answer in {timeout:g} s", timed_out=True)), Tokens()
        except Unavailable as failure:
            reply, tokens = reply_to_failure(failure), Tokens()
        except Exception as error:
            logs.crash("request_error", error)
            reply, tokens = error_reply("hsgate failed on this call. Its log says where.", 500), Tokens()
        send(self.request, reply)
        return tokens

    def defer(self, seconds: float) -> None:
        self.listener.note_deferral(self.request, seconds)
        send(self.request, error_reply("hsgate is keeping the model for people.", 429, retry_after=f"{seconds:.0f}"))


def _stated_timeout(request: GateRequest) -> float | None:
    try:
        seconds = float(header(request, b"x-stainless-read-timeout"))
    except ValueError:
        return None
    return seconds if 0 < seconds < inf else None


def _digest(request: GateRequest) -> bytes:
    return hashlib.sha256(request.body()).digest()
