"""The gate's state, as the admin API shows it. It gathers the facts, and `core/` has the verdict and the sentences."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from math import isfinite

from hsgate.config.settings import Settings
from hsgate.core import health, outlook, policy, prose, sentences
from hsgate.core.forecast import size_together
from hsgate.core.machine import AwaitingFollowOn, Job
from hsgate.core.outlook import Start
from hsgate.core.periods import Period
from hsgate.core.policy import Situation, Wait, WaitReason, Work
from hsgate.core.sentences import Sentences
from hsgate.core.windows import DAY
from hsgate.core.writes import Json
from hsgate.drain.loop import Drain
from hsgate.drain.scheduler import Scheduler
from hsgate.drain.stuck import Stuck
from hsgate.hindsight.server_info import ServerInfo
from hsgate.store import history, no_facts, plan, reports, search
from hsgate.store.database import Database
from hsgate.telemetry.refusals import Refusals
from hsgate.telemetry.unpaced import Unpaced

_BANKS_SHOWN = 50


@dataclass(frozen=True, slots=True)
class Activity:
    job: Job | None
    wait: Wait | None
    works: list[Work]

    @property
    def state(self) -> str:
        states = {WaitReason.PAUSED: "paused", WaitReason.EMPTY: "idle", WaitReason.SPACING: "draining"}
        return states.get(self.wait.reason, "waiting") if self.wait else "draining"


@dataclass(frozen=True, kw_only=True)
class Status:
    database: Database
    drain: Drain
    scheduler: Scheduler
    stuck: Stuck
    server: ServerInfo
    refusals: Refusals
    unpaced: Unpaced
    settings: Callable[[], Settings]

    async def report(self, *, with_names: bool) -> Json:
        """Without names, it holds nothing that says whose memories are queued."""
        await self.server.refresh_health()
        counts, savings, text_bytes, periods = await self.database.read(
            lambda db: (reports.counts(db), reports.savings(db), search.text_bytes(db), history.periods(db, 1))
        )
        situation, stuck, settings = await self.drain.situation(), await self.stuck.report(), self.settings()
        activity, say, last = await self.activity(situation), self.sentences(situation), next(iter(periods), None)
        now, schedule, wait = situation.now, situation.schedule, activity.wait
        start = (
            self.scheduler.next_start(activity.works, situation)
            if wait or not activity.job
            else Start(now, activity.job.trigger)
        )
        operations, seconds = await self._estimate(counts, situation)
        done_at = outlook.done_by(start, seconds, situation) if start and seconds is not None else None
        next_end = next(
            (span.end for span in schedule.upcoming(now) if span.start > now or not isfinite(span.end)), None
        )
        problems = await self._problems(counts, len(stuck), last)
        verdict = problems[0] if problems else health.HEALTHY
        shown = {
            key: getattr(counts, key) for key in ("documents", "writes", "inflight", "set_aside", "consolidations")
        }
        exceeded = settings.recall_queued and text_bytes > search.SEARCHABLE_BYTES
        report: Json = {
            "verdict": asdict(verdict),
            "problems": [asdict(problem) for problem in problems],
            "now": self._wall(now),
            "timezone": str(schedule.zone),
            "state": activity.state,
            "reason": wait and wait.reason,
            "explanation": say.explanation(wait, running=bool(activity.job)),
            "until": self._wall(wait.until if wait else None),
            "next_at": self._wall(start.at if start else None),
            "done_at": self._wall(done_at),
            "paused": self.scheduler.controls.paused,
            "flushing": bool(situation.flushes),
            "hindsight_reachable": self.server.reachable,
            "in_window": schedule.current(now) is not None,
            "next_window": self._wall(schedule.next_opening(now)),
            "windows": [
                {"start": self._wall(max(span.start, now - DAY)), "end": self._wall(min(span.end, now + DAY))}
                for span in schedule.upcoming(now - DAY / 4)
                if span.start < now + DAY
            ],
            "counts": shown | {"bytes": counts.size},
            "oldest_write_at": self._wall(counts.oldest_at),
            "estimated_operations": operations,
            "estimated_seconds": seconds,
            "fits_next_window": None
            if seconds is None or next_end is None
            else not operations or (done_at is not None and done_at <= next_end),
            "savings": savings,
            "searchable": {"limit_bytes": search.SEARCHABLE_BYTES, "exceeded": exceeded},
            "unpaced": self.unpaced.report(),
        }
        lines = [
            ("Next", wait and wait.reason is not WaitReason.SPACING and say.next(wait, start)),
            ("Queue", operations and say.queue(report["counts"], counts.oldest_at)),
            ("Estimate", say.estimate(operations, seconds, done_at)),
            ("Last", last and f"{last.title(schedule.zone)}: {last.outcome()}"),
            ("Savings", sentences.savings(savings)),
            (
                "Recall",
                exceeded and f"Only the newest {search.SEARCHABLE_BYTES / 1e6:g} MB of the queued text is searched.",
            ),
            *(
                ("Unpaced", f"{prose.count(each['requests'], 'request')}. {each['explanation']}")
                for each in report["unpaced"]
            ),
        ]
        if with_names:
            report |= await self._names(activity.job) | {"stuck": stuck}
            lines = [
                ("Running", report["running"] and _describe_job(report["running"], report["now"], activity.job)),
                *(("Stuck", work["text"]) for work in stuck),
                *lines,
                *(("Signal", each["text"]) for each in (*report["probes"], *report["window_signals"])),
                ("No facts", _describe_no_facts(report["no_facts"])),
            ]
        return report | {"lines": [{"label": label, "text": text} for label, text in lines if text]}

    async def activity(self, situation: Situation) -> Activity:
        """A brief poll of a stuck operation does not count as a job."""
        job = self.drain.job if self.drain.job and not self.drain.job.work.stuck else None
        works, controls = await self.scheduler.candidates(situation), self.scheduler.controls
        answer = None if job else policy.choose(works, situation)
        wait = answer if isinstance(answer, Wait) else None
        if controls.paused and not situation.flushes:
            wait = Wait(WaitReason.PAUSED, controls.paused_until if isfinite(controls.paused_until) else None)
        elif job and situation.outage_until > situation.now:
            wait = Wait(WaitReason.OUTAGE, situation.outage_until)
        return Activity(job, wait, works)

    def sentences(self, situation: Situation) -> Sentences:
        return Sentences(situation, bool(self.settings().windows), bool(self.settings().window_signals))

    async def _estimate(self, counts: reports.Counts, situation: Situation) -> tuple[int, float | None]:
        """Operations and seconds. The oldest documents are planned, and stand for the rest."""
        sample = await self.database.scan(plan.sample, situation.drain.max_append_tokens)
        banks = await self.database.read(reports.banks) if situation.drain.consolidate else []
        retains = outlook.operations_for(sample.documents, situation, self.scheduler.batch_limit)
        others = outlook.consolidations_for({row["bank"]: row["bytes"] for row in banks if row["writes"]}, situation)
        chunk = size_together([0])
        whole, part = counts.size + chunk * counts.documents, sample.size + chunk * len(sample.documents)
        scale = max(whole / part, 1) if part and sample.writes < counts.writes else 1
        first, second = (outlook.seconds_for(each, situation) for each in (retains, others))
        seconds = None if first is None or second is None else first * scale + second
        return round(len(retains) * scale) + len(others), seconds

    async def _problems(self, counts: reports.Counts, stuck: int, last: Period | None) -> list[health.Problem]:
        settings = self.settings()
        signals = self.scheduler.readings([*settings.busy, *settings.window_signals])
        symptoms = health.Symptoms(
            full=not await self.database.can_accept(),
            unreachable=self.server.reachable is False,
            unhealthy=not self.server.healthy,
            outage=bool(self.drain.machine.outages and (counts.writes or counts.consolidations)),
            failed_flush=last.failure() if last and counts.writes else None,
            refusals=self.refusals.recent(),
            stuck=stuck,
            set_aside=counts.set_aside,
            failing=await self.database.read(reports.failing),
            signal_faults=[f"{each.signal.name} fails: {each.error}" for each in signals if each.error],
        )
        return list(health.problems(symptoms))

    async def _names(self, job: Job | None) -> Json:
        settings, readings, now = self.settings(), self.scheduler.readings, self.drain.clock.seconds()
        following = isinstance(self.drain.machine.state, AwaitingFollowOn)
        return {
            "running": job
            and {
                "kind": "follow_on" if following else job.work.kind.label,
                "bank": job.work.bank,
                "document": job.work.document or None,
                "why": job.trigger,
                "since": self._wall(job.started),
            },
            "banks": await self.database.read(reports.banks, _BANKS_SHOWN),
            "probes": [each.summary(for_window=False, now=now) for each in readings(settings.busy)],
            "window_signals": [each.summary(for_window=True, now=now) for each in readings(settings.window_signals)],
            "no_facts": await self.database.read(no_facts.get),
        }

    def _wall(self, seconds: float | None) -> float | None:
        return None if seconds is None else self.drain.clock.to_wall(seconds)


def _describe_job(running: Json, now: float, job: Job | None) -> str:
    what = "What follows the delivery" if running["kind"] == "follow_on" else f"The {running['kind']}"
    where = prose.place(running["bank"], [running["document"]] if running["document"] else [])
    batch = " and its batch" * bool(job and job.work.others)
    return f"{what} of {where}{batch}, for {prose.duration(now - running['since'])}."


def _describe_no_facts(found: Json) -> str | None:
    names = ", ".join(prose.place(each["bank"], [each["document"]]) for each in found["latest"][:3])
    return f"{prose.count(found['count'], 'document')} gave none, most lately {names}." if names else None
