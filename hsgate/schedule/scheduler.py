"""Owns the schedule, the busy signals and the forecasts, and builds the situation that the drain and status share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from math import inf
from typing import Protocol

from hsgate.clock import Clock
from hsgate.config.settings import Settings, Signal
from hsgate.gpu import signals
from hsgate.gpu.activity import FREE_GPU, BusySignals, Gpu, Traffic
from hsgate.gpu.readings import Reading
from hsgate.gpu.usage import ModelUsage
from hsgate.hindsight.backoff import Backoff
from hsgate.hindsight.http import HttpClient
from hsgate.queue import meta
from hsgate.queue.database import Database
from hsgate.queue.model import Kind
from hsgate.schedule import backlog, batches, policy
from hsgate.schedule.controls import Controls
from hsgate.schedule.durations import DurationModel
from hsgate.schedule.policy import Demand, Go, Job, Situation, Trigger, Wait
from hsgate.schedule.windows import Schedule
from hsgate.telemetry import logs

_SLOW_READ_SECONDS = 60


class Pace(Protocol):
    """What the drain's recent operations mean for its next."""

    @property
    def cooldown_until(self) -> float: ...
    @property
    def last_started(self) -> float: ...
    @property
    def last_ended(self) -> float: ...


@dataclass(kw_only=True)
class Scheduler:
    database: Database
    controls: Controls
    backoff: Backoff
    http: HttpClient
    usage: ModelUsage
    settings: Callable[[], Settings]
    clock: Clock
    duration_models: dict[str, DurationModel] = field(default_factory=dict)
    batch_limit: int = batches.MOST_DOCUMENTS
    _readings: list[Reading] = field(default_factory=list)
    _windows_read_at: float = -inf
    _traffic: Traffic = field(default_factory=Traffic)
    _gpu: Gpu = field(default_factory=Gpu)
    _demands: list[Demand] = field(default_factory=list)
    _turns: dict[str, int] = field(default_factory=dict)

    @property
    def schedule(self) -> Schedule:
        settings = self.settings()
        passing = [each.signal for each in self.readings(settings.window_signals) if each.passes]
        return Schedule.of(settings, passing, self.clock.skew)

    def readings(self, wanted: Sequence[Signal]) -> list[Reading]:
        """The last of each, for those that have been read."""
        return [reading for signal in wanted for reading in self._readings if reading.signal == signal]

    async def load(self) -> None:
        for label in {kind.label for kind in Kind}:
            self.duration_models[label] = DurationModel(**await self.database.read(meta.get, f"{label}_forecast", {}))

    def recall_began(self) -> None:
        self._traffic = self._traffic.began(self.clock.seconds(), self.settings().drain.quiet_seconds)

    def recall_ended(self) -> None:
        self._traffic = self._traffic.ended(self.clock.seconds())

    @contextmanager
    def demanding(self, demand: Demand) -> Iterator[None]:
        self._demands.append(demand)
        try:
            yield
        finally:
            self._demands.remove(demand)

    async def choose_for(self, demand: Demand, situation: Situation) -> Go | Wait:
        works = await self.database.read(backlog.demanded, demand, situation.now)
        return policy.choose(works, replace(situation, pending_consolidations=()))

    async def situation(self, pace: Pace) -> Situation:
        consolidations = await self.database.read(backlog.consolidations, self.clock.seconds())
        return replace(self.situation_in_memory(pace), pending_consolidations=consolidations)

    def situation_in_memory(self, pace: Pace) -> Situation:
        return Situation(
            now=self.clock.seconds(),
            schedule=self.schedule,
            drain=self.settings().drain,
            paused_until=self.controls.paused_until,
            flushes=self.controls.flushes,
            demands=list(self._demands),
            outage_until=self.backoff.until,
            cooldown_until=pace.cooldown_until,
            last_ended=pace.last_ended,
            last_started=pace.last_started,
            traffic=self._traffic,
            people=self.usage.people,
            gpu=self._gpu if self.settings().busy else FREE_GPU,
            duration_models=self.duration_models,
            turns=self._turns,
        )

    async def next(self, pace: Pace) -> Go | Wait:
        """What to do now. The busy signals are read only when they alone stand between some work and its start."""
        flushes, now = self.controls.flushes, self.clock.seconds()
        found = await self.database.read(backlog.candidates, now, flushes, list(self._demands), self._turns)
        if found.in_flight:
            return Go(found.in_flight, Trigger.RESUMED)

        situation = await self.situation(pace)
        ready = [
            work
            for work in (*found.documents, *situation.pending_consolidations)
            if work.not_before <= now and not (work.stuck or work.needs_key)
        ]
        await self.controls.end_flushes([s for s in flushes if not any(policy.is_flushing(w, [s]) for w in ready)])

        answer = policy.choose_for_a_free_gpu(found.documents, situation)
        if (isinstance(answer, Wait) or answer.trigger in policy.OFF_PEAK) and await self._read_if_due(bool(ready)):
            situation = await self.situation(pace)
        busy_signals = None
        if self.settings().busy and policy.needs_signals(found.documents, situation):
            busy_signals = BusySignals.of(await self._read(self.settings().busy))
            situation = await self.situation(pace)
        step = policy.next_step(found.documents, situation, busy_signals)
        if busy_signals or step.signals_lapse:
            self._gpu = step.gpu
        answer, situation = step.answer, replace(situation, gpu=step.gpu)

        if isinstance(answer, Go):
            self._turns = policy.after_turn(self._turns, answer.work.bank)
        if isinstance(answer, Go) and answer.work.kind is Kind.RETAIN:
            others = await self.database.read(
                backlog.batchable, answer.work, list(self._demands), now, self.batch_limit - 1
            )
            answer = batches.fill(answer, others, situation)
        return answer

    async def is_gpu_busy(self) -> bool:
        return BusySignals.of(await self._read(self.settings().busy)).busy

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

    async def _read_if_due(self, work_waits: bool) -> bool:
        """The windows' signals, and any that is new or failing, so that status shows a fault and its end."""
        settings, now = self.settings(), self.clock.seconds()
        due = [signal for signal in (*settings.busy, *settings.window_signals) if not self.readings([signal])]
        failing = [each for each in self.readings(settings.busy) if each.error and not each.too_slow]
        due += [each.signal for each in failing if now >= each.at + _SLOW_READ_SECONDS]
        if now >= self._windows_read_at + (settings.drain.poll_interval_seconds if work_waits else _SLOW_READ_SECONDS):
            self._windows_read_at = now
            due += settings.window_signals
        return bool(due and await self._read(due))

    async def _read(self, wanted: Sequence[Signal]) -> list[Reading]:
        readings = await signals.read_all(self.http, wanted)
        for reading in readings:
            if reading.error != next((each.error for each in self.readings([reading.signal])), None):
                logs.warn(
                    "probe_failed" if reading.error else "probe_back", metric=reading.signal.name, cause=reading.error
                )
            self._readings = [
                replace(reading, at=self.clock.seconds()),
                *(each for each in self._readings if each.signal != reading.signal),
            ]
        return readings
