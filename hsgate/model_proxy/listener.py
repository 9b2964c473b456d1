"""The model proxy's HTTP: people's requests are relayed at once, and background calls go to the dispatcher."""

import socket
from dataclasses import dataclass
from ipaddress import ip_address
from math import inf

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IStreamClientEndpoint
from twisted.web.http_headers import Headers

from hsgate.core import Component
from hsgate.gpu.arbiter import Arbiter
from hsgate.gpu.people import Delay, Door, Harm
from hsgate.gpu.usage import PERSON, Measure, ModelUsage
from hsgate.hindsight.http import LOOP_DETECTED, VIA, Reply
from hsgate.hindsight.jobs import ModelJob, is_probe, job_of
from hsgate.model_proxy import drafts
from hsgate.model_proxy.calls import OpenCall, key_of
from hsgate.model_proxy.client import ModelRequest, error_reply
from hsgate.model_proxy.dispatcher import Dispatcher
from hsgate.model_proxy.llama_cpp import can_be_sliced
from hsgate.model_proxy.paths import ModelPath, only_keeps_warm, read_path
from hsgate.model_proxy.permits import Permits
from hsgate.model_proxy.reloads import load_for
from hsgate.model_proxy.tunnel import Tunnel
from hsgate.model_proxy.upstream import ModelServer, Server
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
        if _refusal_of(request) or (path.may_give_way and not upgrade):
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
        may_be_ollama = self.server.kind in (None, Server.OLLAMA)
        if refusal := _refusal_of(request):
            send(request, refusal)
        elif not path.uses_gpu:
            self.relay.forward(request, Silence.ANYWHERE)
        elif request.method == b"GET":
            self._relay_a_read(request, path)
        elif path.may_give_way or may_be_ollama or request.size <= _LARGEST_KEEP_WARM:
            Deferred.fromCoroutine(self._read_and_route(request, path))
        else:
            self._route(request, path, {})

    async def _read_and_route(self, request: GateRequest, path: ModelPath) -> None:
        try:
            fields = await self.server.client.fields_of(request.body())
            if not request.gone:
                self._route(request, path, fields)
        except Exception as error:
            logs.crash("request_error", error)
            send(request, error_reply("hsgate failed on this call. Its log says where.", 500))

    def _route(self, request: GateRequest, path: ModelPath, fields: Json) -> None:
        if path.is_hindsights or not path.job:
            self.usage.service.seen[Door.HINDSIGHT if path.is_hindsights else Door.CHAT] = self.clock.seconds()
        marked = job_of(fields) if path.is_hindsights else None
        somebody_reflects = bool(self.arbiter.awaited[None])
        if marked is ModelJob.REFRESH and somebody_reflects:  # A reflect's own context stands where that mark does.
            marked = None
        if path.is_hindsights and is_probe(fields):
            self.dispatcher.note_restart_of_hindsight(_stated_timeout(request))
            self.relay.forward(request, Silence.ANYWHERE)
        elif only_keeps_warm(path.uri, fields):
            self.relay.forward(request, Silence.ANYWHERE)
        elif job := path.job or marked:
            self._dispatch(request, job, fields)
        elif path.is_hindsights:
            self._count_its_permit(request)
            self._relay_for_a_person(request) if self.arbiter.awaited else self.relay.forward(request, Silence.NOWHERE)
        else:
            if load := load_for(fields):
                self.server.note_load_of_a_person(load)
            self._relay_for_a_person(request)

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

    def _relay_for_a_person(self, request: GateRequest) -> None:
        began, aborted = self.clock.seconds(), self.usage.calls.running.total()

        def note_first_token() -> None:
            seconds = self.clock.seconds() - began
            self.server.concurrency.note_first_token(seconds, aborted=aborted)
            self.usage.service.note_delay(Delay.FIRST_TOKEN_AFTER_ABORT if aborted else Delay.FIRST_TOKEN, seconds)

        self._count_as_a_person(request)
        self.relay.forward(request, Silence.NOWHERE, note_first_token)

    def _count_as_a_person(self, request: GateRequest) -> None:
        def ended(lost: object) -> None:
            if not lost:
                self.usage.service.note_answer(Harm.CHAT_FAILED, request.code, self.clock.seconds())
            self.usage.add(PERSON, Measure.CALLS)
            self.usage.add(PERSON, Measure.SECONDS, self.clock.seconds() - began)
            self.arbiter.person_ended()

        began = self.clock.seconds()
        request.notifyFinish().addBoth(ended)
        self._person_began()

    def _person_began(self) -> None:
        self.arbiter.person_began()
        if self.usage.calls.running:
            self.dispatcher.decide()
        else:
            self.dispatcher.decide_soon(_ONCE_RELAYED_SECONDS)  # The timeline learns of the person then.

    def _dispatch(self, request: GateRequest, job: ModelJob, fields: Json) -> None:
        headers = Headers(dict(end_to_end(request.requestHeaders, NOT_FORWARDED | {b"accept-encoding"})))
        asked = ModelRequest(request.method, request.uri, headers, request.body())
        key = self.new_id().encode() if job is ModelJob.BACKGROUND else key_of(asked)
        if job is not ModelJob.BACKGROUND and (load := load_for(fields)):
            self.server.note_load_of_a_job(job, load)
        call = OpenCall(
            key=key,
            job=job,
            request=asked,
            stated_timeout=_stated_timeout(request),
            arrived=self.clock.seconds(),
            can_resume=can_be_sliced(request.uri, fields) and drafts.is_resumable(fields),
        )
        self.dispatcher.add(call, request)


def _refusal_of(request: GateRequest) -> Reply | None:
    if not request.uri.startswith(b"/"):
        return error_reply("The request's target must be a path.", 400)
    if VIA in header(request, b"via"):
        return error_reply("hsgate's `model.base_url` leads to an hsgate.", LOOP_DETECTED)
    if _has_a_foreign_host(request):
        return error_reply("On loopback, hsgate answers only under a local name or an address.", 403)
    return None


def _has_a_foreign_host(request: GateRequest) -> bool:
    """Whether a web page may have pointed a name of its own at loopback. The server behind would not see that name."""
    host, own_address = host_of(f"//{header(request, b'host')}"), getattr(request.getHost(), "host", None)
    if not host or is_address(host) or own_address is None or not ip_address(own_address).is_loopback:
        return False
    return not host.endswith(_LOCAL_DOMAINS) and host != socket.gethostname().lower()


def _stated_timeout(request: GateRequest) -> float | None:
    try:
        seconds = float(header(request, b"x-stainless-read-timeout"))
    except ValueError:
        return None
    return seconds if 0 < seconds < inf else None
