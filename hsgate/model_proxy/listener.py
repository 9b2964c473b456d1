"""The model proxy's HTTP: people's requests are relayed at once, and background calls go to the dispatcher."""

import json
import socket
from dataclasses import dataclass
from ipaddress import ip_address
from math import inf

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IStreamClientEndpoint
from twisted.web.http_headers import Headers

from hsgate.config.settings import ModelSettings
from hsgate.core import Component
from hsgate.gpu.arbiter import Arbiter
from hsgate.gpu.clients import ClientKind, Incident
from hsgate.gpu.usage import PERSON, Measure, ModelUsage
from hsgate.hindsight.http import LOOP_DETECTED, VIA, Reply
from hsgate.hindsight.jobs import ModelJob, is_probe, job_of
from hsgate.model_proxy import drafts
from hsgate.model_proxy.calls import BackgroundCall, key_of
from hsgate.model_proxy.client import ModelRequest, error_reply
from hsgate.model_proxy.conversations import LARGEST_CONVERSATION, Conversation, is_a_conversation
from hsgate.model_proxy.cuts import CutWatch, memory_model_of
from hsgate.model_proxy.dispatcher import Dispatcher
from hsgate.model_proxy.llama_cpp import can_be_sliced
from hsgate.model_proxy.paths import ModelPath, only_keeps_warm, read_path, without_hindsights_batch
from hsgate.model_proxy.permits import Permits
from hsgate.model_proxy.tunnel import Tunnel
from hsgate.model_proxy.upstream import ModelServer, model_named_in
from hsgate.model_proxy.warmer import Warmer
from hsgate.queue.model import Json
from hsgate.telemetry import logs
from hsgate.web.exchange import NOT_FORWARDED, end_to_end, header, host_of, is_address, send
from hsgate.web.relay import Relay, Silence
from hsgate.web.server import GateRequest

_LOCAL_DOMAINS = (".localhost", ".local", ".internal")
_PING_OR_PONG = (b"\x89", b"\x8a")  # The first byte of such a WebSocket frame.
_LARGEST_KEEP_WARM = 4096
_ONCE_RELAYED_SECONDS = 0.05
_AT_ONCE_SECONDS = 1


