"""The table of background calls, and of their answers.

The gate knows a call by the hash of its request, and Hindsight's connection is only a way to collect the answer. If
Hindsight times out, the call keeps its place or runs on, and the retry collects.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import TTLCache
from twisted.internet.defer import Deferred

from hsgate.hindsight.http import Reply
from hsgate.hindsight.jobs import ModelJob
from hsgate.model_proxy.client import ModelRequest
from hsgate.model_proxy.llama_cpp import Progress
from hsgate.times import DAY
from hsgate.web.server import GateRequest

_CREDENTIAL = re.compile(rb"auth|key|token|cookie", re.IGNORECASE)
_MOST_KEPT_BYTES = 16 << 20
_MOST_HANG_UPS, _HANG_UP_KEPT_SECONDS = 4096, 3600  # A retry may wait long for a permit.


@dataclass(kw_only=True, eq=False)
class OpenCall:
    """A call that is waiting or running."""

    key: bytes
    job: ModelJob
    request: ModelRequest
    stated_timeout: float | None
    arrived: float
    """When its first try came."""
    can_resume: bool
    """Whether its form allows it to go on after an abort, on a server that can do that."""
    progress: Progress = field(default_factory=Progress)
    connections: dict[GateRequest, float] = field(default_factory=dict)
    """The connections that wait for its answer, each with since when."""
    running: Deferred[None] | None = None
    was_let_through: bool = False
    is_due: bool = False
    seconds: float = 0
    """Its share of the model's time since it was last started."""
    seconds_kept: float = 0
    """The part of those that an abort would not throw away."""
    was_aborted: bool = False
    limit_when_it_failed: int = 0
    """How many calls could run at once when it first failed beside others."""


class HangUp(NamedTuple):
    arrived: float
    after_seconds: float


def key_of(request: ModelRequest) -> bytes:
    """What a retry has in common with its call. The credentials are part of it, so no answer reaches another key."""
    credentials = sorted(pair for pair in request.headers.getAllRawHeaders() if _CREDENTIAL.search(pair[0]))
    return hashlib.sha256(repr((request.uri, credentials)).encode() + request.body).digest()


class Calls:
    def __init__(self, now: Callable[[], float]) -> None:
        self._open: dict[bytes, OpenCall] = {}
        self.hang_ups: TTLCache[bytes, HangUp] = TTLCache(_MOST_HANG_UPS, _HANG_UP_KEPT_SECONDS, now)
        self._answers: TTLCache[bytes, Reply] = TTLCache(_MOST_KEPT_BYTES, DAY, now, _size_of_answer)
        self._unfinished: TTLCache[bytes, Progress] = TTLCache(_MOST_KEPT_BYTES, DAY, now, _size_of_progress)

    def __iter__(self) -> Iterator[OpenCall]:
        return iter(sorted(self._open.values(), key=lambda call: call.arrived))

    def __contains__(self, call: OpenCall) -> bool:
        return self._open.get(call.key) is call

    def join(self, call: OpenCall) -> OpenCall:
        """The open call with the same key, or else this one, with the draft that an earlier try has left."""
        call.progress = self._unfinished.pop(call.key, call.progress)
        return self._open.setdefault(call.key, call)

    def close(self, call: OpenCall) -> None:
        """Take a call out of the table. Its draft stays, if Hindsight may come back for the rest."""
        self._open.pop(call.key, None)
        fits = _size_of_progress(call.progress) <= _MOST_KEPT_BYTES
        if call.progress.draft and fits and call.job is not ModelJob.BACKGROUND:
            self._unfinished[call.key] = call.progress

    def keep(self, call: OpenCall, reply: Reply) -> None:
        """Keep a call's answer for its retry, if nobody is there to take it."""
        call.progress = Progress()
        if reply.ok and not call.connections and _size_of_answer(reply) <= _MOST_KEPT_BYTES:
            self._answers[call.key] = reply

    def collect(self, key: bytes) -> Reply | None:
        """A kept answer. It is given once: if Hindsight asks again, it has found the answer wanting."""
        return self._answers.pop(key, None)


def _size_of_progress(progress: Progress) -> int:
    return len(progress.draft) + 1024


def _size_of_answer(answer: Reply) -> int:
    return len(answer.body) + 1024
