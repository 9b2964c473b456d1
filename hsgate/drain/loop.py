"""The LoopingCall that drives the state machine."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf

from twisted.application.service import Service
from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.interfaces import IDelayedCall
from twisted.internet.task import LoopingCall

from hsgate.core import Component
from hsgate.drain import machine as m
from hsgate.drain import operations
from hsgate.drain.consolidation import Consolidations
from hsgate.drain.deliver import Delivery
from hsgate.drain.events import DrainTelemetry
from hsgate.drain.follow_on import FollowOn
from hsgate.drain.history import History
from hsgate.errors import StoreUnavailable
from hsgate.gpu.arbiter import Arbiter
from hsgate.gpu.usage import ModelUsage
from hsgate.gpu.waits import Wait, WaitReason
from hsgate.hindsight.backoff import Backoff
from hsgate.hindsight.http import ModelUnavailable, ReplyKind, Unavailable
from hsgate.hindsight.jobs import ModelJob
from hsgate.queue.model import Kind, NewWrite
from hsgate.schedule.controls import Controls
from hsgate.schedule.policy import Job, Pace
from hsgate.schedule.scheduler import Scheduler
from hsgate.telemetry import logs

_LONGEST_TICK = 5
_ENDED_BY_A_WRITE = (None, WaitReason.EMPTY, WaitReason.RETRY, WaitReason.SETTLING)


@dataclass(kw_only=True, eq=False)
class Drain(Component, Service):
    """The drain's loop. Each tick starts the step that is due, and a timer starts one that is due between ticks."""

    scheduler: Scheduler
    controls: Controls
    delivery: Delivery
    consolidations: Consolidations
    follow_on: FollowOn
    history: History
    backoff: Backoff
    arbiter: Arbiter
    usage: ModelUsage
    telemetry: DrainTelemetry

    def __post_init__(self) -> None:
        super().__post_init__()
        self._loop = LoopingCall(self._tick)
        self._loop.clock = self.clock
        self._timer: IDelayedCall | None = None
        self._step: Deferred[None] | None = None
        self._woken = False
        self._held = 0.0
        self._failing_since = inf
        self._saw_consolidation = False
        self._listeners: list[Deferred[None]] = []
        self._machine = m.Machine()
        self.crashes = 0
        """Steps that have failed inside the gate since an operation last ended."""
        self.started = self.last_tick = self.clock.seconds()

    @property
    def job(self) -> Job | None:
        return None if isinstance(self._machine.state, m.Choosing) else self._machine.state.job

    @property
    def awaits_follow_on(self) -> bool:
        return isinstance(self._machine.state, m.AwaitingFollowOn)

    def seconds_since_last_tick(self) -> float:
        return self.clock.seconds() - self.last_tick

    def startService(self) -> None:
        super().startService()
        self.started = self.clock.seconds()
        self._loop.start(min(self.settings().drain.poll_interval_seconds, _LONGEST_TICK))

    def stopService(self) -> None:
        """Stop at once. Any step can be cut short, since each commits what it must not lose before it acts."""
        super().stopService()
        self._loop.stop()
        self._set_timer(None)
        if self._step:
            self._step.cancel()
        self._tell_listeners()

    def wake(self) -> None:
        """Choose again, because something has changed."""
        self._woken = True
        if self.running and not self._step and not self.job:
            self._set_timer(0)

    def wake_if_giving_way(self) -> None:
        """Choose again if the drain waits for people, so that it misses no gap."""
        if isinstance(state := self._machine.state, m.Choosing) and state.waiting_for is WaitReason.PERSON:
            self.wake()

    def writes_arrived(self, bank: str, writes: Iterable[NewWrite], *, urgent: bool) -> None:
        """Choose again, unless the drain waits for something that holds up new writes too."""
        for write in writes:
            self.scheduler.note_write(bank, write.document, is_final=not write.has_own_id)
        state = self._machine.state
        if urgent or not isinstance(state, m.Choosing) or state.waiting_for in _ENDED_BY_A_WRITE:
            self.wake()

    def changed(self) -> Deferred[None]:
        """A Deferred that fires after the next step or tick."""
        self._listeners.append(listener := Deferred[None]())
        return listener

    def _tick(self, *, due: bool = False) -> None:
        now = self.clock.seconds()
        self.last_tick = now
        self.clock.notice_step()
        self._tell_listeners()
        if self._step is None and (due or now >= self._machine.due):
            self._woken = False
            self._step = step = Deferred.fromCoroutine(self._take_step())
            step.addBoth(self._step_ended)

    def _step_ended(self, _: object) -> None:
        self._step = None
        if self.running:
            self._set_timer(0 if self._woken and not self.job else max(self._machine.due - self.clock.seconds(), 0))
            self._tell_listeners()

    def _set_timer(self, seconds: float | None) -> None:
        if self._timer and self._timer.active():
            self._timer.cancel()
        self._timer = None if seconds is None else self.clock.callLater(seconds, lambda: self._tick(due=True))

    def _tell_listeners(self) -> None:
        listeners, self._listeners = self._listeners, []
        for listener in listeners:
            listener.callback(None)

    def _advance(self, event: m.Event) -> None:
        now = self.clock.seconds()
        opening = self.scheduler.schedule.next_opening(now)
        self._machine = machine = m.advance(self._machine, event, now, self.settings().drain, opening)
        self.scheduler.pace = Pace(machine.cooldown_until, machine.last_started, machine.last_ended)
        self.history.note_trigger(self.job.trigger if self.job and not self.job.work.postponed else None)

    async def _credit_held_time(self) -> None:
        """Extend every deadline by the time for which the model proxy has held calls, or the machine has slept."""
        before, self._held = self._held, self.scheduler.seconds_not_at_work()
        if (seconds := self._held - before) > 0:
            self._machine = m.after_hold(self._machine, seconds)
            if await self.database.read(operations.any_in_doubt):
                await self.database.write(operations.prolong_doubts, seconds)

    async def _take_step(self) -> None:
        try:
            await self._credit_held_time()
            state, event = self._machine.state, await self._act_or_fail()
            await self._credit_held_time()
            self._advance(event)
            self.telemetry.stepped(event, self.job)
            await self._tell_arbiter(event)
            await self._end_flushes_in_a_long_outage(event)
            if isinstance(state, m.AwaitingFollowOn | m.Postponing) and not self.job:
                if not state.job.work.postponed:
                    self.history.note_work(seconds=state.job.seconds_of_work(self.clock.seconds()))
                self.telemetry.job_ended(state, self.scheduler.schedule.current(state.job.started))
                if isinstance(state, m.AwaitingFollowOn) and isinstance(event, m.Idle) and state.ended.succeeded:
                    await self.scheduler.learn(state.job, state.ended.size)
            await self.history.save_periods()
        except Exception as error:  # Nothing may stop the drain for good.
            if not isinstance(error, CancelledError | StoreUnavailable):
                logs.crash("drain_error", error)
            self._advance(m.Crashed())

    async def _tell_arbiter(self, event: m.Event) -> None:
        """Tell the arbiter what the drain is doing. An operation's claim lasts through the short rest after it."""
        if (job := self.job) and not job.work.postponed and self.settings().model:
            await self.scheduler.tell_arbiter_of(job, is_following_on=self.awaits_follow_on)
        elif isinstance(event, m.Failed) or (isinstance(event, Wait) and event.reason is not WaitReason.SPACING):
            self.arbiter.drain_does(None)

    async def _end_flushes_in_a_long_outage(self, event: m.Event) -> None:
        """A flush outlasts a restart of Hindsight, but must not resume unexpectedly days later."""
        now = self.clock.seconds()
        self._failing_since = min(self._failing_since, now) if self.backoff.failures or self.crashes else inf
        since = max(self._failing_since, self.controls.last_flushed_at)
        if isinstance(event, m.Failed) and now >= since + self.settings().drain.flush_patience:
            await self.controls.end_flushes(self.controls.flushes)

    async def _act_or_fail(self) -> m.Event:
        following = self.awaits_follow_on
        try:
            event = await self._act()
        except (CancelledError, StoreUnavailable):
            raise
        except Unavailable as failure:
            return self._back_off(failure)
        except Exception as error:
            logs.crash("drain_error", error)
            self.crashes += 1
            self.history.note_work(error=f"hsgate failed in its own code: {type(error).__name__}.")
            return m.Failed(self.settings().drain.outage_wait(self.crashes), suspect=True)
        if following or isinstance(event, m.Running | m.InDoubt | m.Ended):  # Each has heard from Hindsight.
            self.backoff.note_success(of_model=isinstance(event, m.Ended))
        if isinstance(event, m.Ended):
            self.crashes, self._saw_consolidation = 0, False
            if job := self.job:
                self._expect_calls(ModelJob.RETAIN, job, event)
        return event

    def _expect_calls(self, of: ModelJob, job: Job, ended: m.Ended) -> None:
        if self.settings().model and ended.gave_facts and job.undisturbed:
            self.usage.expect_calls(of, job.started, last_person=self.arbiter.state.people.last)

    def _back_off(self, failure: Unavailable) -> m.Failed:
        if not self.backoff.failures:
            logs.warn("outage", cause=failure.cause)
        now, of_model = self.clock.seconds(), isinstance(failure, ModelUnavailable)
        self.backoff.note_failure(now, self.settings().drain, of_model=of_model, retry_after=failure.retry_after)
        if not of_model:  # The operation's outcome has recorded the model's own error.
            self.history.note_work(error=f"Hindsight failed: {failure.cause}.")
        suspect = failure.reply is not None and failure.reply.kind not in (ReplyKind.BUSY, ReplyKind.NO_BACKEND)
        return m.Failed(self.backoff.until - now, suspect)

    async def _act(self) -> m.Event:
        match self._machine.state:
            case m.Choosing():
                return await self.scheduler.next()
            case m.Starting(job):
                return await self._worker_for(job).start(job.work, lambda: self.scheduler.still_allows(job))
            case m.Polling(job):
                event = await self._worker_for(job).poll(job.work, lambda: self.scheduler.still_allows(job))
                is_in_the_way = event == m.Running() and self.scheduler.is_in_a_persons_way(job)
                return m.Running(in_a_persons_way=True) if is_in_the_way else event
            case m.Postponing(job, until, overdue):
                await self._worker_for(job).postpone(job.work, until, overdue=overdue)
                return m.Idle()
            case m.AwaitingFollowOn(job, ended, deadline):
                if isinstance(event := await self._await_follow_on(job, ended, deadline), m.Idle):
                    await self.consolidations.clear_if_done(ended.caller, job.work.bank)
                return event

    def _worker_for(self, job: Job) -> Delivery | Consolidations:
        return self.consolidations if job.work.kind is Kind.CONSOLIDATION else self.delivery

    async def _await_follow_on(self, job: Job, ended: m.Ended, deadline: float) -> m.Event:
        # The model proxy keeps Hindsight's work out of a person's way, and holds it while more writes follow.
        if self.settings().model and (self.scheduler.demands or job.work.consolidates_later):
            return m.Idle()
        if self.clock.seconds() >= deadline and self.settings().drain.follow_on_deadline_seconds > 0:
            await self.follow_on.mark_stuck(ended.caller, job.work.bank, ended.since)
            return m.Idle()
        if running := await self.follow_on.running(ended.caller, job.work.bank, ended.since):
            self._saw_consolidation |= any(task["task_type"] == "consolidation" for task in running)
            return m.Running()
        if self._saw_consolidation:
            self._expect_calls(ModelJob.CONSOLIDATION, job, ended)
        return m.Idle()
