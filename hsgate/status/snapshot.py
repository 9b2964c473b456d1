"""The gate's state, as the admin API shows it. It gathers the facts, and `core/` has the verdict and the sentences."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from math import isfinite

from hsgate import prose
from hsgate.config.settings import Settings
from hsgate.drain import history, no_facts
from hsgate.drain.history import Period
from hsgate.drain.loop import Drain
from hsgate.drain.machine import AwaitingFollowOn
from hsgate.drain.stuck import Stuck
from hsgate.hindsight.monitor import Monitor
from hsgate.queue.database import Database
from hsgate.queue.model import Json
from hsgate.recall.search import Search
from hsgate.recall.searchable import SEARCHABLE_BYTES
from hsgate.schedule import policy
from hsgate.schedule.durations import size_together
from hsgate.schedule.policy import Job, Situation, Wait, WaitReason, Work
from hsgate.schedule.scheduler import Scheduler
from hsgate.status import estimate, queries, sample, sentences, verdict
from hsgate.status.counts import Refusals, Unpaced
from hsgate.status.estimate import Start
from hsgate.status.sentences import Sentences
from hsgate.times import DAY

_BANKS_SHOWN = 50
_COUNTS_SHOWN = ("documents", "writes", "inflight", "set_aside", "consolidations")
_PARTLY_SEARCHED = f"Only the newest {SEARCHABLE_BYTES / 1e6:g} MB of a bank's queued text is searched."


@dataclass(frozen=True, slots=True)
class Activity:
    job: Job | None
    wait: Wait | None
    works: list[Work]

    @property
    def state(self) -> str:
        states = {WaitReason.PAUSED: "paused", WaitReason.EMPTY: "idle", WaitReason.SPACING: "draining"}
        return states.get(self.wait.reason, "waiting") if self.wait else "draining"


@dataclass(frozen=True, slots=True)
class Prospect:
    """When the backlog will begin to go, what it will take, and when it will be done."""

    start: Start | None
    operations: int
    seconds: float | None
    done_at: float | None


@dataclass(frozen=True, kw_only=True)
class Status:
    database: Database
    drain: Drain
    scheduler: Scheduler
    stuck: Stuck
    monitor: Monitor
    refusals: Refusals
    unpaced: Unpaced
    search: Search
    settings: Callable[[], Settings]

    async def report(self, *, with_names: bool) -> Json:
        """Without names, it holds nothing that says whose memories are queued."""
        await self.monitor.observe_briefly()
        counts, savings, periods = await self.database.read(
            lambda db: (queries.counts(db), queries.savings(db), history.periods(db, 1))
        )
        situation, stuck, last = await self.drain.situation(), await self.stuck.report(), next(iter(periods), None)
        activity, say, stamp = await self.activity(situation), self.sentences(situation), self.drain.clock.stamp
        prospect, wait = await self._prospect(activity, counts, situation), activity.wait
        problems = await self._problems(counts, len(stuck), last)
        exceeded = self.settings().recall_queued and self.search.any_full
        report: Json = {
            "verdict": asdict(problems[0] if problems else verdict.HEALTHY),
            "problems": [asdict(problem) for problem in problems],
            "state": activity.state,
            "reason": wait and wait.reason,
            "explanation": say.explanation(wait, running=bool(activity.job)),
            "until": stamp(wait.until if wait else None),
            "paused": self.scheduler.controls.paused,
            "flushing": bool(situation.flushes),
            "hindsight_reachable": self.monitor.reachable,
            **self._times(situation, prospect),
            "counts": {key: getattr(counts, key) for key in _COUNTS_SHOWN} | {"bytes": counts.size},
            "oldest_write_at": stamp(counts.oldest_at),
            "savings": savings,
            "searchable": {"limit_bytes": SEARCHABLE_BYTES, "exceeded": exceeded},
            "unpaced": self.unpaced.report(),
        }
        lines: list[tuple[str, object]] = [
            ("Next", wait and wait.reason is not WaitReason.SPACING and say.next(wait, prospect.start)),
            ("Queue", prospect.operations and say.queue(report["counts"], counts.oldest_at)),
            ("Estimate", say.estimate(prospect.operations, prospect.seconds, prospect.done_at)),
            ("Last", last and f"{last.title(situation.schedule.zone)}: {last.outcome()}"),
            ("Savings", sentences.savings(savings)),
            ("Recall", exceeded and _PARTLY_SEARCHED),
            *(("Unpaced", _describe_unpaced(each)) for each in report["unpaced"]),
        ]
        if with_names:
            report |= await self._names(activity.job) | {"stuck": stuck}
            lines = _with_names(lines, report, activity.job)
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

    def next_start(self, works: Sequence[Work], situation: Situation) -> Start | None:
        readings = self.scheduler.readings(self.settings().busy)
        busy = any(each.busy for each in readings) if self.settings().busy else None
        return estimate.next_start(works, situation, busy=busy, failed=any(each.error for each in readings))

    def sentences(self, situation: Situation) -> Sentences:
        return Sentences(situation, bool(self.settings().windows), bool(self.settings().window_signals))

    async def _prospect(self, activity: Activity, counts: queries.Counts, situation: Situation) -> Prospect:
        running = None if activity.wait else activity.job
        start = Start(situation.now, running.trigger) if running else self.next_start(activity.works, situation)
        operations, seconds = await self._estimate(counts, situation)
        done_at = estimate.done_by(start, seconds, situation) if start and seconds is not None else None
        return Prospect(start, operations, seconds, done_at)

    def _times(self, situation: Situation, prospect: Prospect) -> Json:
        now, schedule, stamp, done_at = situation.now, situation.schedule, self.drain.clock.stamp, prospect.done_at
        ends = (span.end for span in schedule.upcoming(now) if span.start > now or not isfinite(span.end))
        fits = None
        if prospect.seconds is not None and (end := next(ends, None)) is not None:
            fits = not prospect.operations or (done_at is not None and done_at <= end)
        return {
            "now": stamp(now),
            "timezone": str(schedule.zone),
            "in_window": schedule.current(now) is not None,
            "next_window": stamp(schedule.next_opening(now)),
            "windows": [
                {"start": stamp(max(span.start, now - DAY)), "end": stamp(min(span.end, now + DAY))}
                for span in schedule.upcoming(now - DAY / 4)
                if span.start < now + DAY
            ],
            "next_at": stamp(prospect.start.at if prospect.start else None),
            "done_at": stamp(done_at),
            "estimated_operations": prospect.operations,
            "estimated_seconds": prospect.seconds,
            "fits_next_window": fits,
        }

    async def _estimate(self, counts: queries.Counts, situation: Situation) -> tuple[int, float | None]:
        """Operations and seconds. The oldest documents are planned, and stand for the rest."""
        oldest = await self.database.scan(sample.sample, situation.drain.max_append_tokens)
        banks = await self.database.read(queries.banks) if situation.drain.consolidate else []
        retains = estimate.operations_for(oldest.documents, situation, self.scheduler.batch_limit)
        others = estimate.consolidations_for({row["bank"]: row["bytes"] for row in banks if row["writes"]}, situation)
        chunk = size_together([0])
        whole, part = counts.size + chunk * counts.documents, oldest.size + chunk * len(oldest.documents)
        scale = max(whole / part, 1) if part and oldest.writes < counts.writes else 1
        first, second = (estimate.seconds_for(each, situation) for each in (retains, others))
        seconds = None if first is None or second is None else first * scale + second
        return round(len(retains) * scale) + len(others), seconds

    async def _problems(self, counts: queries.Counts, stuck: int, last: Period | None) -> list[verdict.Problem]:
        settings = self.settings()
        signals = self.scheduler.readings([*settings.busy, *settings.window_signals])
        symptoms = verdict.Symptoms(
            full=not await self.database.can_accept(),
            hindsight=self.monitor.observation,
            crashed=bool(self.drain.crashes and (counts.writes or counts.consolidations)),
            outage=bool(self.drain.backoff.failures and (counts.writes or counts.consolidations)),
            failed_flush=last.failure() if last and counts.writes else None,
            refusals=self.refusals.recent(),
            stuck=stuck,
            set_aside=counts.set_aside,
            failing=await self.database.read(queries.failing),
            signal_faults=[f"{each.signal.name} fails: {each.error}" for each in signals if each.error],
        )
        return list(verdict.problems(symptoms))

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
                "since": self.drain.clock.stamp(job.started),
            },
            "banks": await self.database.read(queries.banks, _BANKS_SHOWN),
            "probes": [each.summary(for_window=False, now=now) for each in readings(settings.busy)],
            "window_signals": [each.summary(for_window=True, now=now) for each in readings(settings.window_signals)],
            "no_facts": await self.database.read(no_facts.get),
        }


def _with_names(lines: Sequence[tuple[str, object]], report: Json, job: Job | None) -> list[tuple[str, object]]:
    return [
        ("Running", report["running"] and _describe_job(report["running"], report["now"], job)),
        *(("Stuck", work["text"]) for work in report["stuck"]),
        *lines,
        *(("Signal", each["text"]) for each in (*report["probes"], *report["window_signals"])),
        ("No facts", _describe_no_facts(report["no_facts"])),
    ]


def _describe_unpaced(cause: Json) -> str:
    return f"{prose.count(cause['requests'], 'request')}. {cause['explanation']}"


def _describe_job(running: Json, now: float, job: Job | None) -> str:
    what = "What follows the delivery" if running["kind"] == "follow_on" else f"The {running['kind']}"
    where = prose.place(running["bank"], [running["document"]] if running["document"] else [])
    batch = " and its batch" * bool(job and job.work.others)
    return f"{what} of {where}{batch}, for {prose.duration(now - running['since'])}."


def _describe_no_facts(found: Json) -> str | None:
    names = ", ".join(prose.place(each["bank"], [each["document"]]) for each in found["latest"][:3])
    return f"{prose.count(found['count'], 'document')} gave none, most lately {names}." if names else None
