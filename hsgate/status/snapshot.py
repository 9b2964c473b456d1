"""Gathers all that status and the metrics show. The queue's part comes from one read, so its numbers agree."""

from dataclasses import dataclass
from math import inf
from sqlite3 import Connection

from hsgate.core import Component
from hsgate.drain import ledger, operations
from hsgate.drain.consolidation import Consolidations
from hsgate.drain.history import History
from hsgate.drain.loop import Drain
from hsgate.drain.periods import PeriodKind
from hsgate.drain.stuck import Stuck
from hsgate.gpu.usage import ModelUsage
from hsgate.gpu.watch import SignalWatch
from hsgate.hindsight.backoff import Backoff
from hsgate.hindsight.capabilities import Condition
from hsgate.hindsight.monitor import Monitor
from hsgate.queue import delete_log, meta
from hsgate.queue.model import Operation, Scope
from hsgate.recall.bank_index import SEARCHABLE_BYTES
from hsgate.recall.indexer import Indexer
from hsgate.schedule import backlog
from hsgate.schedule.policy import Situation
from hsgate.schedule.scheduler import Scheduler
from hsgate.status import queries
from hsgate.status.counts import RecentErrors, Unpaced
from hsgate.status.outlook import Outlook
from hsgate.status.present import BANKS_SHOWN, QueueState, Snapshot


@dataclass(kw_only=True, eq=False)
class Snapshots(Component):
    """Takes a snapshot for each request for status, and for each scrape."""

    drain: Drain
    history: History
    consolidations: Consolidations
    scheduler: Scheduler
    stuck: Stuck
    monitor: Monitor
    backoff: Backoff
    busy_signals: SignalWatch
    window_signals: SignalWatch
    usage: ModelUsage
    recent_errors: RecentErrors
    unpaced: Unpaced
    indexer: Indexer

    async def take(self) -> Snapshot:
        settings = self.settings()
        await self.history.save_periods()
        oldest = await self.database.scan(queries.oldest_documents, settings.drain.max_append_tokens)
        owed = await self.consolidations.owed_in(Scope())
        has_room, situation = await self.database.can_accept(), await self.scheduler.situation()
        queue, stuck = await self.database.read(self._read_queue, situation)
        job = self.drain.job
        return Snapshot(
            outlook=self.outlook(situation),
            queue=queue,
            sample=oldest,
            has_room=has_room,
            job=job if job and not job.work.postponed else None,
            awaits_follow_on=self.drain.awaits_follow_on,
            batch_limit=self.scheduler.batch_limit,
            last_tick=self.drain.last_tick,
            has_crashed=bool(self.drain.crashes),
            backoff=self.backoff,
            usage=self.usage,
            longest_demand_since=min(self.scheduler.demands.values(), default=inf),
            consolidation_needs_key=any(each["needs_key"] for each in owed),
            stuck=self.stuck.describe(stuck),
            hindsight=self.monitor.observation,
            hindsight_reachable=self.monitor.reachable,
            hindsight_back_at=self.monitor.back_at,
            window_readings=self.window_signals.readings,
            recent_errors=self.recent_errors.recent(),
            unpaced=self.unpaced.report(),
            searchable_bytes=self.indexer.exceeded_bytes or SEARCHABLE_BYTES,
            partly_searched=settings.recall_queued and self.indexer.exceeded_bytes is not None,
            by_meaning=self.indexer.finds_by_meaning,
            why_not_by_meaning=self.indexer.why_not_by_meaning,
            reload_seconds=max(self.scheduler.arbiter.reload_seconds.values(), default=None),
        )

    def outlook(self, situation: Situation) -> Outlook:
        seen = self.monitor.observation
        what_is_down = "The model server" if self.usage.calls.wait_for_the_model(situation.now) else None
        what_is_down = "Hindsight" if seen and seen.condition is not Condition.UP else what_is_down
        return Outlook(situation, self.settings(), self.busy_signals.readings, what_is_down)

    def _read_queue(self, db: Connection, situation: Situation) -> tuple[QueueState, list[Operation]]:
        needs_every_bank = situation.drain.consolidate or self.settings().monitoring.bank_labels
        candidates = backlog.candidates(db, situation.now, situation.flushes, situation.demands, situation.turns)
        flush = next(iter(ledger.latest_periods(db, 1, PeriodKind.FLUSH)), None)
        queue = QueueState(
            counts=queries.counts(db),
            candidates=candidates.documents,
            banks=queries.banks(db, -1 if needs_every_bank else BANKS_SHOWN),
            failing=queries.failing(db),
            savings=ledger.totals(db),
            no_facts=ledger.without_facts(db),
            last_period=next(iter(ledger.latest_periods(db, 1)), None),
            failed_flush=flush if flush and flush.ended and ledger.is_still_queued(db, flush.oldest_left) else None,
            last_drain=meta.get(db, "last_drain", 0),
            restored_writes=delete_log.count_restored(db) if meta.get(db, "paused_after_restore") else 0,
        )
        return queue, operations.blocking(db)
