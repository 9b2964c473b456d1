"""Every part of a long text is extracted, once."""

import json
import re

import pytest

from hsgate.queue.long_texts import has_gap
from testkit.bank import prose
from tests.support.fake_hindsight import chunks_of, facts_in
from tests.support.harness import HOUR, Harness, answer_with, lose_reply

NOTE, MORE = "A short note.", prose(80_000)
LONG = f"{NOTE}\n{MORE}"


def assert_whole(h, text=LONG):
    assert (h.text("d"), h.hindsight.chunks("b", "d")) == (text, chunks_of(text))
    assert h.hindsight.banks["b"]["d"]["memory_unit_count"] == facts_in(text)
    assert not h.disk.db.execute("SELECT 1 FROM writes").fetchone()


def with_a_note(note=NOTE, **settings):
    h = Harness(**settings)
    h.replace("d", note)
    h.flush()
    h.hindsight.extracted = 0
    return h


def with_a_gap(**item):
    """As an earlier release has left it."""
    h = Harness()
    for text in (NOTE, LONG):
        body = {"items": [{"content": text, "document_id": "d", "timestamp": "2026-05-01T10:00:00+02:00", **item}]}
        h.hindsight.handle("POST", "/v1/default/banks/b/memories", {}, json.dumps(body))
    h.hindsight.retains.clear()
    return h


def mend(h, **more):
    return h.admin("mend", bank="b", document="d", **more)["finding"]


def requests_for_chunks(h):
    return sum("/chunks" in target for _, target, _ in h.wire.requests)


