"""Carries out what `admission` decides: it starts, holds and aborts background calls."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IDelayedCall

from hsgate.core import Component
from hsgate.gpu.activity import BusySignals
from hsgate.gpu.arbiter import Arbiter, Claim, Claimant
from hsgate.gpu.clients import Incident
from hsgate.gpu.usage import CallCounts, Measure, ModelUsage
from hsgate.gpu.waits import Wait, WaitReason
from hsgate.gpu.watch import SignalWatch
from hsgate.hindsight.http import Reply
from hsgate.hindsight.jobs import ADVISED_TIMEOUT, DEFAULT_TIMEOUT, HINDSIGHTS_JOBS, ModelJob
from hsgate.model_proxy import admission, permits
from hsgate.model_proxy.admission import Abort, Candidate, Decision, Hold, LetThrough
from hsgate.model_proxy.calls import BackgroundCall, CallTable, HangUp
from hsgate.model_proxy.client import error_reply
from hsgate.model_proxy.deadlines import HELD_SHARE, Deadlines
from hsgate.model_proxy.lookout import Lookout
from hsgate.model_proxy.permits import Permits
from hsgate.model_proxy.runner import Runner
from hsgate.model_proxy.upstream import ModelServer
from hsgate.telemetry import logs
from hsgate.web.exchange import send
from hsgate.web.server import GateRequest

_SHORTEST_WAIT = 0.001
_WAIT_WHILE_SOMEBODY_MAY_BE_STUCK = 0.25


@dataclass(kw_only=True, eq=False)
class Dispatcher(Component):
    """Keeps the open background calls. The listener adds them, and any event has it decide about all of them again."""

    calls: CallTable
    arbiter: Arbiter
    runner: Runner
    deadlines: Deadlines
    permits: Permits
    lookout: Lookout
    busy_signals: SignalWatch
    usage: ModelUsage
    first_server: ModelServer
    _timer: IDelayedCall | None = None
    _served_at: float = -inf
    """When Hindsight last had a call open that somebody waits for."""
    _was_serving: bool = False
    _permits_freed: int = 0
    """How many calls have been answered while somebody was stuck for a permit, and has stayed so."""
    _is_reading_signals: bool = False
    _is_stopping: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._hindsights_server = self.first_server

    def add(self, new: BackgroundCall, request: GateRequest) -> None:
        self.usage.note_arrival(new.job, new.arrived)
        now = new.arrived
        if new.job in HINDSIGHTS_JOBS:
            self._hindsights_server = new.server
        if hang_up := self.calls.hang_ups.pop(new.key, None):
            self.deadlines.note_timed_out(new.job, hang_up.after_seconds)
            new.arrived = hang_up.arrived
        if new.job in (ModelJob.RETAIN, ModelJob.CONSOLIDATION):
            self.usage.clients.timeout = self.deadlines.timeout_of(new.job, new.stated_timeout)
        if reply := self.calls.collect(new.key):
            send(request, reply)
            return
        (call := self.calls.join(new)).connections[request] = now
        request.notifyFinish().addErrback(lambda _: self._hung_up(call, request))
        self.decide_soon()

    def note_restart_of_hindsight(self, stated_timeout: float | None) -> None:
        """Forget what has been learnt of Hindsight's settings, which may have changed."""
        self.permits.note_restart()
        self.deadlines.note_restart()
        self.calls.hang_ups.clear()
        self.usage.missing.clear()
        self.usage.clients.timeout = self.deadlines.timeout_of(ModelJob.RETAIN, stated_timeout)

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
        if self._is_stopping:
            for call in self.calls:
                if not (self.arbiter.awaited[call.job] and call.connections):
                    self.runner.abort(call)
                    self._answer(call, error_reply("hsgate is stopping.", 503, retry_after="1"))
        calls = list(self.calls)
        decisions = self._decisions_for(calls)
        holds = [each.hold if isinstance(each, Abort) else each for each in decisions]
        self._report(calls, holds)
        if untils := [hold.until for hold in holds if isinstance(hold, Hold)]:
            may_be_stuck = self.arbiter.awaited or self.lookout.refresh_seen_at < inf
            longest = _WAIT_WHILE_SOMEBODY_MAY_BE_STUCK if may_be_stuck else self.settings().drain.poll_interval_seconds
            self.decide_soon(min(max(min(untils) - self.clock.seconds(), _SHORTEST_WAIT), longest))
        for call, decision in zip(calls, decisions, strict=True):
            self._carry_out(call, decision)
        if self.usage.calls.is_holding:
            Deferred.fromCoroutine(self.lookout.look_while_needed())
        if untils and self._must_read_signals(calls) and not self._is_reading_signals:
            Deferred.fromCoroutine(self._read_signals())

    def _decisions_for(self, calls: list[BackgroundCall]) -> list[Decision]:
        now, arbiter = self.clock.seconds(), self.arbiter
        self.permits.count(sum(len(call.connections) for call in calls if call.job in HINDSIGHTS_JOBS))
        self.deadlines.note_open({call.job for call in calls}, now, has_unmarked_calls=bool(self.permits.unmarked))
        claims = [
            arbiter.claim_for_call(call.job, self.deadlines.began(call.job), is_cheap_to_abort=call.is_cheap_to_abort)
            for call in calls
        ]
        arbiter.note_overdue(Claimant.MODEL_PROXY, has_overdue_work=any(claim.is_overdue for claim in claims))
        somebody_is_stuck = self._is_somebody_stuck(calls)
        self._permits_freed = self._permits_freed if somebody_is_stuck else 0
        if not calls:
            return []
        state, drain, must_read_signals = arbiter.state, self.settings().drain, self._must_read_signals(calls)

        def candidate(call: BackgroundCall, claim: Claim) -> Candidate:
            wait = self._wait_of_its_own(call) or state.wait_for(claim, now, drain)
            due = self.deadlines.due(call.job, call.arrived, call.stated_timeout, arbiter.drain_work)
            if due == inf and wait and wait.reason is WaitReason.MODEL_DOWN:
                due = max(call.arrived, call.server.down_since) + HELD_SHARE * DEFAULT_TIMEOUT
            # If a freed permit goes to another call, the person is in a queue, and all calls run as with no gate.
            turns = len(calls) if self._permits_freed > 1 else call.server.most_at_once
            return Candidate(
                job=call.job,
                wait=wait,
                due=due,
                size=len(call.request.body),
                turns=0 if must_read_signals else turns,
                is_awaited=bool(arbiter.awaited[call.job]),
                is_in_the_way=somebody_is_stuck and call.job in HINDSIGHTS_JOBS,
                is_running=call.running is not None,
                was_let_through=call.was_let_through,
            )

        candidates = list(map(candidate, calls, claims))
        return admission.admit(candidates, now, person_is_running=bool(state.people.running))

    def _wait_of_its_own(self, call: BackgroundCall) -> Wait | None:
        """Why a call must wait even for a free GPU."""
        now, work = self.clock.seconds(), self.arbiter.drain_work
        if now < call.server.down_until:
            return Wait(WaitReason.MODEL_DOWN, call.server.down_until)
        if call.job is not ModelJob.CONSOLIDATION or not (work and work.more_writes_follow):
            return None
        without_extraction = now - max(work.began, self.deadlines.closed_at(ModelJob.RETAIN))
        keeps_the_drain_waiting = self.permits.is_stuck(without_extraction, permits.FOR_THE_DRAIN)
        if keeps_the_drain_waiting or (self.arbiter.was_asked_for(call.job, now) and not work.claim.is_asked_for):
            return None
        return Wait(WaitReason.MORE_WRITES)

    def _is_somebody_stuck(self, calls: list[BackgroundCall]) -> bool:
        """Whether a person, or a refresh with its few minutes, needs a permit that other calls keep."""
        now, awaited = self.clock.seconds(), self.arbiter.awaited
        is_serving = bool(self.permits.unmarked) or any(
            awaited[call.job] or (call.job is ModelJob.REFRESH and not awaited) for call in calls
        )
        self._served_at = now if is_serving or self._was_serving else self._served_at
        self._was_serving = is_serving
        since = min(self.arbiter.awaited_since, inf if is_serving else self.lookout.refresh_seen_at)
        return since < inf and self.permits.is_stuck(now - max(since, self._served_at), permits.FOR_A_PERSON)

    def _report(self, calls: list[BackgroundCall], decisions: Sequence[Decision]) -> None:
        pairs = list(zip(calls, decisions, strict=True))
        running = Counter(call.job for call, decision in pairs if not isinstance(decision, Hold))
        waiting = Counter(decision.reason for decision in decisions if isinstance(decision, Hold))
        held = {call.job for call, it in pairs if isinstance(it, Hold) and it.reason is not WaitReason.MORE_WRITES}
        is_holding = not held.isdisjoint(HINDSIGHTS_JOBS) and running.keys().isdisjoint(HINDSIGHTS_JOBS)
        server = self._hindsights_server
        summary = CallCounts(running, waiting, server.most_at_once, is_holding, server.seen_down_until)
        self.usage.note_calls(summary, self.clock.seconds_awake())

    def _carry_out(self, call: BackgroundCall, decision: Decision) -> None:
        match decision:
            case Abort():
                self.runner.abort(call)
                if not call.connections:
                    self._close(call)
            case Hold():
                pass
            case LetThrough(despite, is_due):
                call.was_let_through, call.is_due = True, is_due
                self.usage.add(call.job, Measure.LET_THROUGH)
                has_short_timeout = self.deadlines.timeout_of(call.job, call.stated_timeout) < ADVISED_TIMEOUT
                is_memory_work = call.job in (ModelJob.RETAIN, ModelJob.CONSOLIDATION)
                if is_due and is_memory_work and has_short_timeout and self.arbiter.state.people.running:
                    self.usage.clients.note_incident(Incident.CHAT_SLOWED, self.clock.seconds())
                logs.info("model_call_let_through", job=call.job, despite=despite, why="due" if is_due else "overdue")
                self._start(call)
            case _:
                self._start(call)

    def _start(self, call: BackgroundCall) -> None:
        def ended(reply: Reply | None) -> None:
            if reply is not None:
                self._permits_freed += 1
                self.calls.keep(call, reply)
                for since in call.connections.values():
                    self.deadlines.note_answered(call.job, self.clock.seconds() - since)
                self._answer(call, reply)
            elif not call.connections:
                self._close(call)
            self.decide_soon()

        if not call.running:
            self.runner.start(call, ended)

    def _hung_up(self, call: BackgroundCall, request: GateRequest) -> None:
        if call in self.calls:
            since = call.connections.pop(request)
            if call.job is ModelJob.BACKGROUND:  # Only Hindsight is known to come back for an answer.
                self.runner.cancel(call)
            else:
                self.calls.hang_ups[call.key] = HangUp(call.arrived, self.clock.seconds() - since)
            if not (call.connections or call.running):
                self._close(call)
            self.decide_soon()

    def _answer(self, call: BackgroundCall, reply: Reply) -> None:
        self._close(call)
        for request in call.connections:
            send(request, reply)

    def _close(self, call: BackgroundCall) -> None:
        self.calls.close(call)
        self.decide_soon()

    def _must_read_signals(self, calls: list[BackgroundCall]) -> bool:
        """The busy signals count background calls too, so they are read between those."""
        return self.arbiter.needs_a_reading and not any(call.running for call in calls)

    async def _read_signals(self) -> None:
        began, self._is_reading_signals = self.clock.seconds(), True
        try:
            self.arbiter.signals_were_read(BusySignals.of(await self.busy_signals.read()), began)
        finally:
            self._is_reading_signals = False
            self.decide_soon()
