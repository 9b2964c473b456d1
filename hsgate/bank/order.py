"""The rule of order: which queued writes must be delivered before a request may go to Hindsight.

An overlay covers a caller's own writes. Another key's cannot be shown or changed, yet may be to the
same bank, so they are delivered first. So are all writes that a request with no overlay touches.
A listing is the exception: it must not start the model, so it leaves them out.

Writes whose key no longer works cannot be delivered, so what must not overtake them is refused. A delete removes them.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from hsgate.core import Component
from hsgate.drain.loop import Drain
from hsgate.errors import GateError
from hsgate.gpu.waits import Wait, WaitReason
from hsgate.hindsight.aliases import Aliases
from hsgate.hindsight.backoff import Backoff
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.http import UpstreamError
from hsgate.queue import rows
from hsgate.queue.model import Caller, Json, Scope
from hsgate.schedule import backlog
from hsgate.schedule.policy import Demand, Go
from hsgate.schedule.scheduler import Scheduler

_SHORT_WAIT = 5
_OBSTACLES = {
    WaitReason.PAUSED: "the drain is paused. Run `hsgate resume` or `hsgate flush`",
    WaitReason.OUTAGE: "Hindsight or its model is failing. Try again when it is back",
    WaitReason.RETRY: "they have failed. See `hsgate list`, then flush or drop them",
    WaitReason.STUCK: "they are stuck in Hindsight. See `hsgate status`",
    WaitReason.NEEDS_KEY: "Hindsight has refused their key. Run `hsgate retry --new-key`, or drop them",
}
_TOO_LONG = "they take longer than hsgate may hold a request. Run `hsgate flush --wait`, then try again"


@dataclass(kw_only=True, eq=False)
class DeliverFirst(Component):
    """Makes queued writes urgent, and waits until the drain has delivered them. `Order` tells it which writes."""

    drain: Drain
    scheduler: Scheduler
    backoff: Backoff

    async def deliver(self, scope: Scope, callers: Sequence[str] | None = None) -> None:
        """Make the writes that are queued in `scope` due, and wait for them. Refuses if they cannot go."""
        demand = Demand(scope, await self.database.read(rows.newest_seq), callers)
        await self.refuse_if_awaiting_key(demand)
        if await self.database.read(backlog.is_blocked, demand):
            await self._wait_for(demand)
            await self.refuse_if_awaiting_key(demand)

    async def refuse_if_awaiting_key(self, demand: Demand) -> None:
        if self.database.banks_awaiting_key and (count := await self.database.read(backlog.count_awaiting_key, demand)):
            raise _cannot_go(count, _OBSTACLES[WaitReason.NEEDS_KEY])

    async def _wait_for(self, demand: Demand) -> None:
        deadline = self.clock.seconds() + self.settings().proxy_timeout_seconds
        with self.scheduler.demanding(demand):
            self.backoff.skip()
            self.drain.wake()
            while True:
                changed = self.drain.changed()
                if not await self.database.read(backlog.is_blocked, demand):
                    return
                if obstacle := await self._obstacle(demand, deadline):
                    break
                await changed
        raise _cannot_go(await self.database.scan(backlog.count_demanded, demand), obstacle)

    async def _obstacle(self, demand: Demand, deadline: float) -> str | None:
        situation = await self.scheduler.situation()
        if situation.now >= deadline or not self.drain.running:
            return _TOO_LONG
        answer = await self.scheduler.choose_for(demand, situation)
        if isinstance(answer, Go) or _is_brief(answer, situation.now):
            return None
        job = self.drain.job  # A pause does not stop the operation that is running.
        running = job is not None and any(
            demand.scope.covers(job.work.bank, each) for each in (job.work.document, *job.work.others)
        )
        return None if running and answer.reason is WaitReason.PAUSED else _OBSTACLES.get(answer.reason)


def _cannot_go(count: int, obstacle: str) -> GateError:
    return GateError(503, f"{count} queued write(s) must reach Hindsight before this request, but {obstacle}.", 60)


def _is_brief(wait: Wait, now: float) -> bool:
    return wait.reason is WaitReason.RETRY and wait.until is not None and wait.until < now + _SHORT_WAIT


@dataclass(kw_only=True, eq=False)
class Order(Component):
    """Finds the queued writes that a request must not overtake. `Pipeline` asks it before it forwards the request."""

    aliases: Aliases
    banks: Banks
    deliver_first: DeliverFirst

    @property
    def anything_queued(self) -> bool:
        return bool(self.database.banks_with_writes)

    async def bank_with_own_writes(self, caller: Caller, name: str, document: str | None) -> str | None:
        """The bank's id, if the caller has queued writes to that document or, without one, to the bank."""
        if caller.id not in self.database.banks_with_writes:
            return None
        bank = await self.aliases.id_of(caller, name)
        if not self.database.has_writes(caller.id, bank):
            return None
        return (
            bank
            if document is None or await self.database.read(rows.has_writes, Scope(bank, document), caller.id)
            else None
        )

    async def has_writes(self, caller: Caller, name: str, document: str) -> bool:
        """Whether any key may have writes queued for the caller's document."""
        if await self.bank_with_own_writes(caller, name, document):
            return True
        return bool(await self._other_writers(caller, Scope(await self.aliases.id_of(caller, name), document)))

    async def has_others_writes(self, caller: Caller, name: str) -> bool:
        return self.anything_queued and bool(
            await self._other_writers(caller, Scope(await self.aliases.id_of(caller, name)))
        )

    async def deliver_others_writes(self, caller: Caller, name: str, document: str | None) -> None:
        if self.anything_queued:
            scope = Scope(await self.aliases.id_of(caller, name), document)
            await self._deliver(caller, scope, own=False)
            await self.deliver_first.refuse_if_awaiting_key(Demand(scope, 0, [caller.id]))

    async def prepare_delete(self, caller: Caller, name: str, document: str | None) -> list[str]:
        """Returns the callers whose writes the delete is to remove: this one, and the bank's other keys.

        The writes of a key that works are delivered first, since only Hindsight knows if this caller may delete them.
        What is left of those has been set aside, and a retry would bring it back.
        """
        scope = Scope(bank := await self.aliases.id_of(caller, name), document)
        others = await self._other_writers(caller, scope)
        owners = [other for other, is_shared in others.items() if is_shared]
        refused = [other for other in owners if await self._is_refused(other, bank)]
        if working := [other for other in others if other not in refused]:
            await self.deliver_first.deliver(scope, working)
        owners = [
            each for each in owners if each in refused or await self.database.read(rows.has_set_aside, scope, each)
        ]
        return [caller.id, *owners] if owners or await self.bank_with_own_writes(caller, name, document) else []

    async def deliver(self, caller: Caller, name: str, documents: Sequence[str] | None = None) -> None:
        """Deliver every key's queued writes to some documents, or to the whole bank."""
        if self.anything_queued:
            bank = await self.aliases.id_of(caller, name)
            for scope in [Scope(bank)] if documents is None else [Scope(bank, document) for document in documents]:
                await self._deliver(caller, scope, own=True)

    async def deliver_if_protections_change(self, caller: Caller, name: str, updates: Json) -> None:
        """Deliver the bank's writes if the updates change its protections, which Hindsight applies only at delivery."""
        if updates and self.anything_queued and await self.banks.would_change_protections(caller, name, updates):
            if (bank := await self.banks.find(caller, name)).protections is not None:  # Set-aside writes stay behind.
                for writer in [caller.id, *await self._other_writers(caller, Scope(bank.id))]:
                    await self.database.write(rows.note_protections, bank.id, writer, bank.protections)
            await self.deliver(caller, name)

    async def deliver_all(self, name: str | None, document: str | None) -> None:
        """Deliver every write that a request may touch, when the gate cannot ask Hindsight about that request."""
        await self.aliases.resolve_all()
        for caller_id, banks in [(who, set(banks)) for who, banks in self.database.banks_with_writes.items()]:
            for bank in banks if name is None else banks & await self._banks_meant_by(name, caller_id, banks):
                await self.deliver_first.deliver(Scope(bank, document), [caller_id])

    async def _banks_meant_by(self, name: str, caller_id: str, banks: set[str]) -> set[str]:
        """The bank ids that a name may stand for. A caller that has queued writes can look up an alias."""
        for bank in banks:
            if writer := await self.database.read(rows.credentials, bank, caller_id):
                with suppress(UpstreamError):
                    return {name, (await self.banks.find(writer, name)).id}
        return {name}

    async def _deliver(self, caller: Caller, scope: Scope, *, own: bool) -> None:
        callers = list(await self._other_writers(caller, scope))
        if own:
            callers.append(caller.id)
        if callers:
            await self.deliver_first.deliver(scope, callers)

    async def _other_writers(self, caller: Caller, scope: Scope) -> dict[str, bool | None]:
        """The other callers with writes to what may be this caller's bank, each with whether it is known to be."""
        assert scope.bank
        found = {}
        for other in sorted(self.database.writers.get(scope.bank, set()) - {caller.id}):
            if await self.database.read(rows.has_writes, scope, other):
                await self.banks.find(caller, scope.bank)  # A wrong key is refused here, and sets nothing off.
                writer = await self.database.read(rows.credentials, scope.bank, other)
                found[other] = await self.banks.is_shared(caller, other, writer, scope.bank)
        return {other: is_shared for other, is_shared in found.items() if is_shared is not False}

    async def _is_refused(self, other: str, bank: str) -> bool:
        writer = await self.database.read(rows.any_credentials, bank, other)
        return writer is not None and await self.banks.refuses_key(writer, bank)
