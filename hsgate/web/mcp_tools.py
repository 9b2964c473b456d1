"""Which tools Hindsight offers on each MCP session. Listing them takes it twice as long as a retain."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

from cachetools import TTLCache
from twisted.internet.interfaces import IReactorTime

from hsgate.hindsight.banks import FRESH_SECONDS
from hsgate.hindsight.mcp import Framing, ToolCall

_MOST_SESSIONS = 1000
_DIFFER_BY_CALL = frozenset({"traceparent", "tracestate", "baggage", "x-request-id"})


@dataclass(frozen=True, slots=True)
class Offer:
    tools: frozenset[str]
    framing: Framing


class OfferedTools:
    def __init__(self, clock: IReactorTime) -> None:
        self.offers: TTLCache[bytes, Offer] = TTLCache(_MOST_SESSIONS, FRESH_SECONDS, clock.seconds)
        self._clock = clock

    def forget(self) -> None:
        """Forget all offers, after a session's end or a bank's change. A listing under way goes to the old cache."""
        self.offers = TTLCache(_MOST_SESSIONS, FRESH_SECONDS, self._clock.seconds)


def session_key(target: bytes, headers: Iterable[tuple[str, str]], call: ToolCall) -> bytes:
    """A digest of all in a request that may decide whether Hindsight takes it, and which tools it offers."""
    meta = call.params.get("_meta")
    if isinstance(meta, dict):
        meta = {
            key: type(value) if key in {*_DIFFER_BY_CALL, "progressToken"} else value for key, value in meta.items()
        }
    lasting = [(name, value) for name, value in headers if name.lower() not in _DIFFER_BY_CALL]
    return hashlib.sha256(repr((target, lasting, meta)).encode()).digest()
