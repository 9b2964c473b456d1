"""Carries out what `admission` decides: it starts, holds, aborts and refuses background calls."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from math import inf

from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.interfaces import IDelayedCall

from hsgate.core import Component
from hsgate.drain.history import History
from hsgate.gpu.people import Harm
from hsgate.gpu.usage import Measure, ModelUsage
from hsgate.gpu.waits import WaitReason
from hsgate.hindsight.http import Reply, Unavailable
from hsgate.hindsight.jobs import ModelJob
from hsgate.model_proxy import admission
from hsgate.model_proxy.admission import Call, Decision, Hold, LetThrough, Refusal, Refuse
from hsgate.model_proxy.calls import Calls, OpenCall
from hsgate.model_proxy.client import Looped, error_reply, reply_to_failure
from hsgate.model_proxy.concurrency import Finished
from hsgate.model_proxy.llama_cpp import Attempt
from hsgate.model_proxy.pacing import Pacing
from hsgate.model_proxy.permits import Permits
from hsgate.model_proxy.refusals import Refusals
from hsgate.model_proxy.streams import tokens_of
from hsgate.model_proxy.upstream import ModelServer
from hsgate.schedule.policy import Priority
from hsgate.telemetry import logs
from hsgate.web.exchange import send
from hsgate.web.server import GateRequest

_SHORTEST_WAIT = 0.001
_ALONE = 1.01
_OUT_OF_ROOM = (429, 500)
"""What a server may answer if the gate has chosen to run too many calls at once."""
_RETRY_WHILE_DOWN_SECONDS = 2
_GAP_WITHIN_A_JOB = 10
"""Calls that follow so closely are taken to be of the same operation, or retries after a refusal."""


@dataclass(kw_only=True, eq=False)
class Dispatcher(Component):
    calls: Calls
    pacing: Pacing
    server: ModelServer
    refusals: Refusals
    usage: ModelUsage
    permits: Permits
    history: History
    _held_since: dict[ModelJob, float] = field(default_factory=dict)
    """Since when each job has made no progress for being held. For a refresh, when it began."""
    _last_open: dict[ModelJob, float] = field(default_factory=dict)
    _timer: IDelayedCall | None = None
    _shared_until: float = 0
    _down_until: float = -inf
    _is_stopping: bool = False

    def add(self, new: OpenCall, request: GateRequest) -> None:
        job, now = new.job, self.clock.seconds()
        self.usage.note_arrival(job, now)
        if new.operation:
            self.usage.own.note_arrival(new.operation, new.key)
        if reply := self.calls.collect(new.key, new.operation):
            send(request, reply)
            return
        if now > self._last_open.get(job, -inf) + _GAP_WITHIN_A_JOB:
            self._held_since[job] = now if job is ModelJob.REFRESH else inf
        self._last_open[job] = inf
        (call := self.calls.join(new)).collectors.append(request)
        request.notifyFinish().addErrback(lambda _: self._hung_up(call, request))
        self.decide_soon()

    def stop(self) -> None:
        """From now on, turn away every call that no person waits for."""
        self._is_stopping = True
        self.decide()

    def decide_soon(self, seconds: float = 0) -> None:
        """Decide later. Even 0 s is not at once, so no decision is made while another is being carried out."""
        if self._timer and self._timer.active():
            self._timer.cancel()
        self._timer = self.clock.callLater(seconds, self.decide)

    def decide(self) -> None:
        calls, now = list(self.calls), self.clock.seconds()
        priorities = [self.pacing.priority_of(call) for call in calls]
        self._count_permits(calls, any_for_a_person=Priority.PERSON in priorities)
        self.usage.most_at_once = self.server.most_at_once
        decisions = self._decisions_for(calls, priorities) if calls else []
        self._report(calls, decisions)
        if holds := [decision.until for decision in decisions if isinstance(decision, Hold)]:
            self.decide_soon(min(max(min(holds) - now, _SHORTEST_WAIT), self.settings().drain.poll_interval_seconds))
        for call, decision in zip(calls, decisions, strict=True):
            self._carry_out(call, decision)
        self.pacing.watch()
        self.history.observe()

    def _decisions_for(self, calls: list[OpenCall], priorities: list[Priority]) -> list[Decision]:
        if self._is_stopping:
            return [_as_it_stops(call, priority) for call, priority in zip(calls, priorities, strict=True)]
        conditions = self.pacing.conditions(down_until=self._down_until, any_is_running=any(c.running for c in calls))
        needed_at = self.pacing.held_calls_must_go_at(self.permits)

        def as_it_is(call: OpenCall, priority: Priority) -> Call:
            due = min(self._held_since[call.job], conditions.now) + admission.longest_hold(call.timeout)
            due = due if call.job is ModelJob.BACKGROUND else min(due, needed_at)
            size, is_running = len(call.request.body), call.running is not None
            refusal = call.refusal if call.collectors else Refusal.FORBID  # With no connection, an abort costs no try.
            return Call(call.job, priority, refusal, due, size, is_running, call.was_let_through, self._is_cheap(call))

        return admission.admit(list(map(as_it_is, calls, priorities)), conditions)

    def _is_cheap(self, call: OpenCall) -> bool:
        return call.can_resume and self.server.aborts_are_cheap

    def _count_permits(self, calls: list[OpenCall], *, any_for_a_person: bool) -> None:
        now, usage = self.clock.seconds(), self.usage
        connections = sum(len(call.collectors) for call in calls if call.job is not ModelJob.BACKGROUND)
        self.permits.count(connections, now, any_for_a_person=any_for_a_person)
        usage.hindsight_idle_since = inf if self.permits.in_use else min(usage.hindsight_idle_since, now)

    def _report(self, calls: list[OpenCall], decisions: list[Decision]) -> None:
        pairs = list(zip(calls, decisions, strict=True))
        held = {call.job for call, decision in pairs if isinstance(decision, Hold)}
        running = [call.job for call, decision in pairs if not isinstance(decision, Hold | Refuse)]
        self.usage.running = len(running)
        self.usage.is_consolidating = bool({ModelJob.CONSOLIDATION, ModelJob.REFRESH} & set(running))
        self.usage.waiting = Counter(decision.reason for decision in decisions if isinstance(decision, Hold))
        programs = {ModelJob.BACKGROUND}
        self.usage.note_held(self.clock.seconds_awake(), is_held=bool(held - programs) and set(running) <= programs)

    def _carry_out(self, call: OpenCall, decision: Decision) -> None:
        if isinstance(decision, Hold | Refuse) and call.running:
            call.running.cancel()
            call.was_aborted = True
            self.usage.add(call.job, Measure.ABORTS)
            self.usage.note_waste(call.job, call.seconds - call.seconds_kept)
        match decision:
            case Hold() | Refuse() if not call.collectors:
                self._close(call)
            case Hold(reason) if reason is not WaitReason.TURN:
                self._held_since[call.job] = min(self._held_since[call.job], self.clock.seconds())
            case Hold():
                pass
            case Refuse():
                self._held_since[call.job] = -inf  # The operation's other calls must not be held in their turn.
                self._note_cut_off(call)
                self._answer(call, self.refusals.reply_to(call, decision))
            case LetThrough(despite):
                call.was_let_through = True
                self.usage.add(call.job, Measure.LET_THROUGH)
                if self.usage.people.running:
                    self.usage.service.note_harm(Harm.CHAT_SLOWED, self.clock.seconds())
                logs.info("model_call_let_through", job=call.job, despite=despite)
                self._start(call)
            case _:
                self._start(call)

    def _start(self, call: OpenCall) -> None:
        if not call.running:
            self._share_out_time()
            call.seconds = call.seconds_kept = 0
            call.running = running = Deferred[None]()
            running.addCallback(lambda _: Deferred.fromCoroutine(self._run(call))).callback(None)

    async def _run(self, call: OpenCall) -> None:
        reply, has_looped = None, False
        began, limit = self.clock.seconds_awake(), self.server.concurrency.limit
        try:
            reply = await self._ask_the_model(call)
        except CancelledError:
            return
        except Looped as loop:
            logs.warn("model_looped", job=call.job)
            reply, has_looped = error_reply(str(loop), 500), True
        except Exception as error:
            logs.crash("request_error", error)
            reply = error_reply("hsgate failed on this call. Its log says where.", 500)
        finally:
            self._share_out_time()
            call.running = None
            if call.job is ModelJob.RETAIN:
                self.usage.aborts_are_cheap = self._is_cheap(call)
        self.pacing.note_call_ended()
        at_once = (self.clock.seconds_awake() - began) / call.seconds if call.seconds else 1
        ran_beside_others = self.server.parallel is None and limit > 1 and at_once > _ALONE
        if reply is not None and reply.status in _OUT_OF_ROOM and ran_beside_others and not has_looped:
            self.server.concurrency.fall_back(limit)
            reply = None
        if reply is not None:
            self._count(call, reply, at_once)
            self.calls.keep(call, reply, has_looped=has_looped)
            self._answer(call, reply)
        elif not call.collectors:
            self._close(call)
        self.decide_soon()

    async def _ask_the_model(self, call: OpenCall) -> Reply | None:
        """The call's answer, or None if it is to wait again."""

        def note_progress() -> None:
            self._share_out_time()
            if call.was_aborted and not call.seconds_kept:  # The time that it took to get back to where it was.
                self.usage.note_waste(call.job, call.seconds)
            call.seconds_kept = call.seconds

        attempt = Attempt(
            request=call.request,
            progress=call.progress,
            is_bounded=call.job is not ModelJob.BACKGROUND,
            gives_way=not call.was_let_through and self.pacing.priority_of(call) is not Priority.PERSON,
            on_progress=note_progress,
            on_waste=partial(self.usage.note_waste, call.job),
        )
        try:
            if self.server.kind is None:
                await self.server.identify(call.request.headers)
                return None  # What kind it is may change the decision.
            reply = await self.server.answer(attempt)
            is_down = reply.status == 503
        except Unavailable as failure:
            reply, is_down = reply_to_failure(failure), failure.never_sent
            self.server.kind = None if is_down else self.server.kind
        if is_down != self.usage.model_is_down:
            logs.warn("model_down") if is_down else logs.info("model_up")
        self.usage.model_is_down = is_down
        self._down_until = self.clock.seconds() + _RETRY_WHILE_DOWN_SECONDS if is_down else -inf
        can_wait = not call.was_let_through and self.pacing.priority_of(call) is not Priority.PERSON
        return None if is_down and can_wait else reply

    def _count(self, call: OpenCall, reply: Reply, at_once: float) -> None:
        job, tokens, now = call.job, tokens_of(reply.body), self.clock.seconds()
        self.usage.add(job, Measure.CALLS)
        self.usage.add(job, Measure.EVALUATED_TOKENS, tokens.evaluated)
        self.usage.add(job, Measure.CACHED_TOKENS, tokens.cached)
        self.usage.add(job, Measure.GENERATED_TOKENS, tokens.generated)
        self.usage.add(job, Measure.THINKING_TOKENS, tokens.thinking)
        if job is ModelJob.RETAIN and not call.was_aborted:  # Only extraction has many calls, of much the same kind.
            warming = self.server.seconds_to_warm_a_slot(tokens.cached)
            self.server.concurrency.note_finished(Finished(call.seconds, tokens.generated, at_once, warming))
        if job is not ModelJob.REFRESH:
            self._held_since[job] = inf
        if not reply.ok:
            self.refusals.look_for_unfinished_work()
        if self.usage.is_wanted(job, call.arrived):  # Its operation may go on to another call.
            self.usage.want([job], now)

    def _hung_up(self, call: OpenCall, request: GateRequest) -> None:
        if call in self.calls:
            call.collectors.remove(request)
            self._note_cut_off(call)
            if call.running and call.job is ModelJob.BACKGROUND:  # Only Hindsight is known to come back for an answer.
                call.running.cancel()
            if not (call.collectors or call.running):
                self._close(call)
            self.decide_soon()

    def _note_cut_off(self, call: OpenCall) -> None:
        self.usage.cut_off_at[call.job] = self.clock.seconds()
        if call.operation:
            self.usage.own.note_cut_off(call.operation, call.key, call.document)
        if call.job is ModelJob.CONSOLIDATION:
            self.refusals.look_for_unfinished_work()

    def _answer(self, call: OpenCall, reply: Reply) -> None:
        self._close(call)
        for request in call.collectors:
            send(request, reply)

    def _close(self, call: OpenCall) -> None:
        self.calls.close(call)
        if not any(other.job is call.job for other in self.calls):
            self._last_open[call.job] = self.clock.seconds()
        self.decide_soon()

    def _share_out_time(self) -> None:
        """Count the model's time once, shared among the calls that are running."""
        now, running = self.clock.seconds_awake(), [call for call in self.calls if call.running]
        is_off_peak = bool(running) and self.pacing.is_off_peak
        for call in running:
            share = (now - self._shared_until) / len(running)
            call.seconds += share
            self.usage.add(call.job, Measure.SECONDS, share)
            self.usage.add(call.job, Measure.OFF_PEAK_SECONDS, share if is_off_peak else 0)
        self._shared_until = now


def _as_it_stops(call: OpenCall, priority: Priority) -> Decision:
    if priority is Priority.PERSON and call.collectors:
        return admission.Admit()
    return Refuse(call.refusal or Refusal.STOPPING, admission.SHORTEST_DEFERRAL)
