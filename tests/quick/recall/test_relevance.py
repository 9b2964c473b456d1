"""Which passages are added, and where."""

import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hsgate.recall import ranking
from hsgate.recall.passages import Match, Passage, Quote, Source
from hsgate.recall.query import Query
from hsgate.recall.relevance import score
from hsgate.recall.transcripts import Turn
from tests.quick.recall.asking import found, recall, shown, stored
from tests.support.harness import Harness

LONG = (
    "I have guests on Sunday and only a small oven, so please plan three courses. {} Then write a shopping list, "
    "and tell me what I can prepare the day before. One of them does not eat gluten, and another hates fish."
)


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("I live in Lisbon now.", "Where do I live?"),
        ("I work at the harbour.", "Where do I work?"),
        ("My car is green.", "car"),
        ("I am at work until six.", "work"),
        ("Alice keeps bees.", "Does Alice keep bees?"),
        ("The greenhouse thermostat is set to eight degrees.", LONG.format("And check the greenhouse thermostat.")),
        ("What is the wifi password?\nIt is sunflower.", "What is the wifi password?"),
        ("Der Kuchen ist fertig.", "Ist der Kuchen fertig?"),
        ("Alice keeps bees", 'NOT "bees* OR (col:x) NEAR/3 ^ -{a b} \\ \x00 \ud800 Alice keeps'),
        ("我姐姐在屋顶上养蜜蜂。", "谁养蜜蜂"),
        ("私は猫が好きです", "猫"),
        ("新しいエスプレッソマシンを買いました", "エスプレッソはどうですか？"),  # noqa: RUF001
        ("พี่สาวเลี้ยงผึ้งบนหลังคา", "ใครเลี้ยงผึ้ง"),
        ("언니는 지붕에서 꿀벌을 키웁니다", "꿀벌"),
        ("मेरी बहन मधुमक्खी पालती है", "मधुमक्खी"),
    ],
)
def test_a_passage_that_bears_on_the_query_is_found(h, text, query):
    h.replace("d", text)
    h.replace("e", "something else, 别的东西")
    assert found(h, query) == [text]


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("Café in Köln", "koln"),
        (unicodedata.normalize("NFD", "Back from Köln"), "Köln"),
        ("Back from Köln", unicodedata.normalize("NFD", "KÖLN")),
        ("I ❤️Lisbon", "Lisbon"),
        ("Die Straße ist nass", "STRASSE"),
        ("İstanbul'a gittim", "istanbul"),
        ("The ﬁreplace of \uff2c\uff29\uff33\uff22\uff2f\uff2e", "fireplace lisbon"),
        ("ذَهَبْتُ إِلَى الْمَكْتَبَةِ", "المكتبة"),
        ("ذهبت إلى المكتبة", "الْمَكْتَبَةِ"),
        ("אני אוהב שׁוֹקוֹלָד", "שוקולד"),
        (unicodedata.normalize("NFD", "지붕의 꿀벌"), "꿀벌"),
        ("ｺｰﾋｰを飲む", "コーヒー"),
        ("She studies ponies.", "Does she study a pony?"),
        ("Ich habe zwei Katzen.", "Wie heißt meine Katze?"),
        ("Die Katze schläft.", "Katzen"),
        ("Die Häuser sind verkauft.", "Was ist mit dem Haus?"),
        ("Mein Zahnarzttermin ist am Donnerstag.", "Wann muss ich zum Zahnarzt?"),
        ("Ich habe Tomaten gepflanzt.", "Was pflanze ich?"),
        ("The flowerpot is blue.", "flower"),
        ("У меня две кошки.", "Как зовут мою кошку?"),  # noqa: RUF001
        ("Это был зелёный чайник.", "Что здесь зелёное?"),
        ("Compré dos canciones.", "¿Cuál es la canción?"),
        ("Nie mam kotów.", "Gdzie jest kot?"),
        ("Avain on autossa.", "Missä on auto?"),
        ("Raamatud on riiulil.", "raamatuga"),
    ],
)
def test_text_is_matched_across_forms_case_marks_and_endings(h, text, query):
    h.replace("d", text)
    assert found(h, query) == [text]


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("The retry handler is called twice on timeout.", "What is my cat called?"),
        ("Der Kuchen ist fertig, und das Wetter ist heute mild.", "Wo ist der Schlüssel?"),
        ("Le train est en retard et il y a du monde dans la gare.", "Est-ce que le dentiste est dans la rue ?"),
        ("Nie wiem, gdzie jest najbliższa piekarnia.", "Gdzie jest moja ładowarka?"),
        ("Я не знаю, где это и что это такое.", "Где мои очки?"),
        ("我不知道我们应该去哪里吃饭。", "我的护照在哪里？"),  # noqa: RUF001
        ("Where do you keep the cups?", "Where do I work?"),
        ("The plan is to write a small list of tests before lunch.", LONG.format("")),
        ("Who keeps bees?", "who keeps BEES"),
        (json.dumps([{"role": "user", "content": "Who keeps bees?", "timestamp": "2026-06-01"}]), "Who keeps bees?"),
        (
            json.dumps(
                [{"role": "user", "content": "Who keeps bees?"}, {"role": "assistant", "content": "Alice does."}]
            ),
            "Prior context:\n\nuser: Who keeps bees?\nassistant: Alice does.\n\nAnd wasps?",
        ),
    ],
)
def test_a_passage_that_shares_only_common_words_or_repeats_the_query_is_not_added(h, text, query):
    h.replace("d", text)
    assert found(h, query) == []


