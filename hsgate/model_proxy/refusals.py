"""How each call can be refused, and seeing to it that a refused consolidation comes back."""

from contextlib import suppress
from dataclasses import dataclass, field
from math import inf

from cachetools import LRUCache

from hsgate.core import Component
from hsgate.drain.consolidation import Consolidations
from hsgate.gpu.own_operations import OwnOperation
from hsgate.gpu.usage import Measure, ModelUsage
from hsgate.hindsight.client import KeyRefused
from hsgate.hindsight.http import Reply
from hsgate.hindsight.jobs import Marks, ModelJob
from hsgate.hindsight.keys import Keys
from hsgate.hindsight.monitor import Monitor
from hsgate.model_proxy.admission import Refusal, Refuse
from hsgate.model_proxy.calls import OpenCall
from hsgate.model_proxy.client import ModelRequest, error_reply

_LOOK_AT_LEAST_EVERY_SECONDS = 3600
_WHY = "hsgate is keeping the model for people, and will see that this work goes again."


@dataclass(kw_only=True, eq=False)
class Refusals(Component):
    monitor: Monitor
    keys: Keys
    consolidations: Consolidations
    usage: ModelUsage
    _due_back_at: LRUCache[bytes, list[float]] = field(default_factory=lambda: LRUCache(256))
    """When each call was due back after its last two deferrals."""
    _next_look_at: dict[str, float] = field(default_factory=dict)
    """When to look through each caller's banks again."""

    def safe_for(
        self, job: ModelJob, key: bytes, request: ModelRequest, marks: Marks, own: OwnOperation | None
    ) -> Refusal | None:
        if job is ModelJob.RETAIN:
            return Refusal.FORBID if own and own.may_be_refused else None
        if marks.is_between_writes:
            return None
        if self._would_be_deferred(job, key, request):
            return Refusal.DEFER
        return Refusal.FORBID if job is ModelJob.CONSOLIDATION and self.keys.callers() else None

    def reply_to(self, call: OpenCall, refuse: Refuse) -> Reply:
        if refuse.how is Refusal.STOPPING:
            return error_reply("hsgate is stopping.", refuse.how.value, retry_after="1")
        self.usage.add(call.job, Measure.DEFERRALS)
        if refuse.how is Refusal.FORBID:
            return error_reply(_WHY, refuse.how.value)
        earlier = self._due_back_at.get(call.key, [-inf])[-1]
        self._due_back_at[call.key] = [earlier, self.clock.seconds() + refuse.retry_after / 2]
        self.usage.note_deferral(call.job, self.clock.seconds() + refuse.retry_after)
        return error_reply(_WHY, refuse.how.value, retry_after=f"{refuse.retry_after:.0f}")

    def look_for_unfinished_work(self) -> None:
        self._next_look_at = {}  # A look that is under way may have missed it, and notes its time in the old one.

    async def look(self) -> None:
        """Have the drain take up each bank whose consolidation is unfinished. A new caller's are looked at at once."""
        for caller in self.keys.callers():
            if self.clock.seconds() >= self._next_look_at.get(caller.id, -inf):
                looks = self._next_look_at
                with suppress(KeyRefused):
                    await self.consolidations.take_up_unfinished(caller)
                looks[caller.id] = self.clock.seconds() + _LOOK_AT_LEAST_EVERY_SECONDS

    def _would_be_deferred(self, job: ModelJob, key: bytes, request: ModelRequest) -> bool:
        """Whether Hindsight takes a 429 for this call as a deferral. Anywhere else it is an ordinary failure.

        Hindsight's own OpenAI client takes it well, in a call with no tools. LiteLLM's asks for the raw response.
        """
        has = request.headers.hasHeader
        is_own_client = has(b"x-stainless-lang") and not has(b"x-stainless-raw-response")
        if not (is_own_client and self.monitor.last_version and job in self.monitor.capabilities.deferred_jobs):
            return False
        # A refresh asks twice before it gives in. A third try shows that Hindsight's longest backoff has been raised.
        is_back_early = self.clock.seconds() < self._due_back_at.get(key, [-inf])[0]
        return request.uri.endswith(b"/chat/completions") and not (is_back_early or b'"tools":' in request.body)
