"""Has a person come back to a warm model.

Memory work pushes a person's conversation out of the server's cache, or their model out of the GPU. So when that work
ends, the conversation is sent again for one token. That is a *warm-up*.

It is sent twice. The first takes longer than the second by what the person would have waited, on any server and with no
count of tokens. That time is the cost of disturbing them, and the arbiter asks for a lull in proportion to it. If there
is no difference, the warm-up has not helped, and it is not tried again until something may have changed.

A person may always be back before a warm-up has ended. Until one has, the cost is the wait for their own first token.
"""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.task import deferLater

from hsgate.core import Component
from hsgate.gpu.arbiter import Arbiter
from hsgate.model_proxy.calls import CallTable
from hsgate.model_proxy.conversations import Conversation
from hsgate.model_proxy.permits import Permits
from hsgate.model_proxy.upstream import ModelServer, model_named_in
from hsgate.queue.model import Json
from hsgate.telemetry import logs

_GAP_WITHIN_WORK = 3  # Seconds. Hindsight's next call, or the drain's next operation, comes sooner.
_LEAST_GAIN_SECONDS, _LEAST_GAIN_RATIO = 0.1, 1.5
_TRY_AGAIN_SECONDS = 3600


class Trial(NamedTuple):
    model: str | None
    size: int
    at: float


@dataclass(kw_only=True, eq=False)
class Warmer(Component):
    """Keeps the last conversation on one server. The listener gives it that, and the runner tells it of each call."""

    server: ModelServer
    calls: CallTable
    permits: Permits
    arbiter: Arbiter
    _conversation: Conversation | None = None
    _warming: Deferred[None] | None = None
    """It is there from the moment at which background work disturbs the conversation."""
    _worked_at: float = -inf
    _seen_loaded: str | None = None
    _came_back_early: bool = False
    """Whether the person's last request found the conversation disturbed."""
    _quickest_first_token: float = inf
    _knows_the_cost: bool = False
    """Whether the last warm-up has ended, and has helped."""
    _useless: Trial | None = None
    """The last warm-up, if it has not helped."""

    def note_conversation(self, conversation: Conversation | None) -> None:
        """Note a person's request, which warms the model by itself. None stands for one that is too large to keep."""
        self._conversation, self._came_back_early = conversation, self._warming is not None
        if self._warming:
            self._warming.cancel()
        self.arbiter.note_warm(self.server.config.base_url, is_warm=conversation is not None)

    def note_first_token(self, conversation: Conversation, seconds: float) -> None:
        if conversation is not self._conversation:
            return
        if not self._came_back_early:
            self._quickest_first_token = min(self._quickest_first_token, seconds)
        elif not self._knows_the_cost:
            self.arbiter.note_reload_seconds(self.server.config.base_url, max(seconds - self._quickest_first_token, 0))

    def forget(self, conversation: Conversation) -> None:
        if conversation is self._conversation:
            self.note_conversation(None)

    async def before_a_call(self) -> None:
        if not (conversation := self._conversation) or self._warming:
            return
        fields = await self.server.client.fields_of(conversation.request.body)
        trial = Trial(model_named_in(fields), len(conversation.request.body), self.clock.seconds())
        is_wanted = bool(fields) and self._may_help(trial)
        if not (is_wanted and await self._is_loaded(trial.model or "", conversation)):
            self.forget(conversation)
        elif conversation is self._conversation and not self._warming:
            self.arbiter.note_warm(self.server.config.base_url, is_warm=False, was_disturbed=True)
            self._warming = warming = Deferred[None]()
            warming.addCallback(lambda _: Deferred.fromCoroutine(self._warm_up(conversation, fields, trial)))
            warming.callback(None)

    def after_a_call(self) -> None:
        self._worked_at = self.clock.seconds()

    async def _is_loaded(self, model: str, conversation: Conversation) -> bool:
        """A model that is not loaded has left by itself or is on another machine, unless a person is loading it."""
        if await self.server.loaded_model(model, conversation.request.headers):
            self._seen_loaded = model
            return True
        return model == self._seen_loaded and bool(self.arbiter.state.people.running)

    def _may_help(self, trial: Trial) -> bool:
        if (useless := self._useless) is None:
            return True
        has_changed = trial.model != useless.model or trial.size >= 2 * useless.size
        return has_changed or trial.at >= useless.at + _TRY_AGAIN_SECONDS

    async def _warm_up(self, conversation: Conversation, fields: Json, trial: Trial) -> None:
        try:
            while not await self._send_when_work_has_ended(conversation, fields, trial):
                pass
        except CancelledError:
            pass
        except Exception as error:
            logs.crash("request_error", error)
        finally:
            self._warming = None

    async def _send_when_work_has_ended(self, conversation: Conversation, fields: Json, trial: Trial) -> bool:
        """Returns False if it must be tried again."""
        await deferLater(self.clock, _GAP_WITHIN_WORK)
        is_at_work = any(self.calls) or self.permits.unmarked or self.arbiter.drain_work
        if is_at_work or self.clock.seconds() < self._worked_at + _GAP_WITHIN_WORK:
            return False
        worked_at, request = self._worked_at, await self.offload(lambda: conversation.for_one_token(fields))
        cold = await self.calls.make_own_call(self.server, request)
        warm = await self.calls.make_own_call(self.server, request) if cold.reply and cold.reply.ok else cold
        if warm.reply is None or self._worked_at != worked_at:
            return False
        cost = cold.seconds - warm.seconds
        has_helped = warm.reply.ok and cost >= _LEAST_GAIN_SECONDS and cold.seconds >= _LEAST_GAIN_RATIO * warm.seconds
        self._useless, self._knows_the_cost = None if has_helped else trial, has_helped
        self.arbiter.note_reload_seconds(self.server.config.base_url, cost if has_helped else 0)
        logs.info("model_warmed_up", seconds=round(cost, 3), helped=has_helped, status=warm.reply.status)
        return True
