"""The contract on real Hindsight: its newest and oldest release, or those in `HSGATE_RELEASES`."""

import pytest

from hsgate.hindsight.capabilities import Capabilities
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
