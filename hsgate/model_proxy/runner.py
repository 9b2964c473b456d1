"""One run of a background call at the model server, and the counting of what it took."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from twisted.internet.defer import CancelledError, Deferred

from hsgate.core import Component
from hsgate.gpu.arbiter import Arbiter
from hsgate.gpu.usage import Measure, ModelUsage
from hsgate.hindsight.http import Reply, Unavailable
from hsgate.hindsight.jobs import HINDSIGHTS_JOBS, ModelJob
from hsgate.model_proxy.calls import BackgroundCall
from hsgate.model_proxy.client import error_reply, reply_to_failure
from hsgate.model_proxy.concurrency import Finished
from hsgate.model_proxy.cuts import CutWatch
from hsgate.model_proxy.llama_cpp import Attempt
from hsgate.model_proxy.streams import tokens_of
from hsgate.model_proxy.upstream import ModelServer
from hsgate.model_proxy.warmer import Warmer
from hsgate.telemetry import logs

_ALONE = 1.01
_OUT_OF_ROOM = (429, 500)
"""What a server may answer if the gate has chosen to run too many calls at once."""


@dataclass(kw_only=True, eq=False)
class Runner(Component):
    """Runs and aborts the calls that the dispatcher gives it."""

    arbiter: Arbiter
    usage: ModelUsage
    warmers: dict[ModelServer, Warmer]
    cuts: CutWatch
    _running: set[BackgroundCall] = field(default_factory=set)
    _shared_until: float = 0

    def start(self, call: BackgroundCall, on_end: Callable[[Reply | None], None]) -> None:
        """Start a call. Unless it is cancelled, `on_end` gets its answer, or None if it is to wait again."""

        async def run() -> None:
            try:
                reply = await self._run(call)
            except CancelledError:
                return
            on_end(reply)

        self._share_out_time()
        self._running.add(call)
        self.usage.load.note(self.clock.wall(), calls=1)
        call.seconds = call.seconds_kept = 0
        call.running = running = Deferred[None]()
        running.addCallback(lambda _: Deferred.fromCoroutine(run())).callback(None)

    def cancel(self, call: BackgroundCall) -> None:
        if call.running:
            call.running.cancel()

    def abort(self, call: BackgroundCall) -> None:
        if call.running:
            self.cancel(call)
            call.was_aborted = True
            self.usage.add(call.job, Measure.ABORTS)
            self.usage.note_waste(call.job, call.seconds - call.seconds_kept)

    async def _run(self, call: BackgroundCall) -> Reply | None:
        began, concurrency = self.clock.seconds_awake(), call.server.concurrency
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
            self.usage.load.note(self.clock.wall(), calls=-1)
            call.running = None
            if call.job is ModelJob.RETAIN:
                self.arbiter.note_cost_of_aborts(are_cheap=call.is_cheap_to_abort)
            if call.job is not ModelJob.WARM_UP:
                self.warmers[call.server].after_a_call()
        self.arbiter.call_ended()
        if reply is None:
            return None
        at_once = (self.clock.seconds_awake() - began) / call.seconds if call.seconds else 1
        if reply.status in _OUT_OF_ROOM and call.server.config.parallel is None and limit > 1 and at_once > _ALONE:
            call.limit_when_it_failed = max(call.limit_when_it_failed, limit)
            concurrency.step_down(limit)
            return None
        if call.limit_when_it_failed and not reply.ok:  # It fails alone too, so the other calls were not the cause.
            concurrency.restore(call.limit_when_it_failed)
        self._count(call, reply, at_once)
        if call.job in HINDSIGHTS_JOBS:  # The answer does not wait for this.
            Deferred.fromCoroutine(self.cuts.examine(call, reply))
        return reply

    async def _ask_the_model(self, call: BackgroundCall) -> Reply | None:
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
            is_bounded=call.job in HINDSIGHTS_JOBS,
            gives_way=can_wait(),
            is_warm_up=call.job is ModelJob.WARM_UP,
            on_progress=note_progress,
            on_waste=partial(self.usage.note_waste, call.job),
        )
        try:
            if call.job is not ModelJob.WARM_UP:
                await self.warmers[call.server].before_a_call()
            reply = await call.server.answer(attempt)
            is_down = reply.status == 503
        except Unavailable as failure:
            reply, is_down = reply_to_failure(failure), failure.never_sent
        call.server.note_down(is_down=is_down)
        if is_down and not call.is_due:  # A call that has only been given overdue work's share can wait again.
            call.was_let_through = False
        return None if is_down and can_wait() else reply

    def _keep_seconds(self, call: BackgroundCall) -> None:
        self.arbiter.work_was_kept(call.seconds - call.seconds_kept)
        call.seconds_kept = call.seconds

    def _count(self, call: BackgroundCall, reply: Reply, at_once: float) -> None:
        job, tokens = call.job, tokens_of(reply.body)
        self._keep_seconds(call)
        self.usage.add(job, Measure.CALLS)
        self.usage.add(job, Measure.EVALUATED_TOKENS, tokens.evaluated)
        self.usage.add(job, Measure.CACHED_TOKENS, tokens.cached)
        self.usage.add(job, Measure.EVALUATED_OR_CACHED_TOKENS, tokens.prompt - tokens.evaluated - tokens.cached)
        self.usage.add(job, Measure.GENERATED_TOKENS, tokens.generated)
        self.usage.add(job, Measure.THINKING_TOKENS, tokens.thinking)
        if job is ModelJob.RETAIN and not call.was_aborted:  # Only extraction has many calls, of much the same kind.
            warming = call.server.seconds_to_warm_a_slot(tokens.cached)
            call.server.concurrency.note_finished(Finished(call.seconds, tokens.generated, at_once, warming))
        if self.arbiter.was_asked_for(job, call.arrived):  # Its operation may go on to another call.
            self.arbiter.person_asked_for([job])

    def _share_out_time(self) -> None:
        """Count the model's time once, shared among the calls that are running."""
        now = self.clock.seconds_awake()
        for call in self._running:
            share = (now - self._shared_until) / len(self._running)
            call.seconds += share
            self.usage.add(call.job, Measure.SECONDS, share)
        self._shared_until = now
