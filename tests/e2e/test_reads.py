"""What a read of queued documents asks of Hindsight, and what it keeps of the answer."""

import threading
from http.client import HTTPConnection

import pytest

from testkit.bank import SECRET, Bank, append_conversations, conversation, defense
from testkit.mcp import Mcp
from testkit.processes import GateProcess, wait_for
from tests.e2e.conftest import each_release
from tests.support.servers import serving


@each_release
def test_a_listing_takes_a_few_calls_however_much_is_queued(server, tmp_path):
    calls = []

    def counting(request):
        calls.append(request.path)
        request.relay(server)

    with serving(counting) as url, GateProcess(tmp_path, url) as gate:
        direct = (bank := Bank(gate.http)).on(server)
        stored = [{"content": "stored", "document_id": f"d{number}"} for number in range(0, 300, 10)]
        direct.retain(*stored).raise_for_status()
        direct.settle()
        for number in range(300):
            bank.append(f"d{number}", "queued", tags=["t"])
        for query in ({}, {"q": "d"}, {"tags": "t"}):
            calls.clear()
            page = bank.call("GET", "/documents", params=query).json()
            assert (page["total"], len(page["items"])) == (300, 100)
            assert sum(bank.name in path for path in calls) <= 12


def test_a_listing_holds_up_nothing_and_ends_when_its_client_leaves(server, tmp_path):
    listings, hung_up = [], threading.Event()

    def holding(request):
        if "/documents?" in request.path:
            listings.append(request.path)
            request.wait_for_hang_up()
            hung_up.set()
        else:
            request.relay(server)

    with serving(holding) as url, GateProcess(tmp_path, url) as gate:
        bank = Bank(gate.http)
        for name in ("deleted", "drained", "left"):
            bank.submit(name, "text")
        client = HTTPConnection("127.0.0.1", gate.port)
        client.request("GET", f"/v1/default/banks/{bank.name}/documents?q=text")
        wait_for(lambda: listings)
        bank.document("DELETE", "deleted").raise_for_status()
        gate.cli("flush", bank.name, "drained", "--wait", check=True, timeout=30)
        client.close()
        assert hung_up.wait(60)
        assert (len(listings), bank.on(server).ids()) == (1, {"drained"})
    bank.on(server).settle()


@each_release
@pytest.mark.parametrize("method", ["GET", "PATCH", "DELETE"])
def test_an_answer_about_a_queued_document_keeps_hindsights_headers(server, bank, method):
    bank.submit("d", "text")
    request = {"params": {"unknown": 1}, "json": {"tags": []} if method == "PATCH" else None}
    direct, reply = (each.document(method, "d", **request) for each in (bank.on(server), bank))
    assert (reply.status_code, reply.headers["x-ignored-params"]) == (200, direct.headers["x-ignored-params"])


@each_release
@pytest.mark.parametrize("over_mcp", [False, True])
def test_a_change_reaches_the_fact_with_the_same_text_or_is_refused(server, gate, bank, over_mcp):
    def invalidate(fact):
        if over_mcp:
            return str(Mcp(bank)("invalidate_memory", memory_id=fact["id"]))
        reply = bank.call("PATCH", f"/memories/{fact['id']}", json={"state": "invalidated"})
        assert reply.status_code == (409 if "Recall again" in reply.text else 200)
        return reply.text

    allergy = "Since she was a small child in Leeds, Alice has been allergic to penicillin."
    versions = {  # The stand-in model makes a fact of a text's last twelve words.
        "dated": (f"updated: 2026-06-01\n{allergy}", f"updated: 2026-06-02\n{allergy}"),
        "reworded": ("Alice is allergic to penicillin.", "Tom, Alice's son, is not allergic to penicillin."),
    }
    bank.consolidates_by_itself(False)
    for name, (first, _) in versions.items():
        bank.submit(name, first, timestamp="unset")
    gate.drain()
    for name, (_, second) in versions.items():
        bank.submit(name, second, timestamp="unset")
    same, other = (invalidate(fact) for name in versions for fact in bank.facts(name))
    assert ("invalidated" in same, "Recall again" in other, gate.metric("queue_writes")) == (True, True, 0)
    results = bank.call("POST", "/memories/recall", json={"query": "allergic to penicillin"}).json()["results"]
    assert [(each["document_id"], "Tom" in each["text"]) for each in results] == [("reworded", True)]


def test_a_search_of_queued_uploads_starts_no_model(server, bank):
    bank.consolidates_by_itself(False)
    bank.upload(b"a needle", document_id="file").raise_for_status()
    found = bank.call("GET", "/documents", params={"q": "needle"})
    assert (found.json()["items"], found.headers["x-hindsight-gate-omitted"]) == ([], "unsearched-text")
    assert (bank.ids(), server.calls()) == ({"file"}, [])


def test_the_last_version_that_the_bank_does_not_block_is_stored(server, gate, bank):
    bank.configure(memory_defense=defense("block"))
    turns = [f"Turn {number}: {SECRET if number == 6 else 'hello'}." for number in range(1, 41)]
    for count in range(1, 41):
        bank.submit("session", "\n".join(turns[:count]))
    gate.drain()
    assert (bank.on(server).text("session"), gate.metric("queue_dead")) == ("\n".join(turns[:5]), 35)
    assert gate.metric("submitted_total") <= 7


@pytest.mark.parametrize("stored", [None, "plain text", conversation("earlier")])
def test_appended_conversations_are_listed_under_the_tags_that_they_will_leave(server, gate, bank, stored):
    def totals():
        return [bank.call("GET", "/documents", params={"tags": tag}).json()["total"] for tag in ("one", "two")]

    if stored:
        bank.submit("d", stored)
        gate.drain()
    append_conversations(bank, "one", "two")
    before = totals()
    gate.drain()
    assert before == totals() == [1, int(stored == "plain text")]
