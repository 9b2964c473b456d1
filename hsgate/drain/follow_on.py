"""The consolidations and refreshes that Hindsight starts after a retain, and those of them that are stuck."""

from dataclasses import dataclass, field

from hsgate.hindsight.client import Hindsight, KeyRefused
from hsgate.hindsight.monitor import Monitor
from hsgate.hindsight.reports import running_since
from hsgate.queue.model import Caller, Json
from hsgate.telemetry import logs
from hsgate.times import epoch

_TASKS = ("consolidation", "refresh_mental_model")


@dataclass(frozen=True, slots=True)
class StuckTask:
    id: str
    task: str
    bank: str
    caller: Caller
    since: float


@dataclass(frozen=True, kw_only=True)
class FollowOn:
    """Watches the work that Hindsight starts by itself after a retain. `Drain` waits for that work to end."""

    hindsight: Hindsight
    monitor: Monitor
    stuck: dict[str, StuckTask] = field(default_factory=dict)
    """The stuck tasks, by id. While a bank has one, the drain does not wait for that bank's follow-on work."""

    async def running(self, caller: Caller, bank: str, since: float) -> list[Json]:
        """The work that began after `since`, and is worth waiting for."""
        try:
            # One listing, newest first: asking for each status in turn could miss work that hands on to the next.
            listed = await self.hindsight.latest_operations(caller, bank)
            tasks = [
                each for each in _unfinished(listed) if epoch(each["created_at"]) >= since and not _has_failed(each)
            ]
            return [] if tasks and await self.is_blocked(caller, bank) else tasks
        except KeyRefused:  # A key may be allowed to retain, yet not to list operations.
            return []

    async def mark_stuck(self, caller: Caller, bank: str, since: float = 0) -> None:
        for task in await self.running(caller, bank, since):
            self._note(task, caller, bank)

    async def is_blocked(self, caller: Caller, bank: str) -> bool:
        """Whether the bank has a stuck task. Hindsight runs one consolidation in a bank, so later ones wait."""
        for task in _unfinished(await self.hindsight.latest_operations(caller, bank, "processing")):
            if await self.monitor.has_restarted_since(running_since(task)):
                self._note(task, caller, bank)
        await self.forget_ended(bank)
        return any(task.bank == bank for task in self.stuck.values())

    async def cancel_parked_consolidations(self, caller: Caller, bank: str) -> None:
        """Cancel those that Hindsight has put off, since it would merge a new request into one of them."""
        for task in await self.hindsight.latest_operations(caller, bank, "pending"):
            if task["task_type"] == "consolidation" and task.get("next_retry_at"):
                await self.hindsight.cancel_operation(caller, bank, task["id"])

    async def forget_ended(self, bank: str | None = None) -> None:
        for task in [task for task in self.stuck.values() if bank in (None, task.bank)]:
            try:
                found = await self.hindsight.get_operation(task.caller, task.bank, task.id)
            except KeyRefused:
                found = None
            if not found or found["status"] not in ("pending", "processing"):
                self.stuck.pop(task.id, None)

    def _note(self, task: Json, caller: Caller, bank: str) -> None:
        if task["id"] not in self.stuck:
            logs.warn("follow_on_stuck", id=task["id"], bank=bank, kind=task["task_type"])
        self.stuck[task["id"]] = StuckTask(task["id"], task["task_type"], bank, caller, epoch(task["created_at"]))


def _unfinished(listed: list[Json]) -> list[Json]:
    return [each for each in listed if each["task_type"] in _TASKS and each["status"] in ("pending", "processing")]


def _has_failed(task: Json) -> bool:
    """Whether a task has failed before. Hindsight's retries of it may go on for a long time."""
    return bool(task.get("next_retry_at") or task.get("retry_count"))
