"""Several documents to an operation."""

import pytest

from tests.quick.drain.steps import SHORT, append_to_each, operations, warm
from tests.support.harness import ALWAYS, HOUR, NIGHT, Harness


def test_it_starts_with_one_document_and_then_sends_what_the_forecast_allows(h):
    h.hindsight.delay = 10
    append_to_each(h, "abcdefgh")
    h.flush()
    assert operations(h)[:2] == ["a", "bcdef"]


@pytest.mark.parametrize(("seconds", "drain"), [(40, {}), (1, {"batch_seconds": 0})])
def test_one_document_goes_at_a_time_on_a_slow_model_or_when_asked(seconds, drain):
    h = warm(seconds, drain=drain)
    append_to_each(h, "abc")
    h.flush()
    assert operations(h) == ["a", "b", "c"]


def test_a_batch_keeps_to_one_caller_one_strategy_and_one_set_of_document_tags():
    h = Harness(keys={"k", "other"})
    h.replace("lesson", "text", key="k")
    h.flush()
    for name, options in zip(
        "abcde", [{}, {"key": "other"}, {"strategy": "s"}, {"envelope": {"document_tags": ["t"]}}, {}], strict=True
    ):
        h.replace(name, "text", **{"key": "k"} | options)
    h.flush()
    assert operations(h)[1:] == ["ae", "b", "c", "d"]


def test_a_batch_stays_within_the_limit_on_tokens():
    h = warm(drain={"max_append_tokens": 100})
    for name, length in zip("abcde", [150, 150, 150, 900, 10], strict=True):
        h.replace(name, "x" * length)
    h.flush()
    assert operations(h) == ["ab", "c", "d", "e"]


def test_only_what_may_go_joins_a_batch():
    h = warm(urgent=[{"tag": "now"}])
    h.admin("pause")
    for name in "abc":
        h.replace(name, "text", tags=["now"] * (name != "b"))
    h.admin("resume")
    h.run(60)
    assert operations(h) == ["ac"]


def test_batches_shrink_to_end_with_the_window():
    h = Harness(windows=SHORT)
    h.hindsight.seconds_per_byte = 1
    for number in range(200):
        h.replace(f"{number}", "four")
    h.skip_to(NIGHT)
    h.run(HOUR)
    assert max(len(body["items"]) for _, _, body in h.hindsight.retains) > 8
    assert NIGHT + 585 < max(op.due for op in h.hindsight.ops.values()) <= NIGHT + 600


@pytest.mark.parametrize("straggle", [0, 20, 200])
@pytest.mark.parametrize("bad", ["b", "bd"])
def test_only_the_bad_writes_of_a_failed_batch_are_sent_again(straggle, bad):
    h = warm(windows=ALWAYS)
    h.hindsight.fail_on, h.hindsight.straggle = "POISON", straggle
    h.admin("pause")
    accepted = dict(zip("abcde", append_to_each(h, "abcde", bad), strict=True))
    h.admin("resume")
    h.run(2 * HOUR)
    good = [name for name in "abcde" if name not in bad]
    assert [(h.text(name), h.status_of(accepted[name])) for name in good] == [("once", "completed")] * len(good)
    assert (operations(h)[0], set(operations(h)[1:])) == ("abcde", set(bad))
    assert [(write["document"], write["attempts"]) for write in h.set_aside()] == [(name, 5) for name in bad]


@pytest.mark.parametrize("turn", ["once", '[{"said":"once"}]'])
def test_what_hindsights_retries_add_again_while_the_gate_is_down_is_taken_out(turn):
    h = warm()
    h.hindsight.fail_on = "POISON"
    for name, text in (("good", turn), ("deleted", turn), ("bad", "POISON")):
        h.append(name, text)
    h.admin("flush")
    h.run(60, until=lambda: h.sent)
    h.run(0.1)
    h.document("DELETE", "deleted")
    h.life.dead = True
    h.run(600)
    assert h.text("good").count("once") == 4
    h.restart()
    assert h.document("GET", "good").json()["original_text"] == turn
    h.run(HOUR)
    h.flush()
    assert (h.text("good"), h.text("deleted")) == (turn, None)


def test_a_batch_that_somebody_retries_while_it_is_in_doubt_is_waited_for_again():
    h = warm(drain={"op_deadline_seconds": 400})
    h.hindsight.fail_on, h.hindsight.straggle = "POISON", 100
    append_to_each(h, "ab", bad="a")
    h.admin("flush")
    h.run(10, until=lambda: h.hindsight.retains)
    h.wire.down = True
    h.run(300)
    h.wire.down = False
    h.run(HOUR, until=lambda: h.disk.db.execute("SELECT may_land_until FROM operations").fetchone()[0])
    h.run(370)
    h.hindsight.max_retries = 0
    h.hindsight.retry(next(op for op in h.hindsight.ops.values() if op.status == "failed"))
    h.admin("flush")
    h.run(100)
    for _ in range(2):
        h.flush()
        h.run(HOUR)
    assert h.text("b") == "once"


