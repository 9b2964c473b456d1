"""The official clients, and what other clients rely on."""

import asyncio
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pytest
from hindsight_client import Hindsight

from testkit.bank import Bank
from testkit.processes import QUICK, wait_for
from tests.e2e.conftest import each_release, program, reports_pending


def in_a_thread(work):
    """These clients bring an event loop of their own."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


@each_release
def test_the_python_sdk_retains_by_day_and_recalls_at_once_and_after_the_window(server, gate, bank):
    def use():
        with Hindsight(base_url=gate.url) as sdk:

            def recall():
                return sdk.recall(bank.name, "bees", prefer_observations=False)  # 0.8.6 refuses the SDK's null.

            reply = sdk.retain(bank.name, "Alice keeps bees on the roof")
            batch = sdk.retain_batch(bank.name, [{"content": "Bob rows"}, {"content": "Carol sings"}])
            assert (reply.success, reply.var_async, batch.items_count) == (True, False, 2)
            (queued,) = recall().results
            assert (queued.text[11:], queued.id.startswith("queued-")) == ("Alice keeps bees on the roof", True)
            assert server.calls("extraction") == []

            gate.reload(windows=[{"start": "00:00", "end": "24:00"}], drain=QUICK)
            wait_for(lambda: gate.metric("queue_depth") == 0)
            assert any("bees" in result.text for result in recall().results)
            assert not any(result.id.startswith("queued-") for result in recall().results)

    in_a_thread(use)


@reports_pending
def test_the_python_sdks_strict_models_take_the_gates_own_answers(gate, bank):
    operation = bank.submit("Vault/My note.md", "text", tags=["t"])

    async def use():
        sdk = Hindsight(base_url=gate.url)
        assert (await sdk.operations.get_operation_status(bank.name, operation)).status == "pending"
        assert (await sdk.documents.get_document(bank.name, "Vault/My note.md")).original_text == "text"
        assert (await sdk.documents.list_documents(bank.name, tags=["t"])).total == 1
        assert (await sdk.banks.get_agent_stats(bank.name)).pending_operations == 1
        assert (await sdk.documents.delete_document(bank.name, "Vault/My note.md")).success
        assert (await sdk.operations.get_operation_status(bank.name, operation)).status == "cancelled"
        assert (await sdk.operations.cancel_operation(bank.name, bank.submit("d", "text"))).success
        await sdk.aclose()

    in_a_thread(lambda: asyncio.run(use()))
    assert gate.metric("queue_depth") == 0


def test_the_typescript_sdk(server, gate, bank, tmp_path):
    node, npm = program("node"), program("npm")
    subprocess.run([npm, "install", "--silent", "--prefix", tmp_path, "@vectorize-io/hindsight-client@0.9"], check=True)
    script = shutil.copy(Path(__file__).with_name("sdk.mjs"), tmp_path)

    def run(step):
        return json.loads(
            subprocess.run([node, script, gate.url, bank.name, step], stdout=subprocess.PIPE, check=True).stdout
        )

    assert run("retain") == {"items": 2, "text": "Alice keeps bees\nBob rows boats", "recalled": 2}
    assert server.calls("extraction") == []
    gate.flush()
    assert run("recall")["recalled"] == 2
    tags = {"bees" in fact["text"]: fact["tags"] for fact in bank.facts("shared")}
    assert tags == {True: ["alice"], False: ["bob"]}


@reports_pending
def test_a_poll_goes_from_pending_to_the_real_outcome(gate, bank):
    operations = [bank.submit("d", "superseded"), bank.submit("d", "one"), bank.append("d", "two")]
    assert all(bank.status_of(each) == "pending" and bank.operation(each)["next_retry_at"] for each in operations)
    gate.flush()
    assert {bank.status_of(each) for each in operations} == {"completed"}


def test_an_alias_and_its_bank_are_one_queue(gate, bank):
    bank.append("d", "one")
    bank.call("POST", "/aliases", json={"alias": f"{bank.name}-alias"}).raise_for_status()
    alias = Bank(gate.http, f"{bank.name}-alias")
    assert [each["alias"] for each in bank.call("GET", "/aliases").json()["aliases"]] == [alias.name]
    assert alias.text("d") == "one"
    alias.append("d", "two")
    gate.flush()
    assert (bank.text("d"), gate.metric("submitted_total")) == ("one\ntwo", 1)


def test_a_synchronous_urgent_retain_can_be_recalled_at_once(gate, bank):
    gate.reload(urgent=[{"synchronous": True}])
    assert bank.retain({"content": "Alice keeps bees"}, **{"async": False}).headers["x-hindsight-gate"] == "applied"
    assert bank.call("POST", "/memories/recall", json={"query": "bees"}).json()["results"]


@each_release
@pytest.mark.parametrize("consolidate", [False, True])
def test_the_model_has_one_job_at_a_time(server, gate, bank, consolidate):
    bank.consolidates_by_itself(not consolidate)
    gate.reload(drain=QUICK | {"consolidate": consolidate, "batch_seconds": 0})
    server.control(delay=0.2, reset=True)
    for number in range(4):
        bank.submit(f"d{number}", f"note {number}")
    gate.flush()
    assert len(server.calls("extraction")) == 4
    assert all(call["end"] <= later["start"] for call, later in pairwise(server.calls()))
    consolidations = [op["status"] for op in bank.operations() if op["task_type"] == "consolidation"]
    assert consolidations == ["completed"] * (1 if consolidate else 4)
