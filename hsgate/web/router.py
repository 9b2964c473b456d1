"""Sends each request to whatever answers it, and keeps the accounts that span all routes."""

from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote_to_bytes

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime
from twisted.web.resource import IResource

from hsgate.config.settings import Settings
from hsgate.core.callers import Caller
from hsgate.core.parsing import Refusal
from hsgate.drain.scheduler import Scheduler
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.http import Reply, Unavailable
from hsgate.hindsight.routes import Route
from hsgate.store.database import StoreUnavailable
from hsgate.telemetry import logs
from hsgate.telemetry.metrics import Metrics
from hsgate.web.exchange import caller_of, gateway_reply, json_reply, refusal_reply, send
from hsgate.web.failed_reads import FailedReads
from hsgate.web.proxy import Proxy
from hsgate.web.site import GateRequest

Handler = Callable[[GateRequest, Caller], Coroutine[Any, Any, Reply | None]]

_METHODS = {method.encode(): method for method in ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")}


def reply_to_error(error: Exception) -> Reply:
    if isinstance(error, Refusal):
        return refusal_reply(error)
    if isinstance(error, Unavailable):
        return gateway_reply(error)
    if isinstance(error, StoreUnavailable):
        return refusal_reply(Refusal(503, "hsgate cannot use its queue: the disk is full or failing.", 60))
    logs.crash("request_error", error)
    return json_reply({"detail": "hsgate failed on this request. Its log says where."}, 500)


@dataclass(frozen=True)
class Router:
    own_routes: IResource
    handlers: Mapping[Route, Handler]
    relay: Proxy
    banks: Banks
    scheduler: Scheduler
    failed_reads: FailedReads
    settings: Callable[[], Settings]
    clock: IReactorTime
    metrics: Metrics

    def handle(self, request: GateRequest) -> None:
        route = request.target.route
        if route is Route.GATE:
            request.prepath, request.postpath = [], unquote_to_bytes(request.path[1:]).split(b"/")
            request.render(self.own_routes)
            return
        if not request.uri.startswith(b"/"):
            send(request, json_reply({"detail": "The request's target must be a path."}, 400))
            return

        request.notifyFinish().addBoth(self._ended, request, self.clock.seconds())
        if route is Route.RECALL:
            self.scheduler.recall_began()
        elif route is Route.UNPACED:
            self.metrics.unpaced.labels(request.target.template.rpartition("}/")[2].strip("/*")).inc()
        if handler := self.handlers.get(route):
            # Nothing cancels this when the client leaves: a delete that reached Hindsight must reach the queue too.
            Deferred.fromCoroutine(self._answer(request, handler))
        else:
            self.relay.forward(request)

    async def _answer(self, request: GateRequest, handler: Handler) -> None:
        try:
            reply = await handler(request, self._caller(request))
        except Exception as error:
            reply = reply_to_error(error)
        if reply is not None:
            send(request, reply)
        elif not request.gone:
            self.relay.forward(request)

    def _ended(self, lost: object, request: GateRequest, began: float) -> None:
        target, seconds = request.target, self.clock.seconds() - began
        method = _METHODS.get(request.method, "other")
        if target.route is Route.RETAIN:
            self.metrics.retain_seconds.observe(seconds)
            if request.code >= 400:
                self.metrics.refused.labels(request.code).inc()
        else:
            self.metrics.passthrough_seconds.labels(method, target.template).observe(seconds)

        if target.route is Route.RECALL:
            self.scheduler.recall_ended()
        elif target.route is Route.GET_DOCUMENT:
            failed = lost is not None or (request.code >= 400 and request.code != 404)
            self.failed_reads.note(self._caller(request), target.bank, target.name, failed=failed)
        elif target.route in (Route.DELETE_BANK, Route.CHANGE_ALIAS) and request.code < 400:
            self.banks.forget(self.banks.known(self._caller(request), target.bank) or target.bank)
        if self.settings().monitoring.log_requests:
            logs.info("request", method=method, route=target.template, status=request.code, seconds=round(seconds, 4))

    def _caller(self, request: GateRequest) -> Caller:
        return caller_of(request, self.settings().identity_headers)
