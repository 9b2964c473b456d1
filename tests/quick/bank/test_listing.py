"""A listing with queued documents in it."""

import random
from urllib.parse import quote

import pytest
from twisted.internet.task import deferLater

from tests.quick.bank.steps import listed, shown, start
from tests.support.harness import Harness


def test_a_listing_has_filters_paging_and_total_right(h):
    for number in range(300):
        h.hindsight.start(
            "b", "batch_retain", 0, {"items": [{"content": "old", "document_id": f"s{number}", "tags": ["t"]}]}
        )
    h.append("s0", "needle", tags=["t"])
    h.replace("s299", "retagged", tags=["u"])
    h.replace("new", "needle", tags=["t"])
    assert listed(h, "limit=4") == (["new", "s299", "s0", "s298"], 301)
    assert listed(h, "tags=t&limit=2&offset=1") == (["s0", "s298"], 300)
    assert listed(h, "tags=t&offset=298") == (["s2", "s1"], 300)
    assert listed(h, "tags=u") == (["s299"], 1)
    assert listed(h, "q=NEEDLE") == (["new", "s0"], 2)
    assert listed(h, "limit=0") == ([], 301)


def test_a_search_reads_the_text_of_every_shape_of_write_and_nothing_else(h):
    word = 'É"\\😀'
    h.replace("string", f"a {word} b")
    h.replace("blocks", [{"type": "text", "text": word[:2]}, {"type": "text", "text": word[2:]}])
    h.replace("appended", "first")
    h.append("appended", word)
    h.bank("POST", "/memories", {"items": [{"content": text, "document_id": "items"} for text in ("first", word)]})
    h.replace("replaced", word)
    h.replace("replaced", "other")
    h.replace("context", "other", context=word)
    assert listed(h, f"q={quote(word.lower())}") == (["items", "appended", "blocks", "string"], 4)


@pytest.mark.parametrize("requests_before", range(4))
def test_a_listing_is_right_whenever_the_operation_in_flight_lands(h, requests_before):
    for name in "abc":
        h.replace(name, "text")
    h.flush()
    h.replace("new", "text")
    start(h)
    countdown = iter(range(requests_before, -99, -1))

    def land(*_):
        if next(countdown) == 0:
            h.hindsight.ops[h.hindsight.retains[-1][2]["operation_id"]].due = h.now

    h.wire.meddle = land
    assert listed(h, "limit=2") == (["new", "c"], 4)


@pytest.mark.parametrize("query", ["", "q=needle", "tags=t&q=needle", "time_field=created_at&start_date=2020-01-01"])
@pytest.mark.parametrize("mode", ["append", "replace"])
def test_a_listing_takes_a_few_calls_however_much_is_queued(h, query, mode):
    items = [{"content": "stored", "document_id": f"d{number}"} for number in range(0, 300, 2)]
    h.hindsight.start("b", "batch_retain", 0, {"items": items})
    for number in range(300):
        h.replace(f"d{number}", "needle", tags=["t"], update_mode=mode)
    before = len(h.wire.requests)
    page = h.bank("GET", f"/documents?{query}").json()
    assert (page["total"], len(page["items"])) == (300, 100)
    assert len(h.wire.requests) - before <= 12
    lengths = {row["id"]: row["text_length"] for row in page["items"]}
    assert lengths == {name: len(shown(h, name)) for name in lengths}


def test_a_listing_holds_up_nothing_and_ends_when_its_client_leaves(h):
    for number in range(20):
        h.replace(f"d{number}", "text")
    h.wire.meddle = lambda method, target, deliver: "/documents?" in target and deferLater(h.clock, 20, deliver)
    listing, began = h.begin("GET", "/v1/default/banks/b/documents?q=text"), h.now
    assert h.document("DELETE", "d0").status == 200
    h.flush(bank="b", document="d1")
    assert h.now - began < 5
    listing.leave()
    h.run(60)
    assert sum("/documents?" in target for _, target, _ in h.wire.requests) == 1


def test_a_listing_or_a_search_delivers_nothing_and_says_what_it_left_out():
    def listing(query, key):
        answer = h.bank("GET", f"/documents?{query}", key=key)
        return [row["id"] for row in answer.json()["items"]], answer.headers.get("x-hindsight-gate-omitted")

    h = Harness(keys={"first", "second"})
    h.replace("note", "zeppelin", key="first")
    h.upload("file", "zeppelin", "b", "first")
    assert listing("", "first") == (["file", "note"], None)
    assert listing("q=zeppelin", "first") == (["note"], "unsearched-text")
    assert listing("tags=unused", "second") == ([], "other-key")
    h.run(100)
    assert (h.hindsight.retains, h.metric("queue_writes")) == ([], 2)


def test_a_repeated_listing_asks_hindsight_only_about_what_is_newly_queued(h):
    def calls():
        before = len(h.wire.requests)
        return listed(h, "limit=2"), len(h.wire.requests) - before

    items = [{"content": "stored", "document_id": f"s{number}"} for number in range(30)]
    h.hindsight.start("b", "batch_retain", 0, {"items": items})
    for number in range(20):
        h.replace(f"d{number}", "text")
    calls()
    assert calls() == ((["d19", "d18"], 50), 1)
    h.replace("d0", "again")
    assert calls() == ((["d0", "d19"], 50), 1)
    h.replace("new", "text")
    assert calls() == ((["new", "d0"], 51), 1)
    h.run(1)
    h.hindsight.start("b", "batch_retain", 0, {"items": [{"content": "around the gate", "document_id": "other"}]})
    assert calls() == ((["new", "d0"], 52), 1)


