"""A statement comes with its date, and with what was said about it later."""

import json
from itertools import cycle

import pytest

from testkit.embedding import embedder
from tests.quick.recall.asking import found, recall, shown, stored
from tests.support.harness import HOUR, Harness

TUESDAY, THURSDAY = "The budget meeting with Priya is on Tuesday at 10.", "No, sorry, it moved to Thursday."
WHEN = "When is the budget meeting with Priya?"


@pytest.fixture(params=["by words", "by meaning too"])
def either(request):
    return Harness(embedder=embedder()) if "meaning" in request.param else Harness()


def note(h, *texts, **item):
    h.bank("POST", "/memories", {"items": [{"content": text} | item for text in texts], "async": True})


def turns(*texts):
    return [{"role": role, "content": text} for role, text in zip(cycle(["user", "assistant"]), texts)]


FORMS = {
    "JSON": json.dumps,
    "JSON Lines": lambda said: "\n".join(map(json.dumps, said)),
    "lines": lambda said: "\n".join(f"{turn['role'].title()}: {turn['content']}" for turn in said),
    "markers": lambda said: "\n".join("[role: {role}]\n{content}\n[{role}:end]".format(**turn) for turn in said),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("between", [0, 40])
def test_a_correction_comes_with_what_it_corrects(h, form, between):
    h.append("d", FORMS[form](turns("Hello.", "Hi.", TUESDAY, "Noted.")))
    for number in range(between):  # The correction is then in another block of the index.
        h.replace(f"other {number}", "Something else.")
    h.append("d", FORMS[form](turns(THURSDAY, "Changed.", "Bye.")))
    assert found(h, WHEN) == [f"user: {TUESDAY}\nassistant: Noted.\nuser: {THURSDAY}"]


def test_turns_that_are_far_apart_are_passages_of_their_own(h):
    h.append("d", json.dumps(turns(TUESDAY, "Let me see. " * 200, THURSDAY)))
    assert found(h, WHEN) == [f"user: {TUESDAY}", f"user: {THURSDAY}"]


@pytest.mark.parametrize(("seconds", "tags", "follows"), [(20, ["a"], True), (HOUR, ["a"], False), (20, ["b"], False)])
def test_notes_with_no_id_follow_each_other_if_they_come_soon_and_pass_the_filter(h, seconds, tags, follows):
    note(h, TUESDAY, tags=["a"])
    h.run(seconds)
    note(h, THURSDAY, tags=tags)
    assert found(h, WHEN, tags=["a"]) == [TUESDAY, THURSDAY][: 1 + follows]


def test_a_batch_of_notes_follows_nothing(h):
    note(h, TUESDAY)
    h.run(20)
    note(h, "Bob rows.", "Carol sings.")
    assert found(h, WHEN) == [TUESDAY]


def test_a_later_statement_on_the_subject_comes_from_another_conversation(either):
    either.replace("first", TUESDAY)
    either.replace("second", moved := "The meeting moved to Thursday.")
    either.replace("third", "Lunch is at noon.")
    either.run(2)
    assert found(either, WHEN) == [TUESDAY, moved]


@pytest.mark.parametrize(
    ("told", "place"), [("No, the meeting moved to Thursday.", 1), (TUESDAY.replace("Tuesday", "Thursday"), 0)]
)
def test_a_statement_goes_beside_the_stored_fact_on_which_it_bears(either, told, place):
    stored(either, TUESDAY, "The user likes tea", "The user has a bicycle")
    either.replace("d", told)
    either.run(2)
    assert shown(either, WHEN).index(told) == place


def test_what_is_appended_to_a_delivered_document_follows_its_fact(h):
    h.append("d", TUESDAY)
    h.flush()
    h.append("d", THURSDAY)
    assert shown(h, WHEN) == [TUESDAY, THURSDAY]


def test_among_equal_matches_the_newest_is_first(h):
    for number in (1, 3, 2):
        h.replace(f"d{number}", f"The locker code is {number}.", timestamp=f"2026-05-0{number}T10:00:00Z")
    assert found(h, "locker code") == [f"The locker code is {number}." for number in (3, 2, 1)]


@pytest.mark.parametrize(
    ("timestamp", "date"),
    [
        ("2026-05-28T23:30:00Z", "2026-05-29 "),
        ("2026-05-28T23:30:00-07:00", "2026-05-28 "),
        ("2026-05-28T23:30:00", "2026-05-28 "),
        ("unset", ""),
    ],
)
def test_a_passage_begins_with_the_date_on_which_it_was_told(h, timestamp, date):
    h.hindsight.configs["b"] = {"default_timezone": "Europe/Berlin"}
    h.replace("d", told := "I have a dentist appointment tomorrow.", timestamp=timestamp)
    assert [each["text"] for each in recall(h, "dentist").json()["results"]] == [date + told]


DAYS = {"05-20": "kettle", "05-27": "fence", "05-30": "ladder", "06-02": "boiler", "06-03": "garage"}


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("What did we do yesterday?", ["boiler"]),
        ("Tell me what happened yesterday.", ["boiler"]),
        ("What did I say this morning?", ["garage"]),
        ("What happened last week?", ["ladder", "fence"]),
        ("What did we do last weekend?", ["ladder"]),
        ("What happened on 20 May?", ["kettle"]),
        ("What did I tell you on 2026-05-27?", ["fence"]),
        ("What did we talk about two weeks ago?", ["kettle"]),
        ("What did we do on Tuesday?", ["boiler"]),
        ("Was haben wir gestern gemacht?", ["boiler"]),
        ("Was habe ich heute Morgen gesagt?", ["garage"]),
        ("¿Qué hicimos la semana pasada?", ["ladder", "fence"]),
        ("Что мы делали вчера?", ["boiler"]),
        ("我们昨天做了什么\uff1f", ["boiler"]),
        ("That is all for today.", []),
        ("Can we do it? Who sat there?", []),
        ("What is on tomorrow?", []),
        ("What was the exchange rate of the rupiah yesterday?", []),
    ],
)
def test_a_question_about_a_time_finds_what_was_told_then(h, query, expected):
    for day, thing in DAYS.items():
        h.replace(thing, f"I mended the {thing}.", timestamp=f"2026-{day}T09:00:00Z")
    assert found(h, query, query_timestamp="2026-06-03T12:00:00") == [f"I mended the {each}." for each in expected]


