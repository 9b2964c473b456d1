"""The LoopingCall that drives the state machine."""

from collections.abc import Callable
from dataclasses import replace
from math import inf
from typing import Protocol

from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.interfaces import IDelayedCall, IReactorTime
from twisted.internet.task import LoopingCall

from hsgate.config.settings import Settings
from hsgate.core.machine import (
    AwaitingFollowOn,
    Choosing,
    Event,
    Idle,
    Job,
    Machine,
    Outage,
    Polling,
    Postponing,
    Running,
    Starting,
    advance,
)
from hsgate.core.policy import Go, Wait, WaitReason, Work, decide
from hsgate.drain.scheduler import Scheduler
from hsgate.drain.telemetry import DrainTelemetry
from hsgate.hindsight.client import Hindsight, KeyRefused
from hsgate.hindsight.http import Unavailable
from hsgate.store.database import StoreUnavailable
from hsgate.telemetry import logs

_LONGEST_TICK = 5


class Worker(Protocol):
    async def start(self, work: Work, allowed: Callable[[], bool]) -> Event: ...
    async def check(self, work: Work) -> Event: ...
    async def postpone(self, work: Work, until: float, *, overdue: bool) -> None: ...


class Drain:
    """Each tick starts the step that is due, if none is under way. A timer makes a tick when one falls due sooner."""

    def __init__(
        self,
        scheduler: Scheduler,
        submitter: Worker,
        consolidator: Worker,
        hindsight: Hindsight,
        settings: Callable[[], Settings],
        clock: IReactorTime,
        accounts: DrainTelemetry,
    ) -> None:
        self._scheduler = scheduler
        self._workers = {"retain": submitter, "consolidation": consolidator}
        self._hindsight = hindsight
        self._settings = settings
        self._clock = clock
        self._accounts = accounts
        self._loop = LoopingCall(self._tick)
        self._loop.clock = clock
        self._timer: IDelayedCall | None = None
        self._step: Deferred[None] | None = None
        self._woken = False
        self._listeners: list[Deferred[None]] = []
        self.machine = Machine()
        self.last_tick = clock.seconds()

    @property
    def running(self) -> bool:
        return bool(self._loop.running)

    @property
    def job(self) -> Job | None:
        return None if isinstance(self.machine.state, Choosing) else self.machine.state.job

    def start(self) -> None:
        self._loop.start(min(self._settings().drain.poll_interval_seconds, _LONGEST_TICK))

    def stop(self) -> None:
        """Any step can be cut short: what it must not lose, it committed first."""
        if self.running:
            self._loop.stop()
        self._set_timer(None)
        if self._step:
            self._step.cancel()
        self._tell_listeners()

    def wake(self, *, reset_backoff: bool = False) -> None:
        """Something has changed, so choose again. To `reset_backoff` also ends the backoff after an outage."""
        if reset_backoff:
            self.machine = replace(self.machine, outages=0, outage_until=-inf)
        self._woken = True
        if self.running and not self._step and isinstance(self.machine.state, Choosing):
            self._set_timer(0)

    def write_arrived(self, *, urgent: bool) -> None:
        if urgent or self._accounts.waiting in (WaitReason.EMPTY, WaitReason.RETRY, None):
            self.wake()

    def prospects(self, work: Work) -> Go | Wait:
        return decide(work, self._scheduler.situation(self.machine))

    def changed(self) -> Deferred[None]:
        """Fires after the next step or tick."""
        self._listeners.append(listener := Deferred[None]())
        return listener

    def _tick(self) -> None:
        now = self._clock.seconds()
        if now < self.last_tick:  # The clock was set back, and would stretch every wait by as much.
            self.machine = replace(self.machine, due=now, outage_until=-inf)
        self.last_tick = now
        self._tell_listeners()
        woken = self._woken and isinstance(self.machine.state, Choosing)
        if self._step is None and (woken or now >= self.machine.due):
            self._woken = False
            self._step = step = Deferred.fromCoroutine(self._take_step())
            step.addBoth(self._step_ended)

    def _step_ended(self, _: object) -> None:
        self._step = None
        if self.running:
            woken = self._woken and isinstance(self.machine.state, Choosing)
            self._set_timer(0 if woken else max(self.machine.due - self._clock.seconds(), 0))
            self._tell_listeners()

    def _set_timer(self, seconds: float | None) -> None:
        def fire() -> None:
            self.machine = replace(self.machine, due=-inf)
            self._tick()

        if self._timer and self._timer.active():
            self._timer.cancel()
        self._timer = None if seconds is None else self._clock.callLater(seconds, fire)

    def _tell_listeners(self) -> None:
        listeners, self._listeners = self._listeners, []
        for listener in listeners:
            listener.callback(None)

    async def _take_step(self) -> None:
        state = self.machine.state
        try:
            event = await self._guarded_act()
            now, settings = self._clock.seconds(), self._settings()
            self.machine = advance(self.machine, event, now, settings.drain, settings.schedule.next_opening(now))
            self._accounts.note(event, self.job)
            if isinstance(event, Outage):
                await self._scheduler.note_outages(self.machine.outages)
            if isinstance(state, AwaitingFollowOn | Postponing) and isinstance(self.machine.state, Choosing):
                self._accounts.close(state, now)
                if isinstance(state, AwaitingFollowOn) and isinstance(event, Idle) and state.ended.succeeded:
                    await self._scheduler.learn(state.job, now)
        except Exception as error:  # Nothing may stop the drain for good.
            if not isinstance(error, CancelledError | StoreUnavailable):
                logs.crash("drain_error", error)
            wait = self._settings().drain.poll_interval_seconds
            self.machine = replace(self.machine, state=Choosing(), due=self._clock.seconds() + wait)

    async def _guarded_act(self) -> Event:
        try:
            return await self._act()
        except (CancelledError, StoreUnavailable):
            raise
        except Unavailable as failure:
            if not self.running:
                raise CancelledError from None
            if not self.machine.outages:
                logs.warn("outage", cause=failure.cause)
            outage = Outage(failure.retry_after)
            suspect = failure.reply is not None and failure.reply.status not in (429, 502, 503, 504)
        except Exception as error:
            logs.crash("drain_error", error)
            outage, suspect = Outage(), True
        # A fault that this document alone may bring on must not keep it at the head of the line.
        if suspect and (job := self.job) and isinstance(self.machine.state, Starting):
            wait = 2 * self._settings().drain.outage_wait(self.machine.outages + 1)
            await self._worker(job).postpone(job.work, self._clock.seconds() + wait, overdue=False)
        return outage

    async def _act(self) -> Event:
        match self.machine.state:
            case Choosing():
                return await self._scheduler.next(self.machine)
            case Starting(job):
                return await self._worker(job).start(job.work, lambda: self._scheduler.still_allows(job))
            case Polling(job):
                return await self._worker(job).check(job.work)
            case Postponing(job, until, overdue):
                await self._worker(job).postpone(job.work, until, overdue=overdue)
                return Idle()
            case AwaitingFollowOn(job, ended):
                try:
                    running = await self._hindsight.follow_on_running(ended.caller, job.work.bank, ended.since)
                except KeyRefused:  # A key may be allowed to retain, yet not to list operations.
                    running = False
                return Running() if running else Idle()

    def _worker(self, job: Job) -> Worker:
        return self._workers[job.work.kind]
