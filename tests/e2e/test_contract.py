"""The contract on real Hindsight: its newest and oldest release, or those in `HSGATE_RELEASES`."""

import pytest

from hsgate.hindsight.capabilities import Capabilities
from hsgate.hindsight.jobs import ModelJob
from testkit.processes import wait_for
from tests.contract import *  # noqa: F403
from tests.e2e.conftest import RELEASES, rig_for


@pytest.fixture(scope="session", params=RELEASES)
def server(request):
    with rig_for(request) as rig:
        yield rig


@pytest.fixture
def release(server):
    return Capabilities.of(server.http.get("/version").json())


def test_the_gate_knows_how_this_release_lists(bank, release):
    for name, text in (("older", "one"), ("newer", "one"), ("older", "needle")):
        bank.outcome(bank.append(name, text))

    def listed(**query):
        return [row["id"] for row in bank.call("GET", "/documents", params=query).json()["items"]]

    assert listed()[0] == ("older" if release.lists_by_update else "newer")
    assert bool(listed(q="needle")) == release.searches_text
    assert bool(listed(start_date="2999-01-01T00:00:00Z")) != release.lists_by_time


def test_the_gate_knows_whether_this_release_takes_content_blocks(bank, release):
    reply = bank.retain({"content": [{"type": "text", "text": "one"}]})
    assert reply.status_code == (200 if release.content_blocks else 422)


def test_the_gate_knows_whether_this_release_stops_at_a_batchs_first_failure(bank, server, release):
    server.control(fail_on="POISON")
    failing = bank.retain(*({"content": text, "document_id": text} for text in ("POISON", "later")))
    assert bank.outcome(failing.json()["operation_id"]) == "failed"
    assert bank.text("later") is None if release.documents_in_turn else wait_for(lambda: bank.text("later"), 10)


def test_the_gate_knows_whether_this_release_defers_a_consolidation(bank, server, release):
    bank.consolidates_by_itself(False)
    bank.outcome(bank.submit("d", "text"))
    server.control(fail_on="observation", fail_status=429, retry_after=90)
    operation = bank.call("POST", "/consolidate", json={}).json()["operation_id"]
    wait_for(lambda: any(map(bank.operation(operation).get, ("next_retry_at", "completed_at"))))
    server.control(fail_on=None, retry_after=None)
    (fact,) = bank.facts("d")
    found = bank.operation(operation)
    is_parked = bool(found.get("next_retry_at")) and not (found["retry_count"] or fact["consolidation_failed_at"])
    assert is_parked == (ModelJob.CONSOLIDATION in release.deferred_jobs)
    server.end_deferrals()
    assert bank.outcome(operation) == "completed"
    assert bool(bank.facts("d")[0]["consolidated_at"]) == is_parked


def test_a_refresh_that_the_gate_would_defer_is_parked_and_completes(bank, server, release):
    if ModelJob.REFRESH not in release.deferred_jobs:
        pytest.skip("The gate holds this release's refreshes.")
    bank.consolidates_by_itself(False)
    bank.outcome(bank.submit("d", "Alice keeps bees."))
    server.control(fail_on="Who keeps bees?", fail_status=429, retry_after=90)
    question = {"name": "bees", "source_query": "Who keeps bees?"}
    operation = bank.call("POST", "/mental-models", json=question).raise_for_status().json()["operation_id"]
    wait_for(lambda: any(map(bank.operation(operation).get, ("next_retry_at", "completed_at"))))
    server.control(fail_on=None, retry_after=None)
    assert bank.status_of(operation) == "pending"
    server.end_deferrals()
    assert (bank.outcome(operation), bank.operation(operation)["retry_count"]) == ("completed", 0)
