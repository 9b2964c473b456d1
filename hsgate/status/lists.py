"""The admin API's lists, with the sentence that describes each row."""

from dataclasses import asdict, dataclass, replace
from datetime import datetime, time, timedelta

from hsgate import prose
from hsgate.drain import history
from hsgate.drain.loop import Drain
from hsgate.drain.periods import SAMPLE_SECONDS
from hsgate.queue.database import Database
from hsgate.queue.model import Json, Scope
from hsgate.schedule import backlog, policy
from hsgate.schedule.policy import Wait
from hsgate.status import queries
from hsgate.status.snapshot import Status


@dataclass(frozen=True, kw_only=True)
class Lists:
    database: Database
    drain: Drain
    status: Status

    async def banks(self, after: str, limit: int, search: str) -> list[Json]:
        def text(row: Json) -> str:
            waiting = f"{prose.count(row['writes'], 'write')} to {prose.count(row['documents'], 'document')}"
            parts = [f"{waiting}, {prose.size(row['bytes'])}"] * bool(row["writes"])
            return "; ".join(parts + [f"{row['set_aside']:,} set aside"] * bool(row["set_aside"]))

        found = await self.database.scan(queries.banks, limit, after=after, search=search)
        return [row | {"text": text(row)} for row in found]

    async def documents(self, scope: Scope, after: int, limit: int, search: str) -> list[Json]:
        """Each with why it is waiting."""
        read = self.database.scan if search else self.database.read
        found = await read(queries.documents, scope, after, limit, search)
        works = await self.database.read(lambda db: [backlog.work_of(db, r["bank"], r["document"]) for r in found])
        situation, wall = await self.drain.situation(), self.drain.clock.to_wall
        say, alone, shown = self.status.sentences(situation), replace(situation, pending_consolidations=()), []
        for row, work in zip(found, works, strict=True):
            answer = work and policy.decide(work, situation)
            wait = answer if isinstance(answer, Wait) else None
            start = self.status.next_start([work], alone) if work and wait else None
            amount = f"{prose.count(row['writes'], 'write')}, {prose.size(row['bytes'])}"
            shown.append(
                row
                | {
                    "reason": wait and wait.reason,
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
            attempts = f" after {prose.count(row['attempts'], 'attempt')}" * bool(row["attempts"])
            came = prose.moment(row["accepted_at"], self.drain.scheduler.schedule.zone)
            state = row["state"].replace("_", " ")
            return f"{row['mode'].title()} of {prose.size(row['bytes'])}, {came}; {state}{attempts}"

        found = await self.database.scan(
            queries.writes, scope, after, limit, set_aside=set_aside, content=content, search=search
        )
        return [row | {"text": text(row)} for row in found]

    async def history(self) -> Json:
        """The days are worked out here, since a browser may not know the gate's zone."""
        periods, samples, counts = await self.database.read(
            lambda db: (history.periods(db), history.samples(db), queries.counts(db))
        )
        now, zone = self.drain.clock.wall(), self.drain.scheduler.schedule.zone
        today = datetime.fromtimestamp(now, zone).date()
        midnights = [datetime.combine(today - timedelta(days=back), time(), zone) for back in range(6, -1, -1)]
        return {
            "start": now - history.KEPT_SECONDS,
            "end": now,
            "days": [{"at": day.timestamp(), "label": f"{day:%a}"} for day in midnights],
            "sample_seconds": SAMPLE_SECONDS,
            "samples": [*samples, (now, counts.writes)],
            "periods": [
                asdict(each)
                | {"until": each.until if each.ended else now, "failed": each.failed}
                | {"title": each.title(zone), "text": each.outcome()}
                for each in periods
            ],
        }