def test_a_search_does_not_find_stored_text_that_a_queued_write_replaces(h):
    for name in ("kept", "replaced", "appended"):
        h.replace(name, "needle")
    h.flush()
    h.replace("replaced", "hay")
    h.append("appended", "hay")
    assert listed(h, "q=needle") == (["appended", "kept"], 2)


@pytest.mark.parametrize("seed", range(8))
def test_a_remembered_listing_equals_one_that_is_worked_out_afresh(seed):
    h, chance = Harness(), random.Random(seed)
    h.bank("PUT", body={})
    queries = ["limit=5", "limit=4&offset=9", "tags=t&limit=3", "q=needle&tags=u", "time_field=created_at&limit=6"]
    queries += ["limit=50", "limit=50"]

    def item():
        text = chance.choice(["needle", "hay"]) + str(chance.random())
        return {"document_id": f"d{chance.randrange(30)}", "content": text, "tags": [chance.choice("tu")]}

    def retain():
        h.bank("POST", "/memories", {"items": [item() | {"update_mode": chance.choice(["append", "replace"])}]})

    steps = [
        *[retain] * 10,
        lambda: h.hindsight.start("b", "batch_retain", 0, {"items": [item() | {"document_id": f"a{h.now}"}]}),
        lambda: h.document("DELETE", item()["document_id"]),
        lambda: h.document("PATCH", item()["document_id"], {"tags": ["u"]}),
        lambda: h.flush(bank="b", document=item()["document_id"]),
    ]
    listing = h.gate.site.handle.__self__.pipeline.listing
    for _ in range(70):
        chance.choice(steps)()
        h.run(0.5)
        query = chance.choice(queries)
        remembered, kept = h.bank("GET", f"/documents?{query}").json(), dict(listing._remembered)
        listing._remembered.clear()
        assert remembered == h.bank("GET", f"/documents?{query}").json()
        listing._remembered.update(kept)


@pytest.mark.parametrize(("stored", "tags"), [(None, ["one"]), ("[{}]", ["one"]), ("plain", ["one", "two"])])
@pytest.mark.parametrize("is_delivered", [False, True])
def test_items_that_join_into_a_conversation_are_listed_under_the_first_ones_tags(h, stored, tags, is_delivered):
    if stored:
        h.replace("d", stored)
    if is_delivered:
        h.flush()
    items = [{"content": "[{}]", "document_id": "d", "update_mode": "append", "tags": [tag]} for tag in ("one", "two")]
    h.bank("POST", "/memories", {"items": items})
    assert [tag for tag in ("one", "two") if listed(h, f"tags={tag}") == (["d"], 1)] == tags
    assert h.document("GET", "d").json()["tags"] == tags


def test_rows_have_the_tags_that_they_were_filtered_by_however_many_there_are(h):
    names = [f"d{number}" for number in range(12)]
    for name in names:
        h.replace(name, "plain")
    h.flush()
    for name in names:
        item = {"content": "[{}]", "document_id": name, "update_mode": "append"}
        h.bank("POST", "/memories", {"items": [item | {"tags": [tag]} for tag in ("one", "two")]})
    rows = h.bank("GET", "/documents?tags=two").json()["items"]
    assert [row["tags"] for row in rows] == [["one", "two"]] * 12


def test_a_search_of_a_large_queue_finds_the_same_once_it_is_indexed(h):
    items = [{"content": f"note {number}.", "document_id": f"d{number}"} for number in range(1200)]
    h.bank("POST", "/memories", {"items": items, "async": True})
    h.replace("large", "word " * 300_000 + "Needle")
    h.replace("named needle", "other")
    h.replace("again", "needle " + "and more " * 500)
    newer = h.replace("again", "needle " + "and more " * 600)
    searches = ["q=needle", "q=EEDL", "q=note%201199", "q=1199.", "q=nowhere", "q=gE"]
    before = [listed(h, each) for each in searches]
    h.run(1)
    assert h.gate.listing._trigrams.up_to > 1200
    assert ([listed(h, each) for each in searches], before[0]) == (before, (["again", "named needle", "large"], 3))
    h.replace("later", "a needle")
    h.document("DELETE", "large")
    h.bank("DELETE", f"/operations/{newer.json()['operation_id']}")
    assert listed(h, "q=needle") == (["later", "again", "named needle"], 3)


def test_a_listing_after_a_retain_asks_only_about_a_document_that_hindsight_has(h):
    for number in range(20):
        h.replace(f"stored {number}", "text")
    h.flush()
    for number in range(20):
        h.replace(f"queued {number}", "text")
    listed(h, "limit=1")
    asked, handle = [], h.hindsight.handle
    h.hindsight.handle = lambda method, path, *rest: asked.append(path) or handle(method, path, *rest)
    h.replace("new", "text")
    assert (listed(h, "limit=1"), [path for path in asked if "/documents/" in path]) == ((["new"], 41), [])
    h.replace("stored 3", "edited")
    assert listed(h, "limit=1") == (["stored 3"], 41)
    h.hindsight.start("b", "batch_retain", 0, {"items": [{"content": "text", "document_id": "around"}]})
    h.replace("around", "edited")
    assert listed(h, "limit=1") == (["around"], 42)
