"""Sends each request to whatever answers it, and records what all routes have in common."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from urllib.parse import unquote_to_bytes

from twisted.internet.defer import CancelledError, Deferred
from twisted.web.resource import IResource

from hsgate.bank.retain import FailedReads
from hsgate.clock import Clock
from hsgate.config.settings import Settings
from hsgate.drain.consolidation import Consolidations
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.client import Hindsight
from hsgate.hindsight.http import LOOP_DETECTED, VIA, Reply, classify
from hsgate.hindsight.monitor import Monitor
from hsgate.hindsight.routes import UNKNOWN, Action, Handling
from hsgate.queue.model import ANYONE, Caller
from hsgate.schedule.scheduler import Scheduler
from hsgate.status.counts import Refusals, Unpaced
from hsgate.telemetry import logs
from hsgate.telemetry.metrics import Metrics
from hsgate.web.call import Call
from hsgate.web.event_stream import EventStream
from hsgate.web.exchange import credentials_of, json_reply, reply_to_error, send
from hsgate.web.mcp_call import Mcp, McpCall, read_call
from hsgate.web.relay import Proxy
from hsgate.web.rest_call import Rest
from hsgate.web.server import GateRequest

_METHODS = {method.encode(): method for method in ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")}
_LOOP = "hsgate's `hindsight_base_url` leads to an hsgate, and not to Hindsight."
_FOR_A_PERSON = (Action.RECALL, Action.REFLECT)
_ONLY_READ = (*_FOR_A_PERSON, Action.LIST_DOCUMENTS, Action.GET_DOCUMENT)


@dataclass(frozen=True, kw_only=True)
class Router:
    own: Mapping[Action, IResource]
    rest: Rest
    mcp: Mcp
    proxy: Proxy
    hindsight: Hindsight
    monitor: Monitor
    banks: Banks
    scheduler: Scheduler
    consolidations: Consolidations
    failed_reads: FailedReads
    settings: Callable[[], Settings]
    clock: Clock
    metrics: Metrics
    refusals: Refusals
    unpaced: Unpaced

    def handle(self, request: GateRequest) -> None:
        if request.target.action in self.own:
            request.prepath, request.postpath = [], unquote_to_bytes(request.path[1:]).split(b"/")
            request.render(self.own[request.target.action])
        elif not request.uri.startswith(b"/"):
            send(request, json_reply({"detail": "The request's target must be a path."}, 400))
        elif any(VIA in via for via in request.requestHeaders.getRawHeaders("via", ())):
            send(request, json_reply({"detail": _LOOP}, LOOP_DETECTED))
        elif self.monitor.is_base_path(request.target.prefix):
            self._dispatch(request)
        else:
            Deferred.fromCoroutine(self._dispatch_if_base_path(request))

    async def _dispatch_if_base_path(self, request: GateRequest) -> None:
        try:
            if not await self.monitor.try_base_path(request.target.prefix):
                request.target = UNKNOWN
            if not request.gone:
                self._dispatch(request)
        except Exception as error:
            send(request, reply_to_error(error))

    def _dispatch(self, request: GateRequest) -> None:
        request.uri = self.proxy.without_base_path(request.uri)
        tool = read_call(request) if request.target.action is Action.MCP else None
        action = request.target.action
        request.notifyFinish().addBoth(self._ended, request, self.clock.seconds())
        if action in _FOR_A_PERSON:
            self.scheduler.recall_began()

        if not (self.mcp if tool else self.rest).has_a_part_in(action):
            self.proxy.forward(request)
            return
        parts = (request, self._caller(request), self.hindsight, self.settings().proxy_timeout_seconds)
        gone = request.notifyFinish()
        if tool:
            answering = self.mcp.answer(McpCall(*parts, tool=tool, stream=EventStream(request, self.clock)))
        else:
            answering = self.rest.answer(Call(*parts))
        sending = Deferred.fromCoroutine(self._send(request, answering))
        # A read ends when its client leaves. A change goes on: one that reached Hindsight must reach the queue.
        read = request.method == b"GET" or action in _ONLY_READ or action.handling is Handling.DELIVERED_FIRST
        gone.addErrback(lambda _: sending.cancel() if read else None)

    async def _send(self, request: GateRequest, answering: Awaitable[Reply | None]) -> None:
        try:
            reply = await answering
        except CancelledError:
            return
        except Exception as error:
            reply = reply_to_error(error)
        if reply is not None:
            send(request, reply)
        elif not request.gone:
            self.proxy.forward(request)

    def _ended(self, lost: object, request: GateRequest, began: float) -> None:
        target, seconds, status = request.target, self.clock.seconds() - began, request.hindsight_status
        method = _METHODS.get(request.method, "other")
        if target.action.handling is Handling.QUEUED:
            self.metrics.retain_seconds.observe(seconds)
            if request.code >= 400:
                self.metrics.refused.labels(request.code).inc()
                self.refusals.note(request.code)
        else:
            self.metrics.passthrough_seconds.labels(method, target.template).observe(seconds)
        if target.entry.model and status and (status < 400 or status == 500):
            self.metrics.unpaced.labels(target.entry.model).inc()
            if request.unpaced:
                self.unpaced.note(request.unpaced)

        if target.action in _FOR_A_PERSON:
            self.scheduler.recall_ended()
        elif target.action is Action.GET_DOCUMENT:
            failed = lost is not None or (request.code >= 400 and request.code != 404)
            self.failed_reads.note(self._caller(request), target.bank, target.name, failed=failed)
        elif target.action in (Action.CHANGE_BANK, Action.DELETE_BANK):
            self.banks.forget(target.bank or None)
        if status and target.bank and not target.over_mcp and method != "OPTIONS":  # A preflight needs no key.
            self.hindsight.keys.note(self._caller(request), classify(status))
        if target.entry.changes_facts and target.bank and status and status < 300:
            Deferred.fromCoroutine(self.consolidations.note_change(self._caller(request), target.bank))
        if self.settings().monitoring.log_requests:
            logs.info("request", method=method, route=target.template, status=request.code, seconds=round(seconds, 4))

    def _caller(self, request: GateRequest) -> Caller:
        identity_headers = self.settings().identity_headers
        caller = Caller.of(credentials_of(request, identity_headers))
        return (
            Caller(ANYONE, caller.headers) if self.hindsight.keys.needed is False and not identity_headers else caller
        )
