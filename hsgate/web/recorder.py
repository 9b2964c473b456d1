"""What the gate counts, learns and logs from each request for Hindsight, whoever answered it."""

from contextlib import suppress
from dataclasses import dataclass

from twisted.internet.defer import Deferred

from hsgate.bank.retain import FailedReads
from hsgate.core import Component
from hsgate.drain.consolidation import Consolidations
from hsgate.errors import GateError
from hsgate.gpu.arbiter import Arbiter
from hsgate.gpu.clients import ClientKind, Incident
from hsgate.gpu.usage import ModelUsage
from hsgate.hindsight.bank_settings import protective
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.http import Unavailable, UpstreamError, classify
from hsgate.hindsight.jobs import ModelJob
from hsgate.hindsight.keys import Keys
from hsgate.hindsight.monitor import Monitor
from hsgate.hindsight.routes import Action, Handling
from hsgate.status.counts import RecentErrors, Unpaced
from hsgate.telemetry import logs
from hsgate.web.api_call import ApiCall
from hsgate.web.mcp_tools import OfferedTools

_METHODS = {method.encode(): method for method in ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")}


@dataclass(kw_only=True, eq=False)
class Recorder(Component):
    """Updates the metrics and the gate's caches when a request ends. `Router` has it watch each request."""

    banks: Banks
    keys: Keys
    offered_tools: OfferedTools
    monitor: Monitor
    arbiter: Arbiter
    consolidations: Consolidations
    failed_reads: FailedReads
    recent_errors: RecentErrors
    unpaced: Unpaced
    usage: ModelUsage

    def watch(self, call: ApiCall) -> None:
        finished = call.request.notifyFinish()
        finished.addBoth(self._ended, call, self.clock.seconds())
        if call.target.rules.for_a_person:
            end = self.arbiter.recall_began()
            finished.addBoth(lambda _: end())
        if call.target.route.waits_for_the_model:
            self._note_wait(call, call.target.route.job)

    def note_forwarded(self, call: ApiCall) -> None:
        """Note that a person may be waiting for the model, if the forwarded call is a retain."""
        if call.target.action is Action.RETAIN:
            self._note_wait(call, ModelJob.RETAIN)

    def _note_wait(self, call: ApiCall, job: ModelJob | None) -> None:
        end = self.arbiter.person_waits(job)
        call.request.notifyFinish().addBoth(lambda _: end())

    def _ended(self, lost: object, call: ApiCall, began: float) -> None:
        method, seconds = _METHODS.get(call.request.method, "other"), self.clock.seconds() - began
        self._count(call, method, seconds)
        self._learn(call, client_left=lost is not None)
        if call.settings.monitoring.log_requests:
            route, status = call.target.template, call.request.code
            logs.info("request", method=method, route=route, status=status, seconds=round(seconds, 4))

    def _count(self, call: ApiCall, method: str, seconds: float) -> None:
        target, status, upstream_status = call.target, call.request.code, call.request.upstream_status
        if target.rules.handling is Handling.QUEUED:
            self.metrics.retain_seconds.observe(seconds)
            if status >= 400:
                self.metrics.refused.labels(status).inc()
                self.recent_errors.note(status)
        else:
            self.metrics.passthrough_seconds.labels(method, target.template).observe(seconds)
        if target.route.model and upstream_status and (upstream_status < 400 or upstream_status == 500):
            self.metrics.unpaced.labels(target.route.model).inc()
            if call.unpaced:
                self.unpaced.note(call.unpaced)

    def _learn(self, call: ApiCall, *, client_left: bool) -> None:
        target, upstream_status = call.target, call.request.upstream_status
        needs_an_answer = target.rules.for_a_person or target.rules.handling is Handling.DELIVERED_FIRST
        if needs_an_answer and not client_left:
            self.usage.clients.note_answer(Incident.MEMORY_FAILED, call.request.code, self.clock.seconds())
        if target.rules.failure_is_noted:
            self.failed_reads.note(call.caller, call.bank, call.name, failed=client_left or call.has_failed)
        if target.rules.changes_bank:
            is_accepted = target.action is Action.CHANGE_SETTINGS and upstream_status and not call.has_failed
            self.banks.forget(call.bank or None, protective(call.setting_updates()) if is_accepted else None)
        if target.rules.changes_bank or (target.over_mcp and _ends_a_session(call)):
            self.offered_tools.forget()
        if call.bank:
            self.usage.clients.seen[ClientKind.MEMORY] = self.clock.seconds()
        if not (upstream_status and call.bank):
            return
        if not target.over_mcp and call.request.method != b"OPTIONS":  # A preflight needs no key.
            self.keys.note(call.caller, classify(upstream_status))
        if target.action is Action.CHANGE_SETTINGS and upstream_status < 300:
            Deferred.fromCoroutine(self._read_settings(call))
        if (target.action is Action.TRANSFER or target.route.job) and upstream_status < 300:
            self.monitor.note_work_in(call.caller, call.bank)
        if target.route.job and not target.route.waits_for_the_model and upstream_status < 300:
            self.arbiter.person_asked_for([target.route.job])
        if target.route.changes_facts and upstream_status < 300 and not target.reply_is_read:  # Else the pipeline has.
            Deferred.fromCoroutine(self.consolidations.note_change(call.caller, call.bank))

    async def _read_settings(self, call: ApiCall) -> None:
        """Read new settings at once, in case of an outage. Only Hindsight knows what a reset has made of them."""
        with suppress(UpstreamError, Unavailable, GateError):
            await self.banks.find(call.caller, call.bank)


def _ends_a_session(call: ApiCall) -> bool:
    return call.request.method == b"DELETE" or call.request.upstream_status in (401, 404)
