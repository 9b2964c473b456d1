"""How much is searchable, and what it costs other banks."""

import base64
import itertools
import json
import random

import pytest
from twisted.internet.defer import Deferred

from hsgate.recall import bank_index, indexer, transcripts, turn_index
from testkit.bank import prose
from tests.quick.recall.asking import found, recall


@pytest.fixture
def little_room(monkeypatch):
    monkeypatch.setattr(bank_index, "SEARCHABLE_BYTES", 1000)


@pytest.fixture
def indexed(monkeypatch):
    """The characters of each segment that is parsed and indexed."""
    sizes, insert = [], turn_index.TurnIndex._insert

    def counting(self, segment, parts):
        sizes.append(sum(len(part.text) for part in parts))
        return insert(self, segment, parts)

    monkeypatch.setattr(turn_index.TurnIndex, "_insert", counting)
    return sizes


def numbers(h, **request):
    return sorted(int(text.split()[1]) for text in found(h, "bees", **request))


def test_the_newest_text_is_searchable_and_status_says_when_there_is_more(h, little_room):
    for number in range(20):
        assert h.admin("status")["searchable"]["exceeded"] == (number > 5)
        h.replace(f"d{number}", f"bees {number} " + "x" * 160)
        assert numbers(h) == list(range(max(number - 5, 0), number + 1))
    for number in (19, 18):
        h.document("DELETE", f"d{number}")
    assert numbers(h) == [12, 13, 14, 15, 16, 17]


def test_another_bank_pushes_nothing_out(h, little_room):
    h.replace("d", "bees 1")
    for number in range(5):
        h.replace(f"d{number}", f"bees {number} " + "word " * 300, bank="other")
    assert (numbers(h, bank="other")[-1], numbers(h)) == (4, [1])


def test_only_text_counts(h, little_room):
    image = base64.b64encode(random.Random(0).randbytes(30_000)).decode()
    source = {"type": "base64", "media_type": "image/png", "data": image}
    h.replace("first", "bees 1")
    h.replace("blocks", [{"type": "text", "text": "bees 2"}, {"type": "image", "source": source}])
    h.replace("vector", json.dumps(list(range(20_300))))
    h.replace("raw", image)
    h.upload("file", "word " * 9000)
    assert (numbers(h), h.admin("status")["searchable"]["exceeded"]) == ([1, 2], False)


@pytest.mark.parametrize("mode", ["append", "replace"])
def test_a_turn_costs_little_even_once_its_document_is_past_the_limit(h, monkeypatch, indexed, mode):
    monkeypatch.setattr(bank_index, "SEARCHABLE_BYTES", 60_000)
    turns, costs = [], []
    for number in range(150):
        turns.append({"role": "user", "content": f"{prose(800, number)} The marker{number}"})
        h.replace("d", json.dumps(turns if mode == "replace" else turns[-1:]), update_mode=mode)
        indexed.clear()
        assert f"marker{number}" in found(h, f"marker{number}")[0]
        costs.append(sum(indexed))
    assert max(costs) < 3 * transcripts.PART_CHARS
    assert (found(h, "marker3"), len(found(h, "marker100"))) == ([], 1)


def held_reads(h):
    """The list in which each long read waits from now on, until it is called back."""
    waiting, run = [], h.life.runWithConnection

    class Threads:
        def runWithConnection(self, work):
            waiting.append(Deferred().addCallback(lambda _: run(work)))
            return waiting[-1]

    h.gate.database._readers = Threads()
    return waiting


def test_a_write_that_is_replaced_between_two_steps_fails_no_recall(h):
    h.replace("d", text := prose(600_000) + " My bees")
    waiting = held_reads(h)
    recall = h.begin("POST", "/v1/default/banks/b/memories/recall", {"query": "bees"})
    h.run(0)
    waiting.pop(0).callback(None)
    h.replace("d", f"{text} swarm")
    while waiting:
        waiting.pop(0).callback(None)
    assert (recall().status, "My bees" in recall().json()["results"][0]["text"]) == (200, True)


OMITTED = "x-hindsight-gate-omitted"


def begin_a_recall(h, bank="b"):
    answer = h.begin("POST", f"/v1/default/banks/{bank}/memories/recall", {"query": "bees"})
    h.run(0)
    return answer


