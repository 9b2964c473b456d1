"""Hindsight's database rolls back one of two changes that wait for each other. That costs a client nothing."""

import pytest

from testkit.bank import Bank
from testkit.mcp import Mcp
from testkit.processes import QUICK, GateProcess, wait_for
from tests.e2e.conftest import each_release

CHANGES = {
    "delete": lambda bank, fact: bank.document("DELETE", "d").status_code,
    "patch": lambda bank, fact: bank.document("PATCH", "d", json={"tags": ["new"]}).status_code,
    "clear": lambda bank, fact: bank.call("DELETE", "/memories").status_code,
    "delete the bank": lambda bank, fact: bank.call("DELETE").status_code,
    "invalidate": lambda bank, fact: bank.call("PATCH", f"/memories/{fact}", json={"state": "invalidated"}).status_code,
    "delete over MCP": lambda bank, fact: Mcp(bank)("delete_document", document_id="d").get("document_deleted"),
    "clear over MCP": lambda bank, fact: Mcp(bank)("clear_memories").get("status"),
    "invalidate over MCP": lambda bank, fact: Mcp(bank)("invalidate_memory", memory_id=fact).get("state"),
}


def store_a_fact(bank):
    bank.consolidates_by_itself(False)
    bank.outcome(bank.submit("d", "Alice keeps bees"))
    bank.settle()
    return bank.facts("d")[0]["id"]


def tags_of_facts(bank):
    listing = bank.call("GET", "/memories/list").json()
    return [fact["tags"] for fact in listing.get("items", ())]


@each_release
@pytest.mark.parametrize("with_a_queued_write", [False, True])
def test_a_clients_change_that_loses_a_deadlock_is_made_again(server, gate, with_a_queued_write):
    for name, change in CHANGES.items():
        direct, bank = Bank(server.http), Bank(gate.http)
        expected, fact = change(direct, store_a_fact(direct)), store_a_fact(bank.on(server))
        if with_a_queued_write:
            bank.submit("other", "text")
        with server.losing_a_deadlock(bank.name):
            assert change(bank, fact) == expected, name
        assert tags_of_facts(bank.on(server)) == tags_of_facts(direct), name
        for each in (direct, bank.on(server)):
            each.settle()


@each_release
def test_a_read_is_answered_though_the_gates_own_delete_loses_a_deadlock(server, tmp_path):
    with GateProcess(tmp_path, server.url, drain=QUICK | {"op_poll_interval_seconds": 5000}) as gate:
        bank = Bank(gate.http)
        bank.consolidates_by_itself(False)
        bank.submit("d", "unwanted")
        server.control(delay=5)
        gate.admin("flush")
        wait_for(lambda: server.calls("extraction"))
        bank.document("DELETE", "d").raise_for_status()
        bank.on(server).settle()
        assert bank.on(server).text("d") == "unwanted"
        with server.losing_a_deadlock(bank.name):
            assert bank.document("GET", "d").status_code == 404
    assert bank.on(server).text("d") is None
    bank.on(server).settle()
