"""Owns the schedule, the busy signals and the forecasts, and builds the situation that the drain and status share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace

from hsgate.clock import Clock
from hsgate.config.settings import Settings
from hsgate.core import policy
from hsgate.core.busy import FREE_GPU, Gpu, Traffic
from hsgate.core.forecast import Forecast
from hsgate.core.machine import Job, Machine
from hsgate.core.policy import Demand, Go, Situation, Trigger, Wait, WaitReason
from hsgate.core.windows import Schedule
from hsgate.core.writes import Kind
from hsgate.drain import signals
from hsgate.drain.controls import Controls
from hsgate.hindsight.http import HttpClient
from hsgate.store import backlog, meta
from hsgate.store.database import Database
from hsgate.telemetry import logs

_OUTAGES_THAT_END_A_FLUSH = 6  # Or it would start again by itself, in the middle of some later day.


@dataclass(kw_only=True)
class Scheduler:
    database: Database
    controls: Controls
    http: HttpClient
    settings: Callable[[], Settings]
    clock: Clock
    forecasts: dict[str, Forecast] = field(default_factory=dict)
    readings: list[signals.Reading] = field(default_factory=list)
    _traffic: Traffic = field(default_factory=Traffic)
    _gpu: Gpu = field(default_factory=Gpu)
    _demands: list[Demand] = field(default_factory=list)
    _turns: dict[str, int] = field(default_factory=dict)

    @property
    def schedule(self) -> Schedule:
        return replace(self.settings().schedule, skew=self.clock.skew)

    async def load(self) -> None:
        for label in {kind.label for kind in Kind}:
            self.forecasts[label] = Forecast(**await self.database.read(meta.get, f"{label}_forecast", {}))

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

    async def prospects(self, demand: Demand, situation: Situation) -> Go | Wait:
        works = await self.database.read(backlog.demanded, demand, situation.now)
        return policy.choose(works, replace(situation, pending_consolidations=()))

    async def situation(self, machine: Machine) -> Situation:
        consolidations = await self.database.read(backlog.consolidations, self.clock.seconds())
        return Situation(
            now=self.clock.seconds(),
            schedule=self.schedule,
            drain=self.settings().drain,
            paused_until=self.controls.paused_until,
            flushes=self.controls.flushes,
            outage_until=machine.outage_until,
            cooldown_until=machine.cooldown_until,
            last_ended=machine.last_ended,
            last_started=machine.last_started,
            traffic=self._traffic,
            gpu=self._gpu if self.settings().busy else FREE_GPU,
            forecasts=self.forecasts,
            pending_consolidations=consolidations,
            turns=self._turns,
        )

    async def next(self, machine: Machine) -> Go | Wait:
        """What to do now. The probes are asked only when they alone stand between some work and its start."""
        flushes, now = self.controls.flushes, self.clock.seconds()
        found = await self.database.read(backlog.candidates, now, flushes, list(self._demands), self._turns)
        if found.in_flight:
            return Go(found.in_flight, Trigger.RESUMED)

        situation = await self.situation(machine)
        ready = [work for work in (*found.documents, *situation.pending_consolidations) if work.not_before <= now]
        await self.controls.end_flushes([s for s in flushes if not any(policy.is_flushing(w, [s]) for w in ready)])

        answer = policy.choose(found.documents, replace(situation, gpu=FREE_GPU))
        if isinstance(answer, Go) and answer.trigger in (Trigger.WINDOW, Trigger.IDLE) and self.settings().busy:
            await self._read_probes()
            answer = policy.choose(found.documents, await self.situation(machine))
        elif isinstance(answer, Wait) and answer.reason not in (WaitReason.SPACING, WaitReason.RECALL):
            self._gpu = Gpu()  # The probes are not being read, so their last readings go stale.
        if isinstance(answer, Go):
            self._turns = policy.after_turn(self._turns, answer.work.bank)
        return answer

    async def explain(self, situation: Situation) -> Go | Wait:
        """The same answer as `next`, without acting on anything."""
        found = await self.database.read(
            backlog.candidates, situation.now, situation.flushes, list(self._demands), situation.turns
        )
        return policy.choose(found.documents, situation)

    async def note_outages(self, count: int) -> None:
        if count >= _OUTAGES_THAT_END_A_FLUSH:
            await self.controls.end_flushes(self.controls.flushes)

    def still_allows(self, job: Job) -> bool:
        if policy.is_flushing(job.work, self.controls.flushes):
            return True
        if job.trigger is Trigger.FLUSH or self.controls.paused:
            return False
        return job.trigger is not Trigger.WINDOW or self.schedule.current(self.clock.seconds()) is not None

    async def learn(self, job: Job) -> None:
        label, seconds = job.work.kind.label, self.clock.seconds() - job.started
        if job.undisturbed:
            self.forecasts[label] = self.forecasts[label].learn(job.work.size, seconds)
            await self.database.write(meta.put, f"{label}_forecast", asdict(self.forecasts[label]))

    async def _read_probes(self) -> None:
        before = {reading.probe.model_dump_json(): reading.error for reading in self.readings}
        self.readings = await signals.read_all(self.http, self.settings().busy)
        for reading in self.readings:
            if reading.error != before.get(reading.probe.model_dump_json()):
                event = "probe_failed" if reading.error else "probe_back"
                logs.warn(event, metric=reading.probe.metric, cause=reading.error)
        busy, failed = any(r.busy for r in self.readings), any(r.error for r in self.readings)
        self._gpu = self._gpu.sampled(self.clock.seconds(), busy=busy, failed=failed)
