"""What status counts in memory: retains that were refused lately, and writes that could not be paced."""

from collections import Counter
from enum import StrEnum, auto

from hsgate.clock import Clock
from hsgate.queue.model import Json
from hsgate.status.checks import RECENT_SECONDS
from hsgate.telemetry import logs


class RecentErrors:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._by_minute: dict[int, Counter[int]] = {}

    def note(self, status: int) -> None:
        self._forget_old()
        self._by_minute.setdefault(int(self._clock.seconds() // 60), Counter())[status] += 1

    def recent(self) -> Counter[int]:
        self._forget_old()
        return sum(self._by_minute.values(), Counter())

    def _forget_old(self) -> None:
        oldest = (self._clock.seconds() - RECENT_SECONDS) // 60
        self._by_minute = {minute: counts for minute, counts in self._by_minute.items() if minute > oldest}


class Cause(StrEnum):
    MCP_BANK = auto()
    MCP_KEY = auto()
    MAY_BE_BLOCKED = auto()
    UNUSUAL = auto()


_EXPLANATIONS = {
    Cause.MCP_BANK: "MCP calls name no bank, so only Hindsight knows which is meant. "
    "Connect to /mcp/BANK/, or send X-Bank-Id.",
    Cause.MCP_KEY: "MCP calls carry a key that Hindsight's REST API refuses, so the gate could not deliver them. "
    "Give the client the REST key, and unset HINDSIGHT_API_MCP_AUTH_TOKEN.",
    Cause.MAY_BE_BLOCKED: "Synchronous retains may hold a secret that their bank blocks, which only Hindsight can "
    "tell. Retain asynchronously, or have the bank redact.",
    Cause.UNUSUAL: "MCP retains or uploads have values, or a size, that only Hindsight can judge.",
}


class Unpaced:
    def __init__(self) -> None:
        self._counts: Counter[Cause] = Counter()

    def note(self, cause: Cause) -> None:
        if cause not in self._counts:
            logs.warn("unpaced", cause=cause)
        self._counts[cause] += 1

    def report(self) -> list[Json]:
        """The counts since the gate started, by cause."""
        return [{"cause": c, "requests": count, "explanation": _EXPLANATIONS[c]} for c, count in self._counts.items()]