def as_hermes_sends_it(user, assistant):
    turns = [("user", f"User: {user}"), ("assistant", f"Assistant: {assistant}")]
    return json.dumps(
        [[{"role": role, "content": text, "timestamp": "2027-01-02T06:22:31.46+00:00"} for role, text in turns]]
    )


@pytest.mark.parametrize(
    ("user", "assistant", "query", "speaker"),
    [
        ("Hi! My cat is called Miso. Tell me a joke.", "Miso is a fine cat name!", "cat Miso", "user"),
        ("My cat is called Miso.", "Noted.", "My cat is called Miso.", "user"),
        ("I am allergic to nuts, so what is safe?", "Fruit.", "allergic nuts", "user"),
        ("Which port?", "Sure. The router listens on port 8443. Anything else?", "router port", "assistant"),
        ("Can you help with my cat?", "Of course, I love a cat!", "What is my cat called?", None),
        ("sounds good, continue", "Ok.", "sounds good, continue", None),
    ],
)
def test_a_passage_has_the_whole_turn_that_bears_on_the_query(h, user, assistant, query, speaker):
    h.append("d", as_hermes_sends_it(user, assistant))
    assert found(h, query) == {"user": [f"user: {user}"], "assistant": [f"assistant: {assistant}"], None: []}[speaker]


def test_a_persons_answer_comes_with_the_question_that_it_answers(h):
    h.append("d", "User: Hello.\nAssistant: What is your cat called?\nUser: Miso.")
    assert found(h, "What is my cat called?") == ["assistant: What is your cat called?\nuser: Miso."]


def test_a_passages_id_gives_the_turns_around_it(h):
    h.replace("d", text := "Ida: Hello.\nTom: Alice keeps bees.\nIda: Bob grows beans.")
    (passage,) = recall(h, "bees").json()["results"]
    assert passage["text"] == "2026-06-01 Tom: Alice keeps bees."
    assert h.bank("GET", f"/memories/{passage['id']}").json()["text"] == f"2026-06-01 {text}"


def test_small_talk_finds_nothing_in_a_chat_that_is_full_of_it(h):
    for number in range(8):
        h.replace(f"d{number}", f"Ok thanks, I will move the car to space {number}.")
    assert (found(h, "ok thanks"), found(h, "Thanks!"), len(found(h, "Where is the car?"))) == ([], [], 8)


