from math import inf

import pytest
from twisted.internet.defer import Deferred

from hsgate.drain import operations
from hsgate.errors import GateError
from hsgate.gpu.arbiter import GpuState
from hsgate.hindsight.routes import Action
from hsgate.model_proxy.admission import LetThrough
from hsgate.model_proxy.client import error_reply
from hsgate.model_proxy.dispatcher import Dispatcher
from hsgate.model_proxy.llama_cpp import LlamaCpp
from hsgate.queue.fingerprints import Effect
from hsgate.web import mcp_call
from hsgate.web.pipeline import Pipeline
from tests.support.simulation import simulate

SEEDS = range(60)
"""The gate must pass the very seeds on which each planted bug must be caught."""


@pytest.mark.parametrize("seed", SEEDS)
def test_the_promise_holds_under_faults(seed):
    simulate(seed)


def test_an_operation_that_arrives_late_and_loses_its_worker_can_be_released():
    simulate(506)


def test_a_document_that_is_stored_long_after_its_batch_was_cut_off_is_not_doubled():
    simulate(883)


def test_a_new_key_brings_back_no_restored_write_that_this_key_has_deleted():
    simulate(733)


def test_a_write_keeps_protections_that_hindsight_accepted_and_then_could_not_show():
    simulate(722)


def test_a_write_whose_key_was_refused_does_not_take_its_own_text_for_newer_content():
    simulate(8968)


def test_a_skip_is_noticed_though_the_first_try_could_not_read_the_document():
    simulate(8782)


def test_work_that_was_lost_before_a_job_began_gives_it_no_negative_time():
    simulate(7823)


def test_a_slow_write_that_fails_just_before_each_release_is_set_aside_in_the_end():
    simulate(7698)


def test_a_new_keys_write_keeps_protections_that_were_read_just_before_hindsight_stopped_answering():
    simulate(7342)


def test_a_new_key_for_one_write_of_a_restored_batch_brings_back_none_that_was_deleted():
    simulate(5173)


def test_a_write_that_is_delivered_in_the_instant_of_a_recall_is_found():
    simulate(1944)


def forget_an_operation_whose_submit_failed(patch):
    patch.setattr("hsgate.hindsight.http.ConnectError", Exception)


def never_look_at_the_document(patch):
    patch.setattr("hsgate.queue.fingerprints.effect_on", lambda *_: Effect.ABSENT)


def take_a_failure_for_a_delivery(patch):
    def fail(db, run, error, choice, now):
        return operations.deliver(db, run, now, 0, None)

    patch.setattr(operations, "fail", fail)


def believe_every_completion(patch):
    patch.setattr("hsgate.drain.judge.was_skipped", lambda *_: False)


def ignore_the_windows(patch):
    patch.setattr("hsgate.schedule.windows.Schedule.current", lambda self, now: next(self.spans_from(now), None))


def forget_deletes_in_a_restore(patch):
    patch.setattr("hsgate.queue.delete_log.covered_by", lambda *_: ([], []))


def forget_a_writes_protections(patch):
    patch.setattr("hsgate.hindsight.bank_settings.Protection.covers", lambda *_: True)


def keep_a_permit_that_a_person_needs(patch):
    patch.setattr("hsgate.model_proxy.permits.Permits.is_stuck", lambda *_: False)


def send_a_long_text_as_it_is(patch):
    patch.setattr("hsgate.queue.long_texts.for_slicing", lambda submission, *_: submission)


def fail_every(action):
    """The gate's own error for a request, as if Hindsight had not answered."""

    def plant(patch):
        answer = Pipeline.answer

        async def answer_or_fail(self, call):
            if call.target.action is action:
                raise GateError(502, "Planted.")
            return await answer(self, call)

        patch.setattr(Pipeline, "answer", answer_or_fail)

    plant.__name__ = f"fail_every_{action.name.lower()}"
    return plant


def abort_nothing_once_a_call_has_been_let_through(patch):
    carry_out = Dispatcher._carry_out

    def carry_out_no_abort(self, call, decision):
        if not (call.running and any(each["let_through"] for each in self.usage.totals.values())):
            carry_out(self, call, decision)

    patch.setattr(Dispatcher, "_carry_out", carry_out_no_abort)


def take_any_moment_for_a_lull(patch):
    patch.setattr(GpuState, "lull_at", lambda _, now, drain, **__: -inf if drain.idle_seconds else inf)


def forget_the_quiet_time(patch):
    wait_for = GpuState.wait_for

    def with_no_quiet_time(state, claim, now, drain):
        return wait_for(state, claim, now, drain.model_copy(update={"quiet_seconds": 0}))

    patch.setattr(GpuState, "wait_for", with_no_quiet_time)


def answer_a_due_call_with_an_error(patch):
    carry_out = Dispatcher._carry_out

    def refuse(self, call, decision):
        if isinstance(decision, LetThrough) and not call.running:
            self._answer(call, error_reply("Later.", 429))
        else:
            carry_out(self, call, decision)

    patch.setattr(Dispatcher, "_carry_out", refuse)


def hold_a_call_past_its_timeout(patch):
    patch.setattr("hsgate.model_proxy.deadlines.Deadlines.due", lambda *_: 1e12)


def take_an_append_over_mcp_for_a_replace(patch):
    item_of = mcp_call._item_of
    patch.setattr(mcp_call, "_item_of", lambda tool: item_of(tool) | {"update_mode": "replace"})


def let_an_aborted_slice_run_on(patch):
    evaluate = LlamaCpp._evaluate

    def shielded(*arguments):
        result = Deferred()
        Deferred.fromCoroutine(evaluate(*arguments)).addBoth(lambda value: result.called or result.callback(value))
        return result

    patch.setattr(LlamaCpp, "_evaluate", shielded)


IN_THE_PROXY = [
    keep_a_permit_that_a_person_needs,
    abort_nothing_once_a_call_has_been_let_through,
    let_an_aborted_slice_run_on,
    answer_a_due_call_with_an_error,
    hold_a_call_past_its_timeout,
    fail_every(Action.REFLECT),
]


@pytest.mark.parametrize(
    "plant",
    [
        forget_an_operation_whose_submit_failed,
        never_look_at_the_document,
        take_a_failure_for_a_delivery,
        believe_every_completion,
        ignore_the_windows,
        forget_deletes_in_a_restore,
        forget_a_writes_protections,
        send_a_long_text_as_it_is,
        *map(fail_every, (Action.GET_DOCUMENT, Action.LIST_DOCUMENTS, Action.RECALL)),
        take_any_moment_for_a_lull,
        forget_the_quiet_time,
        take_an_append_over_mcp_for_a_replace,
        *IN_THE_PROXY,
    ],
)
@pytest.mark.slow
def test_it_catches_a_planted_bug(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=r"^seed \d+: "):
        for seed in SEEDS[3::5] if plant in IN_THE_PROXY else SEEDS:
            simulate(seed)