def test_a_long_document_that_a_failed_batch_has_stored_whole_is_not_sent_again():
    h = warm()
    h.hindsight.fail_on = "POISON"
    h.replace("a", "long " * 1000)
    h.replace("b", "POISON")
    h.flush()
    assert (operations(h)[0], "a" in "".join(operations(h)[1:]), h.text("a")) == ("ab", False, "long " * 1000)


def test_a_deadlock_between_a_batchs_documents_is_no_fault_of_the_loser():
    h, errors = warm(windows=ALWAYS), iter([None, "DeadlockDetectedError: deadlock detected"])
    h.admin("pause")
    append_to_each(h, "ab")
    h.hindsight._model_error = lambda _: next(errors, None)
    h.admin("resume")
    h.run(HOUR)
    assert (operations(h), h.text("a"), h.text("b")) == (["ab", "b"], "once", "once")
    assert h.hindsight.retains[1][0] - h.hindsight.retains[0][0] < 300 + 60  # The hold, with no backoff after it.


def test_a_delete_or_a_patch_of_one_document_touches_no_other():
    h = warm(10)
    append_to_each(h, "abc")
    h.admin("flush")
    h.run(5)
    h.document("DELETE", "a")
    h.document("PATCH", "b", {"tags": ["t"]})
    h.flush()
    stored = h.hindsight.banks["b"]
    assert (operations(h), "a" in stored, stored["b"]["tags"], stored["c"]["tags"]) == (["abc"], False, ["t"], [])


def test_a_timeout_makes_the_next_operations_smaller():
    h = warm(windows=ALWAYS)
    h.hindsight.fail_on, h.hindsight.fail_status = " ", "504 timed out"
    h.admin("pause")
    append_to_each(h, "abcdefghijkl")
    h.admin("resume")
    h.run(10)
    h.hindsight.fail_on = None
    h.run(HOUR)
    assert ([len(each) for each in operations(h)], h.set_aside()) == ([12, 3, 5, 4], [])


@pytest.mark.parametrize("stop", ["pause", "the window's end"])
def test_a_failure_brings_no_model_call_after(stop):
    h = Harness(windows=SHORT)
    h.hindsight.fail_on, h.hindsight.delay = "POISON", 30
    h.skip_to(NIGHT + (0 if stop == "pause" else 590))
    h.append("d", "POISON")
    h.run(5)
    if stop == "pause":
        h.admin("pause")
    h.run(HOUR)
    (op,) = [op for op in h.hindsight.ops.values() if op.body]
    assert (op.retries, [target for _, target, _ in h.wire.requests if "dry-run" in target]) == (1, [])


def test_documents_that_gave_no_facts_are_counted_and_named(h):
    for name in "abc":
        h.replace(name, "text" if name == "b" else "nothing to say")
    h.flush()
    h.restart()
    shown = h.admin("status")["no_facts"]
    assert (operations(h), shown["count"], [each["document"] for each in shown["latest"]]) == (
        ["a", "bc"],
        2,
        ["c", "a"],
    )


@pytest.mark.parametrize("mode", ["replace", "append"])
@pytest.mark.parametrize("straggle", [0, 100])
def test_a_long_document_of_a_failed_batch_gets_all_its_facts_and_no_other_is_blamed(mode, straggle):
    h = warm(windows=ALWAYS, drain={"max_attempts": 1})
    h.hindsight.loses_a_chunk, h.hindsight.straggle = True, straggle
    h.admin("pause")
    h.replace("a", "word " * 1400, update_mode=mode)
    h.append("b", "once")
    h.admin("resume")
    h.run(HOUR)
    assert (operations(h)[0], h.set_aside()) == ("ab", [])
    assert (h.text("a"), h.hindsight.banks["b"]["a"]["memory_unit_count"], h.text("b")) == ("word " * 1400, 3, "once")


def test_with_a_providers_batch_api_each_document_goes_alone():
    h = warm()
    h.hindsight.uses_batch_api = True
    append_to_each(h, "abc")
    h.flush()
    assert operations(h) == ["a", "b", "c"]


@pytest.mark.parametrize(("version", "stored"), [("1.2.0", ["one\ntwo"]), ("0.8.6", ["one", "two"])])
@pytest.mark.parametrize("is_up", [True, False])
def test_items_with_no_id_become_the_same_documents_in_a_gates_first_moment(version, stored, is_up):
    h = Harness(prepare=lambda hindsight: setattr(hindsight, "version", version))
    h.disk.db.execute("DELETE FROM meta WHERE name = 'version'")
    h.wire.down = not is_up
    h.restart()
    assert h.bank("POST", "/memories", {"items": [{"content": "one"}, {"content": "two"}]}).status == 200
    h.wire.down = False
    h.flush()
    assert [document["original_text"] for document in h.hindsight.banks["b"].values()] == stored
