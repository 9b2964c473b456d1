"""Carries out what `admission` decides: it starts, holds, aborts and defers Hindsight's background calls."""

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.interfaces import IDelayedCall

from hsgate.config.settings import ModelSettings
from hsgate.core import Component
from hsgate.gpu.usage import HoldReason, Measure, ModelUsage, TimeoutTooShort
from hsgate.hindsight.jobs import ModelJob
from hsgate.model_proxy import admission
from hsgate.model_proxy.admission import Defer, Hold, LetThrough, ModelCall
from hsgate.model_proxy.pacing import Pacing
from hsgate.model_proxy.streams import Tokens
from hsgate.telemetry import logs

_SHORTEST_WAIT = 0.001
_DECAY = 0.9  # Of the longest call lately, at each new one.


class Exchange(Protocol):
    """A call's HTTP."""

    def run(self, on_progress: Callable[[], None]) -> Awaitable[Tokens]:
        """Make the call, and answer Hindsight. Cancelling it aborts the call, and answers nothing."""

    def defer(self, seconds: float) -> None: ...


@dataclass(eq=False)
class _Entry:
    call: ModelCall
    exchange: Exchange
    timeout: float
    running: Deferred[None] | None = None
    seconds: float = 0
    """The call's share of the model's time since it was last started."""
    seconds_kept: float = 0
    """The part of those that an abort would not throw away."""


