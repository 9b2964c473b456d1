"""Waiting for queued writes to be delivered, so that a request does not overtake them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hsgate.clock import Clock
from hsgate.config.settings import Settings
from hsgate.core.errors import Refusal
from hsgate.core.policy import Demand, Go, Wait, WaitReason
from hsgate.core.writes import Scope
from hsgate.drain.loop import Drain
from hsgate.store import backlog, caller_view
from hsgate.store.database import Database

_SHORT_WAIT = 5
_OBSTACLES = {
    WaitReason.PAUSED: "the drain is paused. Run `hsgate resume` or `hsgate flush`",
    WaitReason.OUTAGE: "Hindsight or its model is failing. Try again when it is back",
    WaitReason.RETRY: "they have failed. See `hsgate list`, then flush or drop them",
    WaitReason.STUCK: "they are stuck in Hindsight. See `hsgate status`",
}
_TOO_LONG = "they take longer than hsgate may hold a request. Run `hsgate flush --wait`, then try again"


@dataclass(frozen=True, kw_only=True)
class DeliverFirst:
    database: Database
    drain: Drain
    settings: Callable[[], Settings]
    clock: Clock

    async def deliver(self, scope: Scope, callers: Sequence[str] | None = None) -> None:
        """Make the writes that are queued in `scope` due, and wait for them. Refuses if they cannot go."""
        give_up = self.clock.seconds() + self.settings().proxy_timeout_seconds
        demand = Demand(scope, await self.database.read(caller_view.newest_seq), callers)
        if not await self.database.read(backlog.holds_up, demand):
            return
        with self.drain.scheduler.demanding(demand):
            self.drain.wake(reset_backoff=True)
            while True:
                changed = self.drain.changed()
                if not await self.database.read(backlog.holds_up, demand):
                    return
                if obstacle := await self._obstacle(demand, give_up):
                    break
                await changed
        count = await self.database.scan(backlog.count_demanded, demand)
        raise Refusal(503, f"{count} queued write(s) must reach Hindsight before this request, but {obstacle}.", 60)

    async def _obstacle(self, demand: Demand, give_up: float) -> str | None:
        situation = await self.drain.situation()
        if situation.now >= give_up or not self.drain.running:
            return _TOO_LONG
        answer = await self.drain.scheduler.prospects(demand, situation)
        if isinstance(answer, Go) or _is_brief(answer, situation.now):
            return None
        job = self.drain.job  # A pause does not stop the operation that is running.
        running = job and any(
            demand.scope.covers(job.work.bank, each) for each in (job.work.document, *job.work.others)
        )
        return None if running and answer.reason is WaitReason.PAUSED else _OBSTACLES.get(answer.reason)


def _is_brief(wait: Wait, now: float) -> bool:
    return wait.reason is WaitReason.RETRY and wait.until is not None and wait.until < now + _SHORT_WAIT