def test_a_day_is_the_banks_and_a_request_may_give_the_window(h):
    h.hindsight.configs["b"] = {"default_timezone": "Asia/Tokyo"}
    h.replace("early", "I mended the fence.", timestamp="2026-05-31T14:00:00Z")
    h.replace("late", "I mended the boiler.", timestamp="2026-05-31T16:00:00Z")
    assert found(h, "What did we do yesterday?") == ["I mended the fence."]
    window = {"start": "2026-05-31T15:00:00Z", "end": "2026-05-31T16:00:00Z"}
    assert found(h, "What did we do?", temporal_window=window) == ["I mended the boiler."]


def test_a_filter_applies_before_the_nearest_are_chosen():
    h = Harness(embedder=embedder())
    h.replace("mine", own := "I am allergic to penicillin.", tags=["me"])
    note(h, *(f"I have {number} allergies." for number in range(400)), tags=["others"])
    h.run(5)
    assert found(h, "Do I have any allergies?", tags=["me"]) == [own]


def test_a_filter_applies_before_the_holders_of_a_common_word_are_cut(h):
    h.replace("mine", own := "Alice keeps bees.", tags=["me"])
    h.replace("theirs", "\n".join(f"Tom: Hive {number} has bees." for number in range(1500)), tags=["others"])
    assert found(h, "bees", tags=["me"]) == [own]