@dataclass(kw_only=True, eq=False)
class Dispatcher(Component):
    pacing: Pacing
    usage: ModelUsage
    model: ModelSettings
    _entries: dict[Exchange, _Entry] = field(default_factory=dict)
    _longest_lately: dict[ModelJob, float] = field(default_factory=dict)
    _timer: IDelayedCall | None = None
    _shared_until: float = 0
    _is_reading_signals: bool = False
    _is_stopping: bool = False

    def add(self, exchange: Exchange, job: ModelJob, timeout: float, *, size: int, can_defer: bool) -> None:
        now = self.clock.seconds()
        others = any(entry.call.job is job for entry in self._entries.values())
        deadline = min(now + timeout, self.pacing.operation_deadline(job, self.model.timeout_seconds, others=others))
        self._entries[exchange] = _Entry(ModelCall(job, now, deadline, 0, size, can_defer), exchange, timeout)
        self.usage.note_arrival(job, timeout, now)
        self.decide_after(0)

    def remove(self, exchange: Exchange) -> None:
        """Drop a call, because Hindsight has hung up."""
        if entry := self._entries.get(exchange):
            self._abort(entry)
            self._forget(entry)

    def stop(self) -> None:
        """Let every call go, since none can wait any longer."""
        self._is_stopping = True
        self.decide()

    def decide(self) -> None:
        if not (entries := list(self._entries.values())):
            self.usage.note_calls(0, Counter(), self.clock.seconds_awake())
            return
        calls = [self._as_it_is(entry) for entry in entries]
        conditions = self.pacing.conditions(parallel=self.model.parallel, is_stopping=self._is_stopping)
        if self.pacing.signals_are_due and not any(call.is_running for call in calls):
            conditions = replace(conditions, in_use=conditions.in_use or Hold(HoldReason.BUSY))
        decisions = admission.admit(calls, conditions)
        holds = [decision for decision in decisions if isinstance(decision, Hold)]
        running = sum(not isinstance(decision, Hold | Defer) for decision in decisions)
        self.usage.note_calls(running, Counter(hold.reason for hold in holds), self.clock.seconds_awake())
        if holds:
            wait = max(min(hold.until for hold in holds) - conditions.now, _SHORTEST_WAIT)
            self.decide_after(min(wait, self.settings().drain.poll_interval_seconds))

        for entry, decision in zip(entries, decisions, strict=True):
            if isinstance(decision, LetThrough) and not entry.call.was_let_through:
                self._note_let_through(entry, decision.despite)
            if isinstance(decision, Hold | Defer):
                self._give_way(entry, decision)
            elif not entry.running:
                self._start(entry)
        awaits_signals = HoldReason.BUSY in self.usage.waiting and not running
        if awaits_signals and self.pacing.signals_are_due and not self._is_reading_signals:
            Deferred.fromCoroutine(self._read_signals())

    def _as_it_is(self, entry: _Entry) -> ModelCall:
        call = entry.call
        expected = admission.expected_seconds(self._longest_lately.get(call.job), call.deadline - call.arrived)
        return replace(call, expected=expected, is_running=entry.running is not None)

    def decide_after(self, seconds: float) -> None:
        """Decide later. Even 0 s is not at once, so no decision is made while another is being carried out."""
        if self._timer and self._timer.active():
            self._timer.cancel()
        self._timer = self.clock.callLater(seconds, self.decide)

    def _give_way(self, entry: _Entry, decision: Hold | Defer) -> None:
        if entry.running:
            self._abort(entry)
            self.usage.note_abort(entry.call.job, entry.seconds - entry.seconds_kept)
            entry.call = replace(entry.call, aborts=entry.call.aborts + 1)
        if isinstance(decision, Defer):
            self.usage.note_deferral(entry.call.job, self.clock.seconds() + decision.seconds)
            self._forget(entry)
            entry.exchange.defer(decision.seconds)

    def _start(self, entry: _Entry) -> None:
        self._share_out_time()
        entry.seconds = entry.seconds_kept = 0
        entry.running = running = Deferred[None]()
        running.addCallback(lambda _: Deferred.fromCoroutine(self._run(entry))).callback(None)

    async def _run(self, entry: _Entry) -> None:
        def note_progress() -> None:
            self._share_out_time()
            entry.seconds_kept = entry.seconds

        job = entry.call.job
        try:
            tokens = await entry.exchange.run(note_progress)
        except CancelledError:
            return
        finally:
            self._share_out_time()
            entry.running = None
            self.pacing.note_call_ended(job)
        self._forget(entry)
        self.usage.add(job, Measure.CALLS)
        self.usage.add(job, Measure.EVALUATED_TOKENS, tokens.evaluated)
        self.usage.add(job, Measure.CACHED_TOKENS, tokens.cached)
        self.usage.add(job, Measure.GENERATED_TOKENS, tokens.generated)
        if tokens.generated:  # An error says nothing of how long an answer takes.
            self._longest_lately[job] = max(entry.seconds, _DECAY * self._longest_lately.get(job, 0))
        if job in self.usage.wanted(entry.call.arrived):  # Its operation may go on to another call.
            self.usage.want([job], self.clock.seconds())

    def _abort(self, entry: _Entry) -> None:
        if entry.running:
            entry.running.cancel()

    def _forget(self, entry: _Entry) -> None:
        self._entries.pop(entry.exchange, None)
        self.decide_after(0)

    def _share_out_time(self) -> None:
        """Count the model's time once, shared among the calls that are running."""
        now, running = self.clock.seconds_awake(), [entry for entry in self._entries.values() if entry.running]
        is_off_peak = bool(running) and self.pacing.is_off_peak
        for entry in running:
            share = (now - self._shared_until) / len(running)
            entry.seconds += share
            self.usage.add(entry.call.job, Measure.SECONDS, share)
            self.usage.add(entry.call.job, Measure.OFF_PEAK_SECONDS, share if is_off_peak else 0)
        self._shared_until = now

    def _note_let_through(self, entry: _Entry, despite: HoldReason) -> None:
        call = entry.call = replace(entry.call, was_let_through=True)
        self.usage.add(call.job, Measure.LET_THROUGH)
        if not self._is_stopping:
            is_its_own = call.deadline >= call.arrived + entry.timeout
            variable = call.job.call_timeout_variable if is_its_own else call.job.operation_timeout_variable
            if call.job not in self.usage.too_short:
                logs.warn("model_call_let_through", job=call.job, despite=despite, timeout=variable)
            self.usage.too_short[call.job] = TimeoutTooShort(self.clock.seconds(), entry.timeout, variable)

    async def _read_signals(self) -> None:
        self._is_reading_signals = True
        try:
            await self.pacing.read_signals()
        finally:
            self._is_reading_signals = False
            self.decide_after(0)
