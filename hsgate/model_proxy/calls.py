"""The table of background calls, and of their answers.

The gate knows a call by the hash of its request, and Hindsight's connection is only a way to collect the answer. If
Hindsight times out, the call keeps its place or runs on, and the retry collects.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from cachetools import TTLCache
from twisted.internet.defer import Deferred

from hsgate.hindsight.http import Reply
from hsgate.hindsight.jobs import HINDSIGHTS_JOBS, ModelJob
from hsgate.model_proxy.client import ModelRequest
from hsgate.model_proxy.llama_cpp import Progress
from hsgate.model_proxy.upstream import ModelServer
from hsgate.times import DAY
from hsgate.web.server import GateRequest

_CREDENTIAL = re.compile(rb"auth|key|token|cookie", re.IGNORECASE)
_MOST_KEPT_BYTES = 16 << 20
_MOST_HANG_UPS, _HANG_UP_KEPT_SECONDS = 4096, 3600  # A retry may wait long for a permit.


@dataclass(kw_only=True, eq=False)
class BackgroundCall:
    """A call that is waiting or running."""

    key: bytes
    job: ModelJob
    server: ModelServer
    request: ModelRequest
    stated_timeout: float | None = None
    arrived: float
    """When its first try came."""
    can_resume: bool = False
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
    reply: Reply | None = None
    closed: "Deferred[BackgroundCall] | None" = None
    """For a call of the gate's own, it fires when the call has been answered or aborted."""

    @property
    def is_cheap_to_abort(self) -> bool:
        return self.job is ModelJob.WARM_UP or (self.can_resume and self.server.aborts_are_cheap)


class HangUp(NamedTuple):
    arrived: float
    after_seconds: float


def key_of(server: ModelServer, request: ModelRequest) -> bytes:
    """What a retry has in common with its call. The credentials are part of it, so no answer reaches another key."""
    credentials = sorted(pair for pair in request.headers.getAllRawHeaders() if _CREDENTIAL.search(pair[0]))
    return hashlib.sha256(repr((server.config.base_url, request.uri, credentials)).encode() + request.body).digest()


class CallTable:
    """The background calls that are open, and answers that nobody has collected. `Dispatcher` decides about them."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.on_own_call: Callable[[], None] = lambda: None
        self._now, self._numbers = now, count()
        self._open: dict[bytes, BackgroundCall] = {}
        self.hang_ups: TTLCache[bytes, HangUp] = TTLCache(_MOST_HANG_UPS, _HANG_UP_KEPT_SECONDS, now)
        self._answers: TTLCache[bytes, Reply] = TTLCache(_MOST_KEPT_BYTES, DAY, now, _size_of_answer)
        self._unfinished: TTLCache[bytes, Progress] = TTLCache(_MOST_KEPT_BYTES, DAY, now, _size_of_progress)

    def __iter__(self) -> Iterator[BackgroundCall]:
        return iter(sorted(self._open.values(), key=lambda call: call.arrived))

    def __contains__(self, call: BackgroundCall) -> bool:
        return self._open.get(call.key) is call

    def join(self, call: BackgroundCall) -> BackgroundCall:
        """The open call with the same key, or else this one, with the draft that an earlier try has left."""
        call.progress = self._unfinished.pop(call.key, call.progress)
        return self._open.setdefault(call.key, call)

    def make_own_call(self, server: ModelServer, request: ModelRequest) -> Deferred[BackgroundCall]:
        """Add a call of the gate's own, which waits as any other does. It is not started again after an abort."""

        def withdraw(_: object) -> None:
            call.closed = None
            if not call.running:
                self.close(call)
            self.on_own_call()

        key, closed = b"%d" % next(self._numbers), Deferred[BackgroundCall](withdraw)
        call = BackgroundCall(key=key, job=ModelJob.WARM_UP, server=server, request=request, arrived=self._now())
        call.closed, self._open[key] = closed, call
        self.on_own_call()
        return closed

    def close(self, call: BackgroundCall) -> None:
        """Take a call out of the table. Its draft stays, if Hindsight may come back for the rest."""
        self._open.pop(call.key, None)
        fits = _size_of_progress(call.progress) <= _MOST_KEPT_BYTES
        if call.progress.draft and fits and call.job in HINDSIGHTS_JOBS:
            self._unfinished[call.key] = call.progress
        if call.closed and not call.closed.called:
            call.closed.callback(call)

    def keep(self, call: BackgroundCall, reply: Reply) -> None:
        """Keep a call's answer for its retry, if nobody is there to take it."""
        call.progress, call.reply = Progress(), reply
        if (
            reply.ok
            and call.job in HINDSIGHTS_JOBS
            and not call.connections
            and _size_of_answer(reply) <= _MOST_KEPT_BYTES
        ):
            self._answers[call.key] = reply

    def collect(self, key: bytes) -> Reply | None:
        """A kept answer. It is given once: if Hindsight asks again, it has found the answer wanting."""
        return self._answers.pop(key, None)


def _size_of_progress(progress: Progress) -> int:
    return len(progress.draft) + 1024


def _size_of_answer(answer: Reply) -> int:
    return len(answer.body) + 1024