def test_a_late_recall_answers_with_the_newest_text_and_the_rest_is_indexed_in_one_thread(h, indexed):
    for bank in "xyz":
        h.replace("old", "Old bees. " + prose(600_000), bank=bank)
        h.replace("new", "New bees.", bank=bank)
    waiting = held_reads(h)
    recalls = [begin_a_recall(h, bank) for bank in "xyz"]
    h.clock.advance(0.3)
    while not all(each.ready() for each in recalls):
        waiting.pop(0).callback(None)
    for answer in recalls:
        assert (answer().json()["results"][0]["text"][11:], answer().headers[OMITTED]) == (
            "New bees.",
            "unsearched-text",
        )
    h.clock.advance(0.1)
    while waiting:
        indexed.clear()
        assert len(waiting) == 1
        waiting.pop(0).callback(None)
        assert sum(indexed) < 150_000
    h.gate.database._readers = h.life
    assert (len(found(h, "old bees", bank="x")) > 0, OMITTED in recall(h, "bees", bank="z").headers) == (True, False)


def test_a_search_that_does_not_end_is_left_out(h):
    h.replace("d", "bees 1")
    waiting = held_reads(h)
    answer = begin_a_recall(h)
    h.clock.advance(0.5)
    waiting.pop().callback(None)  # The look at the tags of Hindsight's results.
    assert (answer().json(), answer().headers[OMITTED]) == ({"results": []}, "unsearched-text")


@pytest.mark.parametrize("change", ["replace", "delete", "retag"])
def test_an_index_that_is_behind_shows_nothing_that_has_gone(h, change):
    h.replace("d", "Secret bees.", tags=["t"])
    assert found(h, "bees", tags=["t"]) == ["Secret bees."]
    {
        "replace": lambda: h.replace("d", "Wasps.", tags=["t"]),
        "delete": lambda: h.document("DELETE", "d"),
        "retag": lambda: h.document("PATCH", "d", {"tags": ["other"]}),
    }[change]()
    h.replace("large", prose(900_000))
    waiting = held_reads(h)
    answer = h.begin("POST", "/v1/default/banks/b/memories/recall", {"query": "bees", "tags": ["t"]})
    h.run(0)
    h.clock.advance(0.3)
    while not answer.ready():
        waiting.pop(0).callback(None)
    assert (answer().json(), answer().headers[OMITTED]) == ({"results": []}, "unsearched-text")


def test_after_a_start_a_recall_asks_about_no_other_bank(h):
    for number in range(30):
        h.replace("d", "bees 1", bank=f"other-{number}")
    h.replace("d", "bees 2")
    h.wire.down = True
    h.restart()
    h.wire.down, asked = False, []
    handle = h.hindsight.handle
    h.hindsight.handle = lambda method, path, *rest: asked.append(path) or handle(method, path, *rest)
    assert (numbers(h), [path for path in asked if "other-" in path]) == ([2], [])


def test_more_banks_than_there_is_room_for_share_it_and_none_is_indexed_again(h, monkeypatch, indexed):
    monkeypatch.setattr(indexer, "_BYTES_FOR_ALL", 100_000)
    banks = [f"bank-{number}" for number in range(9)]
    for bank, number in itertools.product(banks, range(20)):
        h.replace(f"d{number}", f"bees {number}\n{prose(1000, number)}", bank=bank)
    for _ in range(3):
        indexed.clear()
        found_in_each = [numbers(h, bank=bank, max_tokens=100_000) for bank in banks]
    assert (indexed, {(each[-1], 8 < len(each) < 14) for each in found_in_each}) == ([], {(19, True)})
    assert h.admin("status")["searchable"]["limit_bytes"] == 100_000 // 9


@pytest.mark.parametrize("seed", range(4))
def test_an_index_that_is_kept_up_finds_what_the_queue_holds(h, seed):
    chance, held = random.Random(seed), {}
    for number in range(120):
        name, text = f"d{chance.randrange(4)}", f"bees {number} " + prose(chance.choice([0, 0, 0, 20_000]), number)
        verb = chance.choice(["append"] * 8 + ["replace", "delete", "flush"])
        if verb in ("append", "replace"):
            h.replace(name, text, update_mode=verb)
            held[name] = [*held.get(name, ()), number] if verb == "append" else [number]
        else:
            if verb == "flush":
                h.flush(bank="b", document=name)
            h.document("DELETE", name)
            held.pop(name, None)
        if chance.random() < 0.5:
            lines = "\n".join(found(h, "bees", max_tokens=100_000)).split("\n")
            seen = sorted(int(line.split()[1]) for line in lines if line.startswith("bees"))
            assert seen == sorted(each for own in held.values() for each in own)
