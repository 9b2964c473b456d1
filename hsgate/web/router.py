"""Sends each request to whatever answers it, and records what all routes have in common."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from urllib.parse import unquote_to_bytes

from twisted.internet.defer import CancelledError, Deferred
from twisted.web.resource import IResource

from hsgate.clock import Clock
from hsgate.config.settings import Settings
from hsgate.core.callers import Caller
from hsgate.drain.scheduler import Scheduler
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.keys import Keys
from hsgate.hindsight.routes import Route
from hsgate.memory.failed_reads import FailedReads
from hsgate.telemetry import logs
from hsgate.telemetry.metrics import Metrics
from hsgate.web.exchange import caller_of, json_reply, reply_to_error, send
from hsgate.web.proxy import Proxy
from hsgate.web.rest import Rest
from hsgate.web.site import GateRequest

_METHODS = {method.encode(): method for method in ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")}


@dataclass(frozen=True, kw_only=True)
class Router:
    own: Mapping[Route, IResource]
    rest: Rest
    proxy: Proxy
    banks: Banks
    keys: Keys
    scheduler: Scheduler
    failed_reads: FailedReads
    settings: Callable[[], Settings]
    clock: Clock
    metrics: Metrics

    def handle(self, request: GateRequest) -> None:
        route = request.target.route
        if route in self.own:
            request.prepath, request.postpath = [], unquote_to_bytes(request.path[1:]).split(b"/")
            request.render(self.own[route])
            return
        if not request.uri.startswith(b"/"):
            send(request, json_reply({"detail": "The request's target must be a path."}, 400))
            return

        request.notifyFinish().addBoth(self._ended, request, self.clock.seconds())
        if route is Route.RECALL:
            self.scheduler.recall_began()
        elif route is Route.UNPACED:
            self.metrics.unpaced.labels(request.target.template.rpartition("}/")[2].strip("/*")).inc()
        if self.rest.has_a_part_in(request):
            gone = request.notifyFinish()
            answering = Deferred.fromCoroutine(self._answer(request))
            # A read ends when its client leaves. A change goes on: one that reached Hindsight must reach the queue.
            gone.addErrback(lambda _: answering.cancel() if request.method == b"GET" else None)
        else:
            self.proxy.forward(request)

    async def _answer(self, request: GateRequest) -> None:
        try:
            reply = await self.rest.answer(request, self._caller(request))
        except CancelledError:
            return
        except Exception as error:
            reply = reply_to_error(error)
        if reply is not None:
            send(request, reply)
        elif not request.gone:
            self.proxy.forward(request)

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
        elif target.route is Route.CHANGE_BANK:
            self.banks.forget(target.bank)
        # The gate may acknowledge a retain by itself, and a preflight needs no key.
        if (
            target.bank
            and lost is None
            and (request.code == 401 or (target.route is not Route.RETAIN and method != "OPTIONS"))
        ):
            self.keys.note(self._caller(request), request.code)
        if self.settings().monitoring.log_requests:
            logs.info("request", method=method, route=target.template, status=request.code, seconds=round(seconds, 4))

    def _caller(self, request: GateRequest) -> Caller:
        return caller_of(request, self.settings().identity_headers)