@pytest.mark.parametrize("note", [NOTE, f"\n{NOTE}", '[{"said": "Hello"}]'])
@pytest.mark.parametrize("mode", ["append", "replace"])
def test_a_long_text_after_a_short_one_is_extracted_once(mode, note, log):
    h, text = with_a_note(note), f"{note}\n{MORE}"
    for turns in range(1, 5) if mode == "replace" else ():  # These are skipped.
        h.replace("d", text[: len(text) * turns // 5])
    accepted = h.append("d", MORE) if mode == "append" else h.replace("d", text)
    h.flush()
    assert_whole(h, text)
    assert (h.hindsight.extracted, h.status_of(accepted)) == (facts_in(text), "completed")
    assert not [line for line in log if "outcome=" in line and not re.search("outcome=(padded|delivered)", line)]


@pytest.mark.parametrize("mode", ["append", "replace"])
def test_no_client_sees_the_padding_and_the_write_is_pending_until_it_is_off(mode):
    h = with_a_note()
    h.hindsight.delay, accepted = 10, h.replace("d", MORE if mode == "append" else LONG, update_mode=mode)
    h.admin("flush")
    seen = set()
    while h.status_of(accepted) == "pending":
        seen.add(h.text("d"))
        assert h.document("GET", "d").json()["original_text"] == LONG
        assert h.bank("GET", "/documents").json()["items"][0]["text_length"] == len(LONG)
        h.run(0.5)
    assert f"\n{LONG}" in seen
    assert_whole(h)


@pytest.mark.parametrize("steps", range(0, 60, 3))
def test_a_kill_at_any_step_leaves_the_exact_text_and_every_fact(steps):
    h = with_a_note()
    h.append("d", MORE)
    h.admin("flush")
    last = h.disk.uses + steps
    h.disk.after = lambda: setattr(h.life, "dead", h.life.dead or h.disk.uses == last)
    h.run(60)
    h.restart()
    h.flush()
    assert_whole(h)


def test_a_lost_reply_leaves_no_padding():
    h = with_a_note()
    h.append("d", MORE)
    h.on_next("POST", "/memories", lose_reply)
    h.flush()
    assert_whole(h)


def test_a_gap_that_was_not_foreseen_is_mended_before_the_write_counts_as_delivered(log):
    stored = prose(70_000, seed=1)
    h = with_a_note(stored)
    h.hindsight._chunks["b", "d"] = {0: stored[:2000]}  # As after a change of the bank's chunk size.
    accepted = h.replace("d", text := f"{stored}\nOne more line.")
    h.flush()
    assert_whole(h, text)
    outcomes = [line.split("outcome=")[1].split()[0] for line in log if line.startswith("event=operation ")]
    assert (outcomes[1:], h.status_of(accepted)) == (["gap", "padded", "delivered"], "completed")


def test_a_gap_that_no_repair_closes_is_mended_only_once(monkeypatch):
    monkeypatch.setattr("hsgate.queue.long_texts.has_gap", lambda *_: True)
    h = Harness()
    accepted = h.replace("d", LONG)
    h.flush()
    assert (len(h.sent), h.status_of(accepted), h.text("d")) == (3, "completed", LONG)


def test_several_items_that_replace_a_note_are_extracted_once():
    h = with_a_note()
    h.bank("POST", "/memories", {"items": [{"content": text, "document_id": "d"} for text in (LONG, "The end.")]})
    h.flush()
    assert_whole(h, f"{LONG}\nThe end.")
    assert h.hindsight.extracted == facts_in(LONG)


def test_an_upload_that_leaves_a_gap_goes_once_more():
    h = with_a_note()
    h.upload("d", LONG)
    h.flush()
    assert (h.hindsight.chunks("b", "d"), len(h.sent), h.metric("queue_writes")) == (chunks_of(LONG), 3, 0)


def test_ordinary_deliveries_ask_for_no_chunks():
    h = with_a_note()
    for text in (prose(30_000), "short"):
        h.append("d", text)
        h.replace("other", text)
        h.flush()
    assert requests_for_chunks(h) == 0
    h.replace("other", LONG)
    h.flush()
    assert requests_for_chunks(h) == 1


def test_a_key_that_may_not_read_chunks_still_delivers():
    h = Harness()
    accepted = h.replace("d", LONG)
    h.on_next("GET", "/chunks", answer_with(403, {"detail": "forbidden"}))
    h.flush()
    assert (h.status_of(accepted), len(h.sent)) == ("completed", 1)


def test_a_padded_version_that_comes_back_sends_its_own_text():
    h = with_a_note(drain={"max_attempts": 1})
    h.replace("d", LONG)
    h.admin("flush")
    h.run(60, until=lambda: h.disk.db.execute("SELECT 1 FROM writes WHERE state = 'needs_repair'").fetchone())
    h.hindsight.fail_on = "POISON"
    h.replace("d", f"{prose(80_000, seed=2)} POISON")  # It fails in its last slice, with its text stored.
    h.flush()
    assert (h.text("d"), h.hindsight.chunks("b", "d")) == (LONG, chunks_of(LONG))


def test_a_stored_gap_is_found_and_mended_as_paced_work():
    h = with_a_gap(tags=["t"], metadata={"user_name": "Ida"})
    before = h.document("GET", "d").json()
    assert (mend(h, dry_run=True), h.metric("queue_writes")) == ("gap", 0)
    assert [mend(h), mend(h)] == ["mending", "queued"]
    h.run(HOUR)
    assert (h.sent, h.document("GET", "d").json()["original_text"]) == ([], LONG)
    h.append("d", "Later.", tags=["t"], metadata={"user_name": "Ida"})
    h.flush()
    assert_whole(h, f"{LONG}\nLater.")
    assert {(item["timestamp"], *item["tags"], *item["metadata"].values()) for item in h.sent[:2]} == {
        (before["retain_params"]["event_date"], "t", "Ida")
    }
    assert mend(h) == "whole"


@pytest.mark.parametrize("around_the_gate", [False, True])
def test_a_repair_brings_back_no_deleted_document(around_the_gate):
    h = with_a_gap()
    mend(h)
    h.hindsight.banks["b"].clear() if around_the_gate else h.document("DELETE", "d")
    h.flush()
    assert (h.hindsight.banks["b"], h.metric("queue_writes")) == ({}, 0)


def test_a_document_whose_facts_have_different_tags_is_not_mended(monkeypatch):
    h = with_a_gap(tags=["ida", "tom"])
    monkeypatch.setattr(h.hindsight, "_recall", lambda *_: [{"id": "d", "tags": ["ida"]}])
    assert (mend(h), h.metric("queue_writes")) == ("mixed_tags", 0)


TURNS = [{"said": f"Grüße {number} \x1b[0m😀\n{prose(900, number)}", "n": 1.50} for number in range(30)]
FILLER = [f"Fact {number}. {'The same words again. ' * 130}" for number in range(20)]


@pytest.mark.parametrize(
    ("text", "chunks"),
    [
        (LONG, list(chunks_of(LONG).values())),
        (json.dumps(TURNS), [json.dumps([turn], ensure_ascii=False).replace("\\u001b", "") for turn in TURNS]),
        (json.dumps("长" * 100 + MORE), list(chunks_of(json.dumps("长" * 100 + MORE)).values())),
        ("\n\n".join(FILLER), FILLER),
    ],
    ids=["plain", "JSON written anew", "escapes", "mostly filler"],
)
def test_a_gap_is_any_missing_chunk(text, chunks):
    assert not has_gap(text, chunks)
    for missing in (0, len(chunks) // 2, len(chunks) - 1):
        assert has_gap(text, chunks[:missing] + chunks[missing + 1 :])


def test_a_chunk_that_is_kept_only_once_and_a_document_with_no_chunks_are_no_gaps():
    assert not has_gap("Again and again.\n" * 10_000, ["Again and again.\n" * 150])
    assert not has_gap(LONG, [])


def test_chunks_of_another_text_do_not_hide_a_gap():
    assert has_gap(LONG, [prose(40_000, seed=3), LONG[40_000:]])
