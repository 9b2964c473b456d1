"""Queued text is found by meaning, with the real default model."""

import json

import pytest

from hsgate.recall import indexer
from testkit.bank import SECRET, defense
from testkit.embedding import embedder
from tests.quick.recall.asking import found, shown, stored
from tests.support.harness import Harness

ALLERGY, ASKED = "I am allergic to penicillin.", "Do I have any allergies?"


class Counting:
    def __init__(self):
        self.texts, self.baseline, self.is_multilingual = [], embedder().baseline, embedder().is_multilingual

    def embed(self, text):
        self.texts.append(text)
        return embedder().embed(text)


@pytest.fixture
def h():
    return Harness(embedder=Counting())


def tell(h, text, document="d", **item):
    h.append(document, text, **item)
    h.run(2)


@pytest.mark.parametrize(
    ("told", "asked"),
    [
        (ALLERGY, ASKED),
        ("My cat is called Miso.", "Can my cat eat edamame?"),
        ("I stopped eating meat in March.", "Am I a vegetarian?"),
        (ALLERGY, f"Prior context:\n\nuser: Hello\nassistant: Hello, how can I help you today?\n\n{ASKED}"),
    ],
)
def test_it_is_found_in_other_words(h, told, asked):
    for number, text in enumerate(["The build is green again.", told, "The meeting has moved to Friday."]):
        tell(h, text, f"note {number}")
    assert found(h, asked) == [told]


def test_a_correction_comes_just_after_the_stored_fact(h):
    stored(h, "The user lives in Berlin", "The user likes tea", "The user has a bicycle")
    tell(h, "I moved to Lisbon.")
    assert shown(h, "Where do I live?")[:2] == ["The user lives in Berlin", "I moved to Lisbon."]


@pytest.mark.parametrize(
    ("told", "asked"),
    [
        ("Mein Fahrrad steht seit heute in der Werkstatt.", "Wo ist meine Brille?"),
        ("Сегодня я купил новый чайник.", "Где мои очки?"),
        ("That sounds great, thank you.", "sounds good, continue"),
        (ALLERGY, "What is the capital of Mongolia?"),
    ],
)
def test_an_unknown_language_small_talk_and_another_subject_find_nothing(h, told, asked):
    tell(h, told)
    assert found(h, asked) == []


def test_only_peoples_statements_are_embedded_and_each_once(h):
    turns = [
        {"role": "user", "content": f"{ALLERGY} What should I take?"},
        {"role": "assistant", "content": "I would ask a doctor."},
    ]
    for more in ([], [{"role": "tool", "content": "I am a tool."}], [{"role": "user", "content": "I will do that."}]):
        turns += more
        h.replace("d", json.dumps(turns))
        assert bool(found(h, ASKED)) == bool(more)
        h.run(2)
    assert [text for text in h.embedder.texts if text != ASKED] == [ALLERGY, "I will do that."]


def test_the_newest_statements_get_the_room(h, monkeypatch):
    monkeypatch.setattr(indexer, "_VECTORS_FOR_ONE", 10)
    tell(h, ALLERGY)
    for number in range(50):
        h.replace(f"note {number}", f"This is note {number}.")
    h.run(5)
    assert (h.embedder.texts[1], len(h.embedder.texts), found(h, ASKED)) == ("This is note 49.", 11, [])


@pytest.mark.parametrize("how", ["delete", "replace", "deliver"])
def test_a_vector_goes_when_its_text_does_even_with_no_recall(h, how):
    tell(h, ALLERGY)
    tell(h, "Bob keeps wasps.", "other")
    {
        "delete": lambda: h.document("DELETE", "d"),
        "replace": lambda: h.replace("d", "Nothing."),
        "deliver": lambda: h.flush(bank="b", document="d"),
    }[how]()
    h.run(2)
    (index,) = h.gate.indexer._indexes.values()
    assert (ALLERGY in index.turns.vectors, found(h, ASKED)) == (False, [])


def test_tags_keys_and_protections_hold():
    h = Harness(embedder=Counting(), keys={"k", "other"})
    h.hindsight.banks["c"], h.hindsight.configs["c"] = {}, {"memory_defense": defense("redact")}
    tell(h, ALLERGY, tags=["hers"], key="k")
    tell(h, "Bob keeps wasps.", "other", key="other")
    tell(h, f"My key is {SECRET}.", bank="c", key="k")
    assert [found(h, ASKED, key=key, tags=[tag]) for key, tag in (("k", "his"), ("other", "hers"))] == [[], []]
    assert (found(h, ASKED, key="k", tags=["hers"]), SECRET in str(h.embedder.texts)) == ([ALLERGY], False)


def test_it_is_found_again_after_a_restart(h):
    tell(h, ALLERGY)
    h.restart()
    h.run(2)
    assert found(h, ASKED) == [ALLERGY]


def test_the_model_is_in_memory_only_while_writes_are_queued(h):
    def is_loaded():
        assert h.admin("status")["searchable"]["by_meaning"]
        return h.gate.indexer.embedder is not None

    h.run(60)
    assert not is_loaded()
    for _ in range(2):
        tell(h, ALLERGY)
        h.run(3 * indexer.MODEL_KEPT_SECONDS)
        assert (is_loaded(), found(h, ASKED)) == (True, [ALLERGY])
        h.document("DELETE", "d")
        h.run(indexer.MODEL_KEPT_SECONDS - 10)
        assert is_loaded()
        h.run(indexer.MODEL_KEPT_SECONDS + 20)
        assert not is_loaded()


def test_background_work_waits_for_a_large_retain(h):
    h.gate.indexer.large_retains.acquire()
    tell(h, ALLERGY)
    assert h.embedder.texts == []
    h.gate.indexer.large_retains.release()
    h.run(2)
    assert h.embedder.texts == [ALLERGY]