@pytest.mark.parametrize(
    ("name", "item"),
    [
        ("Home/Espresso machine.md", {}),
        ("d", {"context": "espresso machine upkeep"}),
        ("d", {"entities": [{"text": "Espresso machine"}]}),
    ],
)
def test_a_note_is_found_once_by_its_name_context_or_entities(h, name, item):
    h.replace(name, "\n".join(f"Descale it in month {number}. " * 9 for number in range(9)), **item)
    assert len(found(h, "espresso machine")) == 1


def test_a_passage_goes_above_only_the_results_that_match_less_well(h):
    stored(h, "The user likes tea", "The user's cat is called Miso", "The user has a bicycle")
    h.replace("d", "The cat was sick")
    assert shown(h, "What is my cat called?").index("The cat was sick") == 2
    assert shown(h, "Was the cat sick?").index("The cat was sick") == 0


def test_a_long_passage_needs_more_than_the_same_words():
    query = Query.of("Which toner does the printer need?")
    fact = "The printer takes toner."
    assert score(query, "Printer toner") == score(query, fact) > score(query, fact + " It is in the hall." * 20)


def test_a_passage_that_shares_one_word_is_left_out_where_hindsight_has_the_answer(h):
    for number in range(6):
        h.replace(f"d{number}", "The pottery workshop was fun")
    assert found(h, "Who is the landlord of my workshop?") == ["The pottery workshop was fun"]
    stored(h, "The landlord of the workshop is Herr Brandt")
    assert found(h, "Who is the landlord of my workshop?") == []


TEXTS = st.lists(st.sampled_from(["bees", "honey", "wax", "roof", "and", "so"]), min_size=1, max_size=40).map(" ".join)


@given(st.lists(TEXTS, max_size=8), st.lists(TEXTS, max_size=12), st.integers(0, 100))
def test_whatever_is_found_hindsights_results_keep_their_order_and_the_best_their_place(texts, facts, spare):
    def count(each):
        return [len(text.split()) for text in each]

    query = Query.of("bees honey wax")
    results, budget = [{"id": at, "text": fact} for at, fact in enumerate(facts)], sum(count(facts)) + spare
    source = Source(0, 0, None, None, (), None)
    quotes = [Quote(2 * at, Turn("", text), "", str(at), source, []) for at, text in enumerate(texts)]
    matches = [Match([quote], quote.turn.text, score(query, quote.turn.text)) for quote in quotes]
    merged = ranking.merge(matches, results, [score(query, fact) for fact in facts], budget, count)

    own = [each for each in merged if isinstance(each, dict)]
    assert own == results[: len(own)]
    assert [each for each in merged[:5] if isinstance(each, dict)][:3] == results[:3]
    assert sum(count([each["text"] if isinstance(each, dict) else each.text for each in merged])) <= budget
    for at, passage in enumerate(merged):
        if isinstance(passage, Passage):
            below = [each for each in results if each not in merged[:at]]
            assert [
                each for each in below if score(query, each["text"]) >= matches[int(passage.lead.document)].score
            ] == []


PIECES = st.sampled_from(
    ["bees", "Ida: ", "User: ", "\n", " ", ". ", "?", "yesterday", "2 May", "猫", "\u0301", "ﷺ", '"']
)
ANY_TEXT = st.lists(PIECES | st.text(max_size=3), min_size=1, max_size=12).map("".join).filter(str.strip)


@given(st.lists(ANY_TEXT, min_size=1, max_size=3), ANY_TEXT, ANY_TEXT, st.datetimes())
def test_no_text_and_no_query_makes_a_search_fail(texts, fact, query, now):
    h = Harness()
    stored(h, fact)
    for text in ["Alice keeps bees.", *texts]:
        h.append("d", text)
    indexer = h.gate.indexer
    for asked in (query, *texts, fact):
        assert recall(h, asked, query_timestamp=now.isoformat()).status == 200
        assert len(indexer._indexes) == 1  # A search that fails drops its index.
