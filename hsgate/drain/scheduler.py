"""Gathers what the policy needs to know, and remembers what the drain has learnt."""

from collections.abc import Callable
from dataclasses import asdict, replace

from twisted.internet.interfaces import IReactorTime

from hsgate.config.settings import Settings
from hsgate.core import policy
from hsgate.core.busy import FREE_GPU, Gpu, Traffic
from hsgate.core.forecast import Forecast
from hsgate.core.machine import Job, Machine
from hsgate.core.policy import Go, Kind, Situation, Trigger, Wait, WaitReason
from hsgate.drain import signals
from hsgate.drain.controls import Controls
from hsgate.hindsight.http import HttpClient
from hsgate.store import backlog, rows
from hsgate.store.database import Database
from hsgate.telemetry import logs

_OUTAGES_THAT_END_A_FLUSH = 6  # Or it would start again by itself, in the middle of some later day.


class Scheduler:
    def __init__(
        self,
        database: Database,
        controls: Controls,
        client: HttpClient,
        settings: Callable[[], Settings],
        clock: IReactorTime,
    ) -> None:
        self._database = database
        self._controls = controls
        self._client = client
        self._settings = settings
        self._clock = clock
        self._traffic = Traffic()
        self._gpu = Gpu()
        self._turns: dict[str, int] = {}
        self.forecasts: dict[Kind, Forecast] = {"retain": Forecast(), "consolidation": Forecast()}
        self.readings: list[signals.Reading] = []

    async def load(self) -> None:
        for kind in self.forecasts:
            self.forecasts[kind] = Forecast(**await self._database.read(rows.meta, f"{kind}_forecast", {}))

    def recall_began(self) -> None:
        self._traffic = self._traffic.began(self._clock.seconds(), self._settings().drain.quiet_seconds)

    def recall_ended(self) -> None:
        self._traffic = self._traffic.ended(self._clock.seconds())

    async def next(self, machine: Machine) -> Go | Wait:
        """What to do now. The probes are asked only when they alone stand between some work and its start."""
        flushes = list(self._controls.flushes)
        now = self._clock.seconds()
        found = await self._database.read(backlog.candidates, now, flushes, self._turns)
        if found.in_flight:
            return Go(found.in_flight, Trigger.RESUMED)

        ready = [work for work in (*found.documents, *found.owed) if work.not_before <= now]
        done = [scope for scope in flushes if not any(scope.covers(work.bank, work.document) for work in ready)]
        await self._controls.end_flushes(done)

        answer = policy.choose(found.documents, replace(self.situation(machine), owed=found.owed, gpu=FREE_GPU))
        if isinstance(answer, Go) and answer.trigger in (Trigger.WINDOW, Trigger.IDLE) and self._settings().busy:
            await self._sample()
            answer = policy.choose(found.documents, replace(self.situation(machine), owed=found.owed))
        elif isinstance(answer, Wait) and answer.reason not in (WaitReason.SPACING, WaitReason.RECALL):
            self._gpu = Gpu()  # Nobody is watching the GPU, so what was seen of it goes stale.
        if isinstance(answer, Go):
            self._turns = policy.after_turn(self._turns, answer.work.bank)
        return answer

    async def note_outages(self, count: int) -> None:
        if count >= _OUTAGES_THAT_END_A_FLUSH:
            await self._controls.end_flushes(self._controls.flushes)

    async def explain(self, machine: Machine) -> Go | Wait:
        """The same answer as `next`, without acting on anything."""
        found = await self._database.read(
            backlog.candidates, self._clock.seconds(), self._controls.flushes, self._turns
        )
        return policy.choose(found.documents, replace(self.situation(machine), owed=found.owed))

    def situation(self, machine: Machine) -> Situation:
        settings = self._settings()
        return Situation(
            now=self._clock.seconds(),
            schedule=settings.schedule,
            drain=settings.drain,
            paused_until=self._controls.paused_until,
            flushes=self._controls.flushes,
            outage_until=machine.outage_until,
            cooldown_until=machine.cooldown_until,
            last_ended=machine.last_ended,
            last_started=machine.last_started,
            traffic=self._traffic,
            gpu=self._gpu if settings.busy else FREE_GPU,
            retains=self.forecasts["retain"],
            consolidations=self.forecasts["consolidation"],
            turns=self._turns,
        )

    def still_allows(self, job: Job) -> bool:
        if policy.is_flushing(job.work, self._controls.flushes):
            return True
        if job.trigger is Trigger.FLUSH or self._controls.paused:
            return False
        return job.trigger is not Trigger.WINDOW or self._settings().schedule.current(self._clock.seconds()) is not None

    async def learn(self, job: Job, ended: float) -> None:
        if not job.undisturbed or ended < job.started:
            return
        kind = job.work.kind
        self.forecasts[kind] = self.forecasts[kind].learn(job.work.size, ended - job.started)
        await self._database.write(rows.set_meta, f"{kind}_forecast", asdict(self.forecasts[kind]))

    async def _sample(self) -> None:
        before = {reading.probe.model_dump_json(): reading.error for reading in self.readings}
        self.readings = await signals.read_all(self._client, self._settings().busy)
        for reading in self.readings:
            if reading.error != before.get(reading.probe.model_dump_json()):
                logs.warn(
                    "probe_failed" if reading.error else "probe_back", metric=reading.probe.metric, cause=reading.error
                )
        self._gpu = self._gpu.sampled(
            self._clock.seconds(),
            busy=any(reading.busy for reading in self.readings),
            failed=any(reading.error for reading in self.readings),
        )
