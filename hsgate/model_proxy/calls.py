"""The table of background calls, and of their answers. `admission.py` has the theory."""

import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from cachetools import LRUCache, TLRUCache, TTLCache
from twisted.internet.defer import Deferred

from hsgate.gpu.own_operations import OwnOperations
from hsgate.hindsight.http import Reply
from hsgate.hindsight.jobs import ModelJob
from hsgate.model_proxy.admission import Refusal
from hsgate.model_proxy.client import ModelRequest
from hsgate.model_proxy.llama_cpp import Progress
from hsgate.times import DAY
from hsgate.web.server import GateRequest

_CREDENTIAL = re.compile(rb"auth|key|token|cookie", re.IGNORECASE)
_MOST_ANSWER_BYTES = 16 << 20
_MOST_PLACES = 4096
_LOOP_REMEMBERED_SECONDS = 600  # Longer than Hindsight goes on retrying a call.


@dataclass(kw_only=True, eq=False)
class OpenCall:
    """A call that is waiting or running."""

    key: bytes
    job: ModelJob
    request: ModelRequest
    operation: str | None
    """The drain's operation that it is for, if it is for one."""
    document: str | None
    """The document of that batch that it is for, if that is known."""
    refusal: Refusal | None
    timeout: float
    arrived: float
    can_resume: bool
    """Whether its form allows it to go on after an abort, on a server that can do that."""
    progress: Progress = field(default_factory=Progress)
    collectors: list[GateRequest] = field(default_factory=list)
    """The connections that wait for its answer."""
    running: Deferred[None] | None = None
    was_let_through: bool = False
    seconds: float = 0
    """Its share of the model's time since it was last started."""
    seconds_kept: float = 0
    """The part of those that an abort would not throw away."""
    was_aborted: bool = False


@dataclass
class _Answer:
    reply: Reply
    collected_by: str | None
    """The drain's operation that has had it."""


def key_of(request: ModelRequest) -> bytes:
    """What a retry has in common with its call. The credentials are part of it, so no answer reaches another key."""
    credentials = sorted(pair for pair in request.headers.getAllRawHeaders() if _CREDENTIAL.search(pair[0]))
    return hashlib.sha256(repr((request.uri, credentials)).encode() + request.body).digest()


class Calls:
    def __init__(self, own: OwnOperations, now: Callable[[], float]) -> None:
        self._own = own
        self._open: dict[bytes, OpenCall] = {}
        self._arrivals: LRUCache[bytes, float] = LRUCache(_MOST_PLACES)
        self._answers: TLRUCache[bytes, _Answer] = TLRUCache(_MOST_ANSWER_BYTES, _expiry, now, _size)
        self._unfinished: TTLCache[bytes, Progress] = TTLCache(_MOST_ANSWER_BYTES, DAY, now, _size_of_progress)

    def __iter__(self) -> Iterator[OpenCall]:
        return iter(sorted(self._open.values(), key=lambda call: call.arrived))

    def __contains__(self, call: OpenCall) -> bool:
        return self._open.get(call.key) is call

    def join(self, call: OpenCall) -> OpenCall:
        """The open call with the same key, or else this one, in the place that an earlier try had."""
        call.arrived = self._arrivals.setdefault(call.key, call.arrived)
        call.progress = self._unfinished.pop(call.key, call.progress)
        known = self._open.setdefault(call.key, call)
        known.operation, known.document, known.refusal = call.operation, call.document, call.refusal
        return known

    def close(self, call: OpenCall) -> None:
        """Take a call out of the table. Its draft stays, if Hindsight may come back for the rest."""
        self._open.pop(call.key, None)
        fits = _size_of_progress(call.progress) <= _MOST_ANSWER_BYTES
        if call.progress.draft and fits and call.job is not ModelJob.BACKGROUND:
            self._unfinished[call.key] = call.progress

    def keep(self, call: OpenCall, reply: Reply, *, has_looped: bool) -> None:
        """Keep a call's answer if somebody may yet come for it. A loop's error stays, or each retry would loop too."""
        self._arrivals.pop(call.key, None)
        call.progress = Progress()
        answer = _Answer(reply, call.operation if call.collectors else None)
        is_needed = has_looped or (reply.ok and (call.operation or not call.collectors))
        if is_needed and _size(answer) <= _MOST_ANSWER_BYTES:
            self._answers[call.key] = answer

    def collect(self, key: bytes, operation: str | None) -> Reply | None:
        """A kept answer. Each operation gets it once: if Hindsight asks again, it has found the answer wanting."""
        answer = self._answers.get(key)
        if answer is None or not answer.reply.ok:
            return answer.reply if answer else None
        earlier, answer.collected_by = answer.collected_by, operation
        is_owed = earlier is None or (earlier != operation and self._own.was_cut_off(earlier))
        if not (is_owed and operation):
            del self._answers[key]
        return answer.reply if is_owed else None


def _expiry(key: bytes, answer: _Answer, now: float) -> float:
    return now + (DAY if answer.reply.ok else _LOOP_REMEMBERED_SECONDS)


def _size_of_progress(progress: Progress) -> int:
    return len(progress.draft) + 1024


def _size(answer: _Answer) -> int:
    return len(answer.reply.body) + 1024
