"""The admin API's lists, with the sentence that describes each row."""

from dataclasses import dataclass, replace

from hsgate import prose
from hsgate.core import Component
from hsgate.drain import periods
from hsgate.drain.history import History
from hsgate.gpu.activity import BusySignals
from hsgate.gpu.waits import Wait
from hsgate.gpu.watch import Watch
from hsgate.hindsight.capabilities import Condition, Observation
from hsgate.queue import rows
from hsgate.queue.model import Json, Scope
from hsgate.schedule import backlog, policy
from hsgate.schedule.scheduler import Scheduler
from hsgate.status import estimate, queries, week
from hsgate.status.sentences import Sentences, why_flush_cannot_send


@dataclass(kw_only=True, eq=False)
class Lists(Component):
    scheduler: Scheduler
    busy_signals: Watch
    history: History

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
        situation, wall = await self.scheduler.situation(), self.clock.to_wall
        settings, alone, shown = self.settings(), replace(situation, pending_consolidations=()), []
        say = Sentences.of(situation, settings)
        signals = BusySignals.of(self.busy_signals.readings) if settings.busy else None
        for row, work in zip(found, works, strict=True):
            answer = policy.decide(work, situation) if work else None
            wait = answer if isinstance(answer, Wait) else None
            start = estimate.next_start([work], alone, signals) if work and wait else None
            amount = f"{prose.count(row['writes'], 'write')}, {prose.size(row['bytes'])}"
            shown.append(
                row
                | {
                    "reason": wait.reason if wait else None,
                    "state": say.briefly(wait),
                    "until": wall(wait.until) if wait and wait.until is not None else None,
                    "first_at": wall(row["first_at"]),
                    "text": f"{amount}, since {say.moment(row['first_at'])}",
                    "why": say.of_document(wait, start, submitted=bool(row["operation"])),
                }
            )
        return shown

    async def writes(
        self, scope: Scope, after: int, limit: int, search: str, *, set_aside: bool, content: bool
    ) -> list[Json]:
        def text(row: Json) -> str:
            attempts = f" after {prose.count(row['attempts'], 'attempt')}" if row["attempts"] else ""
            came = prose.moment(row["accepted_at"], self.settings().zone)
            state = row["state"].replace("_", " ")
            return f"{row['mode'].title()} of {prose.size(row['bytes'])}, {came}; {state}{attempts}"

        found = await self.database.scan(
            queries.writes, scope, after, limit, set_aside=set_aside, content=content, search=search
        )
        return [row | {"text": text(row)} for row in found]

    async def why_flush_cannot_send(self, scope: Scope, hindsight: Observation | None) -> str | None:
        works, tally = await self.database.read(lambda db: (backlog.works_in(db, scope), rows.tally(db, scope)))
        situation = await self.scheduler.situation()
        say = Sentences.of(situation, self.settings())
        only_consolidates = not works and any(
            scope.covers(each.bank, None) for each in situation.pending_consolidations
        )
        if not only_consolidates and (reason := why_flush_cannot_send(works, tally["set_aside"], say)):
            return reason
        is_down = hindsight is not None and hindsight.condition is not Condition.UP
        if not (is_down or self.scheduler.backoff.is_the_models):
            return None
        fault = "Hindsight is down, so nothing can go now" if is_down else "Hindsight's model failed at the last try"
        return f"{fault}. The flush goes on trying for {prose.duration(situation.drain.flush_patience)}."

    async def week(self) -> Json:
        await self.history.save_periods()
        found, timeline = await self.database.read(periods.latest), list(self.history.timeline)
        return week.history(found, timeline, self.clock.seconds(), self.settings().zone, self.clock.skew)