@dataclass(kw_only=True, eq=False)
class Listener(Component):
    """Takes each request to the model proxy, and decides whose it is."""

    relay: Relay
    endpoint: IStreamClientEndpoint
    server: ModelServer
    dispatcher: Dispatcher
    warmer: Warmer
    cuts: CutWatch
    permits: Permits
    arbiter: Arbiter
    usage: ModelUsage

    def largest_body(self, method: bytes, uri: bytes) -> int:
        return self.settings().limits.retain_body_bytes

    def tunnel_for(self, request: GateRequest, length: int | None) -> Tunnel | None:
        """A tunnel for a WebSocket, and for a person's request that is large or of no stated length."""
        upgrade = header(request, b"upgrade").lower() == "websocket"
        if not upgrade and length is not None and length <= self.largest_body(request.method, request.uri):
            return None
        path = read_path(request.method, request.uri)
        if _refusal_of(request, self.server.config) or (path.may_give_way and not upgrade):
            return None

        def on_data(data: bytes) -> None:
            """A WebSocket may stay open all day, so only its messages count as a person."""
            if upgrade and path.uses_gpu and not path.job and not data.startswith(_PING_OR_PONG):
                self._person_began()
                self.arbiter.person_ended()

        if upgrade:
            request.endless = True
        elif path.uses_gpu:
            self._count_as_a_person(request)
        head = self.relay.head_of_tunnel(request, path.uri, upgrade=upgrade)
        return Tunnel(self.endpoint, head, self.settings().proxy_timeout_seconds, on_data)

    def handle(self, request: GateRequest) -> None:
        path = read_path(request.method, request.uri)
        request.uri = path.uri
        if refusal := _refusal_of(request, self.server.config):
            send(request, refusal)
        elif not path.uses_gpu:
            self.relay.forward(request, Silence.ANYWHERE)
        elif request.method == b"GET":
            self._relay_a_read(request, path)
        elif path.may_give_way or self.server.config.elsewhere or request.size <= _LARGEST_KEEP_WARM:
            Deferred.fromCoroutine(self._read_and_route(request, path))
        else:
            self._route(request, path, {})

    async def _read_and_route(self, request: GateRequest, path: ModelPath) -> None:
        try:
            fields = await self.server.client.fields_of(request.body())
            if path.is_hindsights and (changed := without_hindsights_batch(path.uri, fields)):
                request.replace_body(json.dumps(changed).encode())
            if not request.gone:
                self._route(request, path, fields)
        except Exception as error:
            logs.crash("request_error", error)
            send(request, error_reply("hsgate failed on this call. Its log says where.", 500))

    def _route(self, request: GateRequest, path: ModelPath, fields: Json) -> None:
        if path.is_hindsights or not path.job:
            client = ClientKind.HINDSIGHT if path.is_hindsights else ClientKind.CHAT
            self.usage.clients.seen[client] = self.clock.seconds()
        marked = job_of(fields) if path.is_hindsights else None
        somebody_reflects = bool(self.arbiter.awaited[None])
        if marked is ModelJob.REFRESH and somebody_reflects:  # A reflect's own context stands where that mark does.
            marked = None
        if path.is_hindsights and is_probe(fields):
            self.dispatcher.note_restart_of_hindsight(_stated_timeout(request))
            self.cuts.note_restart_of_hindsight(self.server, fields)
            self.relay.forward(request, Silence.ANYWHERE)
        elif only_keeps_warm(path.uri, fields):
            self.relay.forward(request, Silence.ANYWHERE)
        elif self.server.config.is_elsewhere(model_named_in(fields)):
            self._relay_elsewhere(request, path, path.job or marked, fields)
        elif job := path.job or marked:
            self._dispatch(request, job, fields)
        elif path.is_hindsights:
            self._count_its_permit(request)
            self.server.note_other_use()
            self._relay_for_a_person(request) if self.arbiter.awaited else self.relay.forward(request, Silence.NOWHERE)
        else:
            self._relay_for_a_person(request, self._keep_conversation(request))

    def _relay_elsewhere(self, request: GateRequest, path: ModelPath, job: ModelJob | None, fields: Json) -> None:
        if job:
            self.usage.note_arrival(job, self.clock.seconds())
        if job is ModelJob.RETAIN:
            self.cuts.note_extraction(memory_model_of(self.server, fields))
        if path.is_hindsights:
            self._count_its_permit(request)
        self.relay.forward(request, Silence.NOWHERE)

    def _keep_conversation(self, request: GateRequest) -> Conversation | None:
        def forget_if_it_failed(_: object) -> None:
            if conversation and request.upstream_status != 200:
                self.warmer.forget(conversation)

        if not is_a_conversation(request.uri):
            return None
        conversation = Conversation(_as_model_request(request)) if request.size < LARGEST_CONVERSATION else None
        self.warmer.note_conversation(conversation)
        request.notifyFinish().addBoth(forget_if_it_failed)
        return conversation

    def _relay_a_read(self, request: GateRequest, path: ModelPath) -> None:
        """Relay a GET. It counts as a person only if the server takes a while to begin its answer."""

        def count_if_slow() -> None:
            if not request.upstream_status:
                self._count_as_a_person(request)

        if not path.may_give_way:
            timer = self.clock.callLater(_AT_ONCE_SECONDS, count_if_slow)
            request.notifyFinish().addBoth(lambda _: timer.cancel() if timer.active() else None)
        self.relay.forward(request, Silence.NOWHERE)

    def _count_its_permit(self, request: GateRequest) -> None:
        def give_back(_: object) -> None:
            self.permits.unmarked -= 1
            self.dispatcher.decide_soon()

        self.permits.unmarked += 1
        request.notifyFinish().addBoth(give_back)
        self.dispatcher.decide_soon()

    def _relay_for_a_person(self, request: GateRequest, conversation: Conversation | None = None) -> None:
        began, aborted, is_first = self.clock.seconds(), self.usage.calls.running.total(), True

        def on_data(data: bytes) -> None:
            nonlocal is_first
            if conversation:
                conversation.add_to_answer(data)
            if is_first and not request.responseHeaders.hasHeader(b"content-length"):  # Only a stream shows its first.
                seconds = self.clock.seconds() - began
                self.server.concurrency.note_first_token(seconds, aborted=aborted)
                if conversation:
                    self.warmer.note_first_token(conversation, seconds)
            is_first = False

        self._count_as_a_person(request)
        self.relay.forward(request, Silence.NOWHERE, on_data)

    def _count_as_a_person(self, request: GateRequest) -> None:
        def ended(lost: object) -> None:
            if not lost:
                self.usage.clients.note_answer(Incident.CHAT_FAILED, request.code, self.clock.seconds())
            self.usage.add(PERSON, Measure.CALLS)
            self.usage.add(PERSON, Measure.SECONDS, self.clock.seconds() - began)
            self.usage.load.note(self.clock.wall(), people=-1)
            self.arbiter.person_ended()

        began = self.clock.seconds()
        self.usage.load.note(self.clock.wall(), people=1)
        request.notifyFinish().addBoth(ended)
        self._person_began()

    def _person_began(self) -> None:
        self.server.note_other_use()
        self.arbiter.person_began()
        if self.usage.calls.running:
            self.dispatcher.decide()
        else:
            self.dispatcher.decide_soon(_ONCE_RELAYED_SECONDS)  # Calls that wait now do so for this person.

    def _dispatch(self, request: GateRequest, job: ModelJob, fields: Json) -> None:
        asked = _as_model_request(request)
        key = self.new_id().encode() if job is ModelJob.BACKGROUND else key_of(self.server, asked)
        call = BackgroundCall(
            key=key,
            job=job,
            server=self.server,
            request=asked,
            stated_timeout=_stated_timeout(request),
            arrived=self.clock.seconds(),
            can_resume=can_be_sliced(request.uri, fields) and drafts.is_resumable(fields),
        )
        self.dispatcher.add(call, request)


