"""Owns the schedule, the busy signals and the forecasts, and builds the situation that the drain and status share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from math import inf

from cachetools import LRUCache

from hsgate.core import Component
from hsgate.gpu.activity import BusySignals
from hsgate.gpu.arbiter import Arbiter, Claimant, DrainWork
from hsgate.gpu.usage import ModelUsage
from hsgate.gpu.waits import Wait, WaitReason
from hsgate.gpu.watch import SignalWatch
from hsgate.hindsight.backoff import Backoff
from hsgate.hindsight.jobs import ModelJob
from hsgate.queue import meta
from hsgate.queue.model import Kind
from hsgate.schedule import backlog, batches, policy
from hsgate.schedule.controls import Controls
from hsgate.schedule.durations import DurationModel
from hsgate.schedule.policy import Demand, Go, Job, LastWrite, Pace, Situation, Trigger, Work
from hsgate.schedule.windows import Schedule
from hsgate.times import iso

_SLOW_READ_SECONDS = 60
_READINGS_IN_A_LULL = 3
_AWAITING_IDLE = (WaitReason.OUTSIDE_WINDOW, WaitReason.DOES_NOT_FIT)
_DOCUMENTS_WATCHED = 10_000
_OVERTAKING_SECONDS = 30


@dataclass(kw_only=True, eq=False)
class Scheduler(Component):
    """Tells the drain what to do next, by `policy`. Status asks it for the same situation that the drain acts on."""

    controls: Controls
    backoff: Backoff
    busy: SignalWatch
    windows: SignalWatch
    arbiter: Arbiter
    usage: ModelUsage
    duration_models: dict[str, DurationModel] = field(default_factory=dict)
    batch_limit: int = batches.MOST_DOCUMENTS
    pace: Pace = field(default_factory=Pace)
    demands: dict[Demand, float] = field(default_factory=dict)
    """The requests that wait for queued writes, each with since when."""
    _is_reading_busy: bool = False
    _overtaken_until: float = -inf
    _last_writes: LRUCache[tuple[str, str], LastWrite] = field(default_factory=lambda: LRUCache(_DOCUMENTS_WATCHED))
    _turns: dict[str, int] = field(default_factory=dict)

    @property
    def schedule(self) -> Schedule:
        settings = self.settings()
        passing = [each.signal for each in self.windows.readings if each.passes]
        return Schedule.of(settings, passing, self.clock.skew)

    def next_window_text(self) -> str:
        now, schedule = self.clock.seconds(), self.schedule
        if schedule.current(now):
            return "now"
        opening = schedule.next_opening(now)
        return iso(round(opening + schedule.skew), schedule.zone) if opening else "never"

    async def load(self) -> None:
        for label in {kind.label for kind in Kind}:
            self.duration_models[label] = DurationModel(**await self.database.read(meta.get, f"{label}_forecast", {}))

    def note_write(self, bank: str, document: str, *, is_final: bool) -> None:
        now, before = self.clock.seconds(), self._last_writes.get((bank, document))
        follows_another = before is not None and now < before.at + self.settings().drain.settle_seconds
        self._last_writes[bank, document] = LastWrite(now, follows_another, is_final)

    @contextmanager
    def demanding(self, demand: Demand) -> Iterator[None]:
        self.demands[demand] = self.clock.seconds()
        end_wait = self.arbiter.person_waits(ModelJob.RETAIN)
        try:
            yield
        finally:
            end_wait()
            del self.demands[demand]

    async def choose_for(self, demand: Demand, situation: Situation) -> Go | Wait:
        works = await self.database.read(backlog.demanded, demand, situation.now)
        return policy.choose(works, replace(situation, pending_consolidations=()))

    async def situation(self) -> Situation:
        consolidations = await self.database.read(backlog.consolidations, self.clock.seconds())
        return replace(self.situation_in_memory(), pending_consolidations=consolidations)

    def situation_in_memory(self) -> Situation:
        return Situation(
            now=self.clock.seconds(),
            schedule=self.schedule,
            drain=self.settings().drain,
            paused_until=self.controls.paused_until,
            flushes=self.controls.flushes,
            demands=list(self.demands),
            outage_until=self.backoff.until,
            cooldown_until=self.pace.cooldown_until,
            last_ended=self.pace.last_ended,
            last_started=self.pace.last_started,
            gpu=self.arbiter.state,
            duration_models=self.duration_models,
            turns=self._turns,
            last_writes=self._last_writes,
        )

    async def next(self) -> Go | Wait:
        """What to do now. The busy signals are read only when they alone stand between some work and its start."""
        flushes, now = self.controls.flushes, self.clock.seconds()
        found = await self.database.read(backlog.candidates, now, flushes, list(self.demands), self._turns)
        if found.in_flight:
            return Go(found.in_flight, Trigger.RESUMED)

        situation = await self.situation()
        ready = [
            work
            for work in (*found.documents, *situation.pending_consolidations)
            if work.not_before <= now and not (work.stuck or work.needs_key)
        ]
        await self.controls.end_flushes([s for s in flushes if not any(policy.is_flushing(w, [s]) for w in ready)])

        answer = policy.choose_for_a_free_gpu(found.documents, situation)
        has_signals = self.settings().busy or self.settings().window_signals
        if has_signals and (isinstance(answer, Wait) or answer.trigger in policy.OFF_PEAK):
            await self.busy.read_new_and_failing()
            await self.windows.read(unless_within=0 if ready else _SLOW_READ_SECONDS)
            situation = await self.situation()
            answer = policy.choose_for_a_free_gpu(found.documents, situation)
        # The signals would count a background call as somebody's use of the GPU.
        if self.settings().busy and policy.needs_signals(answer) and not self.usage.calls.running:
            await self._read_busy_signals(found.documents, situation)
            situation = await self.situation()
        is_overdue = isinstance(answer, Go) and policy.claim_for_all(ready, situation).is_overdue
        self.arbiter.note_overdue(Claimant.DRAIN, has_overdue_work=is_overdue)
        step = policy.next_step(answer, found.documents, situation, None)
        if step.signals_lapse:
            self._is_reading_busy = False
            self.arbiter.signals_lapsed()
        answer = step.answer

        if isinstance(answer, Wait):
            return answer
        self._turns = policy.after_turn(self._turns, answer.work.bank)
        if answer.work.kind is Kind.CONSOLIDATION:
            return answer
        others = []
        if answer.work.kind is Kind.RETAIN:
            others = await self.database.read(backlog.batchable, answer.work, list(self.demands), now, self.batch_limit)
            answer = batches.fill(answer, others[: self.batch_limit - 1], situation)
        later = policy.consolidates_later(answer.work, [*others, *found.documents], situation)
        overtakes = policy.is_demanded(answer.work, self.demands) and now < self._overtaken_until
        return Go(replace(answer.work, consolidates_later=later, overtakes=overtakes), answer.trigger)

    async def tell_arbiter_of(self, job: Job, *, is_following_on: bool) -> None:
        """Tell the arbiter of the drain's operation.

        While the operation's calls are held, it has the priority of any work that waits behind it.
        """
        situation, works = self.situation_in_memory(), [job.work]
        if self.usage.calls.is_holding:
            found = await self.database.read(backlog.candidates, situation.now, situation.flushes, [], self._turns)
            works += [work for work in found.documents if work.not_before <= situation.now]
        claim = policy.claim_for_all(works[job.trigger is Trigger.RESUMED :], situation)  # That work has no age.
        seconds_left = policy.seconds_for(job.work, situation) - job.seconds_of_work(situation.now)
        work = DrainWork(
            claim,
            job.started,
            seconds_left=max(seconds_left, 0),
            more_writes_follow=job.work.consolidates_later,
            is_synchronous=job.work.kind is Kind.MULTI_ITEM and not is_following_on,
        )
        self.arbiter.note_overdue(Claimant.DRAIN, has_overdue_work=claim.is_overdue)
        self.arbiter.drain_does(work)

    def is_in_a_persons_way(self, job: Job) -> bool:
        """Whether a request waits for other writes than the job's, which may then overtake the job for a while.

        That applies only with the model proxy, which may be holding the job's calls.
        """
        if not (self.settings().model and self.demands) or policy.is_demanded(job.work, self.demands):
            return False
        self._overtaken_until = self.clock.seconds() + _OVERTAKING_SECONDS
        return True

    def seconds_not_at_work(self) -> float:
        """The total time for which the model proxy has held Hindsight's calls, or the machine has slept."""
        return self.usage.held_seconds(self.clock.seconds_awake()) + self.clock.seconds_asleep()

    def still_allows(self, job: Job) -> bool:
        if policy.is_flushing(job.work, self.controls.flushes):
            return True
        if job.trigger is Trigger.FLUSH or self.controls.paused:
            return False
        return (
            job.trigger not in (Trigger.WINDOW, Trigger.RESUMED)
            or self.schedule.current(self.clock.seconds()) is not None
        )

    async def learn(self, job: Job, size: int | None) -> None:
        label, seconds = job.work.kind.label, job.seconds_of_work(self.clock.seconds())
        if job.undisturbed:
            self.duration_models[label] = self.duration_models[label].learn(size or job.work.size, seconds)
            await self.database.write(meta.put, f"{label}_forecast", asdict(self.duration_models[label]))

    async def _read_busy_signals(self, works: Sequence[Work], situation: Situation) -> None:
        """Read the busy signals: seldom while they only count towards a lull, since a reading may wake a model."""
        answer, rest = policy.choose(works, situation), 0.0
        if self._is_reading_busy and isinstance(answer, Wait) and answer.reason in _AWAITING_IDLE:
            rest = (situation.drain.idle_seconds or 0) / _READINGS_IN_A_LULL
        readings, self._is_reading_busy = await self.busy.read(unless_within=rest), True
        self.arbiter.signals_were_read(BusySignals.of(readings), max((each.at for each in readings), default=-inf))
