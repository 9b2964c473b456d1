"""One run of a background call at the model server, and the counting of what it took."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import inf

from twisted.internet.defer import CancelledError, Deferred

from hsgate.core import Component
from hsgate.gpu.arbiter import Arbiter
from hsgate.gpu.usage import Measure, ModelUsage
from hsgate.hindsight.http import Reply, Unavailable
from hsgate.hindsight.jobs import ModelJob
from hsgate.model_proxy.calls import OpenCall
from hsgate.model_proxy.client import error_reply, reply_to_failure
from hsgate.model_proxy.concurrency import Finished
from hsgate.model_proxy.llama_cpp import Attempt
from hsgate.model_proxy.streams import tokens_of
from hsgate.model_proxy.upstream import ModelServer
from hsgate.schedule.scheduler import Scheduler
from hsgate.telemetry import logs

_ALONE = 1.01
_OUT_OF_ROOM = (429, 500)
"""What a server may answer if the gate has chosen to run too many calls at once."""
_RETRY_WHILE_DOWN_SECONDS = 2


@dataclass(kw_only=True, eq=False)
class Runner(Component):
    """Runs and aborts the calls that the dispatcher gives it."""

    server: ModelServer
    arbiter: Arbiter
    scheduler: Scheduler
    usage: ModelUsage
    down_since: float = inf
    down_until: float = -inf
    """When to try a model server again that is down."""
    _running: set[OpenCall] = field(default_factory=set)
    _shared_until: float = 0

    @property
    def most_at_once(self) -> int:
        return self.server.most_at_once

    def is_cheap_to_abort(self, call: OpenCall) -> bool:
        return call.can_resume and self.server.aborts_are_cheap

    def start(self, call: OpenCall, on_end: Callable[[Reply | None], None]) -> None:
        """Start a call. Unless it is cancelled, `on_end` gets its answer, or None if it is to wait again."""

        async def run() -> None:
            try:
                reply = await self._run(call)
            except CancelledError:
                return
            on_end(reply)

        self._share_out_time()
        self._running.add(call)
        call.seconds = call.seconds_kept = 0
        call.running = running = Deferred[None]()
        running.addCallback(lambda _: Deferred.fromCoroutine(run())).callback(None)

    def cancel(self, call: OpenCall) -> None:
        if call.running:
            call.running.cancel()

    def abort(self, call: OpenCall) -> None:
        if call.running:
            self.cancel(call)
            call.was_aborted = True
            self.usage.add(call.job, Measure.ABORTS)
            self.usage.note_waste(call.job, call.seconds - call.seconds_kept)

    async def _run(self, call: OpenCall) -> Reply | None:
        began, concurrency = self.clock.seconds_awake(), self.server.concurrency
        limit = concurrency.limit
        try:
            reply = await self._ask_the_model(call)
        except CancelledError:
            raise
        except Exception as error:
            logs.crash("request_error", error)
            reply = error_reply("hsgate failed on this call. Its log says where.", 500)
        finally:
            self._share_out_time()
            self._running.discard(call)
            call.running = None
            if call.job is ModelJob.RETAIN:
                self.arbiter.note_cost_of_aborts(are_cheap=self.is_cheap_to_abort(call))
        self.arbiter.call_ended()
        if reply is None:
            return None
        at_once = (self.clock.seconds_awake() - began) / call.seconds if call.seconds else 1
        if reply.status in _OUT_OF_ROOM and self.server.parallel is None and limit > 1 and at_once > _ALONE:
            call.limit_when_it_failed = max(call.limit_when_it_failed, limit)
            concurrency.step_down(limit)
            return None
        if call.limit_when_it_failed and not reply.ok:  # It fails alone too, so the other calls were not the cause.
            concurrency.restore(call.limit_when_it_failed)
        self._count(call, reply, at_once)
        return reply

    async def _ask_the_model(self, call: OpenCall) -> Reply | None:
        def note_progress() -> None:
            self._share_out_time()
            if call.was_aborted and not call.seconds_kept:  # The time that it took to get back to where it was.
                self.usage.note_waste(call.job, call.seconds)
            self._keep_seconds(call)

        def can_wait() -> bool:
            return not (call.was_let_through or self.arbiter.awaited[call.job])

        attempt = Attempt(
            request=call.request,
            progress=call.progress,
            is_bounded=call.job is not ModelJob.BACKGROUND,
            gives_way=can_wait(),
            on_progress=note_progress,
            on_waste=partial(self.usage.note_waste, call.job),
        )
        try:
            if self.server.kind is None:
                await self.server.identify(call.request.headers)
                return None  # What kind it is may change the decision.
            reply = await self.server.answer(attempt)
            is_down = reply.status == 503
        except Unavailable as failure:
            reply, is_down = reply_to_failure(failure), failure.never_sent
            self.server.kind = None if is_down else self.server.kind
        was_down, now = self.down_since < inf, self.clock.seconds()
        if is_down != was_down:
            logs.warn("model_down") if is_down else logs.info("model_up")
        self.down_since = min(self.down_since, now) if is_down else inf
        self.down_until = now + _RETRY_WHILE_DOWN_SECONDS if is_down else -inf
        if is_down and not call.is_due:  # A call that has only been given overdue work's share can wait again.
            call.was_let_through = False
        return None if is_down and can_wait() else reply

    def _keep_seconds(self, call: OpenCall) -> None:
        self.arbiter.work_was_kept(call.seconds - call.seconds_kept)
        call.seconds_kept = call.seconds

    def _count(self, call: OpenCall, reply: Reply, at_once: float) -> None:
        job, tokens = call.job, tokens_of(reply.body)
        self._keep_seconds(call)
        self.usage.add(job, Measure.CALLS)
        self.usage.add(job, Measure.EVALUATED_TOKENS, tokens.evaluated)
        self.usage.add(job, Measure.CACHED_TOKENS, tokens.cached)
        self.usage.add(job, Measure.GENERATED_TOKENS, tokens.generated)
        self.usage.add(job, Measure.THINKING_TOKENS, tokens.thinking)
        if job is ModelJob.RETAIN and not call.was_aborted:  # Only extraction has many calls, of much the same kind.
            warming = self.server.seconds_to_warm_a_slot(tokens.cached)
            self.server.concurrency.note_finished(Finished(call.seconds, tokens.generated, at_once, warming))
        if self.arbiter.was_asked_for(job, call.arrived):  # Its operation may go on to another call.
            self.arbiter.person_asked_for([job])

    def _share_out_time(self) -> None:
        """Count the model's time once, shared among the calls that are running."""
        now = self.clock.seconds_awake()
        is_off_peak = bool(self._running) and self.scheduler.is_off_peak
        for call in self._running:
            share = (now - self._shared_until) / len(self._running)
            call.seconds += share
            self.usage.add(call.job, Measure.SECONDS, share)
            self.usage.add(call.job, Measure.OFF_PEAK_SECONDS, share if is_off_peak else 0)
        self._shared_until = now