def _as_model_request(request: GateRequest) -> ModelRequest:
    headers = Headers(dict(end_to_end(request.requestHeaders, NOT_FORWARDED | {b"accept-encoding"})))
    return ModelRequest(request.method, request.uri, headers, request.body())


def _refusal_of(request: GateRequest, config: ModelSettings) -> Reply | None:
    if not request.uri.startswith(b"/"):
        return error_reply("The request's target must be a path.", 400)
    if VIA in header(request, b"via"):
        return error_reply("hsgate's `model.base_url` leads to an hsgate.", LOOP_DETECTED)
    if _has_a_foreign_host(request, config):
        return error_reply("hsgate does not answer under this host name. Add it to `model.allowed_hosts`.", 403)
    return None


def _has_a_foreign_host(request: GateRequest, config: ModelSettings) -> bool:
    """Whether a web page may have pointed a name of its own at loopback. The server behind would not see that name."""
    host, own_address = host_of(f"//{header(request, b'host')}"), getattr(request.getHost(), "host", None)
    if not host or is_address(host) or own_address is None or not ip_address(own_address).is_loopback:
        return False
    return not (host.endswith(_LOCAL_DOMAINS) or host == socket.gethostname().lower() or config.allows_host(host))


def _stated_timeout(request: GateRequest) -> float | None:
    try:
        seconds = float(header(request, b"x-stainless-read-timeout"))
    except ValueError:
        return None
    return seconds if 0 < seconds < inf else None
