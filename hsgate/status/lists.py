"""The admin API's lists, with the sentence that describes each row."""

from dataclasses import dataclass

from hsgate import prose
from hsgate.core import Component
from hsgate.drain import ledger
from hsgate.drain.history import History
from hsgate.gpu.waits import Wait
from hsgate.queue import rows
from hsgate.queue.model import Json, Scope
from hsgate.schedule import backlog, policy
from hsgate.schedule.scheduler import Scheduler
from hsgate.status import queries, records, writes
from hsgate.status.search import WriteFinder
from hsgate.status.snapshot import Snapshots


@dataclass(kw_only=True, eq=False)
class Lists(Component):
    """Reads pages of queued banks, documents and writes for the admin API."""

    scheduler: Scheduler
    snapshots: Snapshots
    history: History
    search: WriteFinder

    async def banks(self, after: str, limit: int, search: str) -> list[Json]:
        def text(row: Json) -> str:
            parts = []
            if row["writes"]:
                waiting = f"{prose.count(row['writes'], 'write')} to {prose.count(row['documents'], 'document')}"
                parts.append(f"{waiting}, {prose.size(row['bytes'])}")
            if row["set_aside"]:
                parts.append(f"{row['set_aside']:,} set aside")
            return "; ".join(parts)

        found = await self.database.scan(queries.banks, limit, after=after, search=search)
        return [row | {"text": text(row)} for row in found]

    async def documents(self, scope: Scope, after: int, limit: int, search: str) -> list[Json]:
        """A page of queued documents, each with why it is waiting."""
        read = self.database.scan if search else self.database.read
        found = await read(queries.documents, scope, after, limit, search)
        works = await self.database.read(lambda db: [backlog.work_of(db, r["bank"], r["document"]) for r in found])
        outlook, wall, shown = self.snapshots.outlook(await self.scheduler.situation()), self.clock.to_wall, []
        for row, work in zip(found, works, strict=True):
            answer = policy.decide(work, outlook.situation) if work else None
            wait = outlook.what_matters(answer if isinstance(answer, Wait) else None)
            amount = f"{prose.count(row['writes'], 'write')}, {prose.size(row['bytes'])}"
            described = {
                "reason": wait.reason if wait else None,
                "state": outlook.briefly(wait),
                "until": wall(wait.until) if wait and wait.until is not None else None,
                "first_at": wall(row["first_at"]),
                "text": f"{amount}, since {outlook.moment(row['first_at'])}",
                "why": outlook.of_document(work, wait) if work else "It has just left the queue.",
            }
            shown.append(row | described)
        return shown

    async def writes(
        self, scope: Scope, after: int, limit: int, search: str, *, content: bool, preview: bool, **which: bool
    ) -> list[Json]:
        found = await self.database.scan(writes.page, scope, after, limit, search, **which)
        previews = await self.search.previews([each["write"] for each in found]) if preview else {}
        for each in found:
            each |= await self.database.scan(writes.content, each["write"]) if content and each["is_queued"] else {}
            each |= {"preview": previews.get(each["write"])} if preview else {}
        return [writes.in_words(each, self.settings().zone) for each in found]

    async def why_flush_cannot_send(self, scope: Scope) -> str | None:
        works, tally = await self.database.read(lambda db: (backlog.works_in(db, scope), rows.tally(db, scope)))
        outlook = self.snapshots.outlook(situation := await self.scheduler.situation())
        consolidates = any(scope.covers(each.bank, None) for each in situation.pending_consolidations)
        if (works or not consolidates) and (reason := outlook.why_flush_cannot_send(works, tally["set_aside"])):
            return reason
        if outlook.what_is_down:
            fault = f"{outlook.what_is_down} is down, so nothing can go now"
        elif self.scheduler.backoff.is_the_models:
            fault = "Hindsight's model failed at the last try"
        else:
            return None
        return f"{fault}. The flush goes on trying for {prose.duration(situation.drain.flush_patience)}."

    async def record(self, span: records.ChartSpan, *, with_errors: bool) -> Json:
        await self.history.save_periods()
        found, samples = await self.database.read(lambda db: (ledger.latest_periods(db), queries.samples(db)))
        now, zone, skew = self.clock.seconds(), self.settings().zone, self.clock.skew
        return {
            "periods": [records.row(each, now, zone, skew, with_errors) for each in found],
            "chart": records.chart(samples, span, now + skew, zone),
        }
