"""Nothing overtakes the queue."""

import io
import signal
import zipfile

import pytest

from hsgate.hindsight.routes import ROUTES, TOOLS
from testkit.bank import Bank
from testkit.mcp import Mcp
from testkit.processes import GateProcess, resident_mb, wait_for
from tests.e2e.conftest import each_release
from tests.support.servers import serving


@each_release
def test_the_table_has_every_route_and_tool(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    routes = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    tools = {tool["name"] for tool in Mcp(Bank(server.http), "/mcp").result("tools/list")["tools"]}
    assert (routes - set(ROUTES), tools - set(TOOLS)) == (set(), set())
    assert len(routes) > 60 and len(tools) > 30


def test_unpaced_requests_are_those_that_reach_the_model(server, gate, bank):
    def counted():
        lines = gate.http.get("/metrics").text.splitlines()
        return sum(
            float(line.split()[-1]) for line in lines if line.startswith("hindsight_gate_unpaced_requests_total")
        )

    bank.consolidates_by_itself(False)
    bank.submit("d", "Alice keeps bees")
    gate.drain()
    for request in (
        lambda: bank.submit("e", "text"),
        lambda: bank.upload(b"text"),
        lambda: Mcp(bank)("retain", content="text"),
        lambda: bank.call("POST", "/memories/recall", json={"query": "bees"}),
        lambda: bank.call("POST", "/memories/dry-run-extract", json={"content": "text"}),
        lambda: bank.call("POST", "/memories/dry-run-extract", json={}),
        lambda: bank.call("POST", "/consolidate", json={}),
        lambda: bank.call("POST", "/documents/d/reprocess"),
        lambda: bank.call("POST", "/documents/absent/reprocess"),
        lambda: bank.call("POST", "/reflect", json={"query": "bees"}),
    ):
        calls, count = len(server.calls()), counted()
        request()
        bank.on(server).settle()
        assert counted() - count == (len(server.calls()) > calls)


def test_a_clone_and_an_export_hold_everything_that_was_listed(server, gate, bank):
    for name in "abc":
        bank.submit(name, f"text of {name}")
    bank.call("POST", "/import", json={"version": "1", "bank": {"retain_mission": "facts"}}).raise_for_status()
    bank.configure(retain_mission="other facts")
    assert gate.metric("queue_writes") == 3

    copy = Bank(server.http)
    cloning = bank.call("POST", "/clone", params={"target_bank_id": copy.name}).raise_for_status().json()
    assert bank.outcome(cloning["operation_id"]) == "completed"
    assert copy.ids() == set("abc")

    bank.submit("later", "text of a later one")
    export = bank.call("POST", "/document-transfer/export").raise_for_status().json()["operation_id"]
    assert bank.outcome(export) == "completed"
    archive = gate.http.get(bank.operation(export)["result_metadata"]["download_url"]).content
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        assert any(b"text of a later one" in files.read(name) for name in files.namelist())

    bank.submit("a", "queued before the import")
    imported = bank.call("POST", "/document-transfer?on_conflict=replace", files={"file": ("export.zip", archive)})
    assert bank.outcome(imported.raise_for_status().json()["operation_id"]) == "completed"
    gate.drain()
    assert bank.text("a") == "text of a"


def test_a_fact_that_is_invalidated_after_an_edit_stays_invalid(server, gate):
    def edit_and_invalidate(bank):
        bank.retain({"content": "Alice keeps bees", "document_id": "d"}, **{"async": False})
        gate.drain()
        bank.retain({"content": "Alice keeps bees", "document_id": "d", "tags": ["edited"]}, **{"async": False})
        (fact,) = bank.facts("d")
        status = bank.call("PATCH", f"/memories/{fact['id']}", json={"state": "invalidated"}).status_code
        assert gate.metric("queue_writes") == 0
        return status, len(bank.call("POST", "/memories/recall", json={"query": "bees"}).json()["results"])

    assert edit_and_invalidate(Bank(gate.http)) == edit_and_invalidate(Bank(server.http)) == (200, 0)


@each_release
@pytest.mark.parametrize(("method", "route"), [("GET", "chunks"), ("POST", "reprocess")])
def test_a_document_that_is_listed_answers_on_all_its_routes(gate, bank, method, route):
    bank.submit("d", "text")
    bank.submit("other", "waits")
    assert (bank.call(method, f"/documents/d/{route}").status_code, gate.metric("queue_writes")) == (200, 1)


def test_with_no_keys_all_callers_are_one(server, gate, bank):
    other = Bank(gate.http, bank.name, "Bearer dummy")
    for name in ("deleted", "added to", "private"):
        other.submit(name, "one")
    bank.document("DELETE", "deleted").raise_for_status()
    bank.submit("added to", bank.text("added to") + " two")
    bank.document("PATCH", "private", json={"tags": ["private"]}).raise_for_status()
    assert server.calls("extraction") == []
    gate.drain()
    direct = bank.on(server)
    assert (direct.text("deleted"), direct.text("added to")) == (None, "one two")
    assert direct.document("GET", "private").json()["tags"] == ["private"]


@each_release
def test_an_upload_goes_in_the_window_in_order_and_is_waited_for(server, gate, bank):
    bank.submit("d", "older")
    name = 'my "nöte".txt'
    reply = bank.upload(b"from the file", name, document_id="d", tags=["t"], metadata={"n": 1}, context="c")
    bank.append("d", "more", tags=["t"])
    (empty,) = bank.upload(b"", document_id="empty").json()["operation_ids"]
    assert (list(reply.json()), server.calls("extraction"), bank.ids() >= {"d", "empty"}) == (
        ["operation_ids"],
        [],
        True,
    )
    server.control(delay=0.3)
    gate.drain()
    assert bank.on(server).text("d") == "from the file\nmore"
    assert [bank.status_of(each) for each in (*reply.json()["operation_ids"], empty)] == [
        "completed",
        "failed",
    ]
    assert "Failed to parse file" in gate.cli("list", "--set-aside").stdout


def test_an_upload_is_refused_as_hindsight_refuses_it(server, gate, bank):
    def statuses(bank):
        assert bank.upload(b"text").status_code == 404
        bank.call("PUT", json={})
        options = ["not JSON", '{"tags": ["t"]}', '{"parser": "none"}', '{"files_metadata": [{}, {}]}']
        one, eleven = [("files", ("f.txt", b"text"))], [("files", ("f.txt", b"text"))] * 11
        forms = [*(({"request": each}, one) for each in options), ({}, one), ({"request": "{}"}, eleven)]
        return [bank.call("POST", "/files/retain", data=data, files=files).status_code for data, files in forms]

    assert (statuses(bank), gate.metric("queue_writes")) == (statuses(Bank(server.http)), 0)


@each_release
@pytest.mark.parametrize("fault", ["lost reply", "kill"])
def test_an_upload_is_converted_once(server, tmp_path, fault):
    def lossy(request):
        headers = {"Content-Type": request.headers.get("Content-Type", "")}
        reply = server.http.request(request.command, request.path, content=request.body(), headers=headers)
        if not request.path.endswith("/files/retain"):
            return request.reply(reply.status_code, reply.content)
        request.close_connection = True
        return fault == "kill" and gate.stop(signal.SIGKILL)

    with serving(lossy) as url, GateProcess(tmp_path, url) as gate:
        bank = Bank(gate.http)
        bank.call("PUT", json={})
        bank.upload(b"once").raise_for_status()
        gate.admin("flush")
        if fault == "kill":
            wait_for(lambda: gate.process.poll() is not None)
            gate.start()
        gate.drain()
        direct = bank.on(server)
        assert [direct.text(name) for name in direct.ids()] == ["once"]
        assert [op["task_type"] for op in direct.operations()].count("file_convert_retain") == 1


def test_memory_stays_flat_on_a_100_mb_upload(server, gate, bank, tmp_path):
    bank.call("PUT", json={})
    with (tmp_path / "large.bin").open("w+b") as large:
        large.truncate(100_000_000)
        before = resident_mb(gate.process.pid, "VmHWM")
        bank.call("POST", "/files/retain", data={"request": "{}"}, files={"files": large}).raise_for_status()
    assert gate.metric("queue_bytes") > 100_000_000
    gate.drain()
    assert resident_mb(gate.process.pid, "VmHWM") - before < 25
    assert gate.metric("submitted_bytes_total") > 100_000_000
