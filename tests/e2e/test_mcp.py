"""MCP tools follow the same rules as REST routes."""

import asyncio
import itertools
import json

import pytest
from mcp import Client

from testkit.bank import Bank
from testkit.mcp import Mcp
from testkit.processes import QUICK, GateProcess
from testkit.rig import WITH_KEY, Rig
from tests.e2e.conftest import each_release
from tests.e2e.test_clients import in_a_thread
from tests.support.harness import ALWAYS
from tests.support.servers import serving


def with_the_official_client(url, mode, bank, use):
    """`use` gets a function that calls a tool, checks the result against the tool's schema, and gives its value."""

    async def run():
        async with Client(url, mode=mode) as client:
            await client.list_tools()

            async def call(tool, **arguments):
                result = await client.call_tool(tool, arguments | ({"bank_id": bank} if bank else {}))
                assert not result.is_error, result
                return json.loads(result.content[0].text)

            await use(call)

    in_a_thread(lambda: asyncio.run(run()))


def a_days_work(server, gate, bank, mode, endpoint):
    async def use(call):
        accepted = await call("retain", content="one", document_id="d", update_mode="append", tags='["t"]')
        bank.append("d", "two", context="general")
        stored = await call("sync_retain", content="note", document_id="e", update_mode="append")
        doomed = [await call("retain", content="text", document_id=name) for name in ("deleted", "cancelled")]
        assert (accepted["status"], stored["status"], stored["memory_ids"]) == ("accepted", "completed", [])

        assert (await call("get_document", document_id="d"))["original_text"] == "one\ntwo"
        assert (await call("delete_document", document_id="deleted"))["document_deleted"] == 1
        assert "not found" in (await call("get_document", document_id="deleted"))["error"]
        assert (await call("cancel_operation", operation_id=doomed[1]["operation_id"]))["success"]
        assert (
            "cannot be cancelled" in (await call("cancel_operation", operation_id=doomed[1]["operation_id"]))["error"]
        )
        assert [row["id"] for row in (await call("list_documents"))["items"]] == ["e", "d"]
        assert (await call("get_operation", operation_id=doomed[0]["operation_id"]))["status"] == "cancelled"
        assert server.calls("extraction") == []

        gate.drain()
        assert (await call("get_operation", operation_id=accepted["operation_id"]))["status"] == "completed"

    url = gate.url + (f"/mcp/{bank.name}/" if endpoint == "single" else "/mcp")
    with_the_official_client(url, mode, bank.name if endpoint == "multi" else None, use)
    direct = bank.on(server)
    assert {name: direct.text(name) for name in direct.ids()} == {"d": "one\ntwo", "e": "note"}
    assert (gate.metric("coalesced_total"), "unpaced_requests_total{" in gate.http.get("/metrics").text) == (1, False)


@each_release
@pytest.mark.parametrize("endpoint", ["single", "multi"])
@pytest.mark.parametrize("mode", ["legacy", "auto"], ids=["a session and events", "no session and JSON"])
def test_the_official_client_cannot_tell(server, gate, bank, mode, endpoint):
    a_days_work(server, gate, bank, mode, endpoint)


@each_release
def test_results_have_hindsights_own_shape(server, gate, bank):
    def shapes(bank, path):
        mcp, named = Mcp(bank, path), {"bank_id": bank.name}
        results = [mcp.result("tools/call", name="sync_retain", arguments=named | {"content": "a", "document_id": "d"})]
        operation = mcp("retain", content="a", document_id="e", **named)["operation_id"]
        bank.settle() if bank.http is server.http else None
        for tool, arguments in (
            ("get_document", {"document_id": "d"}),
            ("list_documents", {}),
            ("get_operation", {"operation_id": operation}),
            ("delete_document", {"document_id": "d"}),
            ("retain", {"content": "a"}),
        ):
            results.append(mcp.result("tools/call", name=tool, arguments=named | arguments))
        return [(set(r), set(r["structuredContent"]), set(json.loads(r["content"][0]["text"]))) for r in results]

    for path in (None, "/mcp"):
        for ours, theirs in zip(shapes(Bank(gate.http), path), shapes(Bank(server.http), path), strict=True):
            assert ours[0] == theirs[0]
            assert ours[1] >= theirs[1] and ours[2] >= theirs[2]


@each_release
@pytest.mark.parametrize("tool", ["clear_memories", "delete_bank"])
def test_what_a_tool_deletes_stays_deleted(server, gate, bank, tool):
    bank.submit("d", "text")
    assert Mcp(bank)(tool)["status"] in ("cleared", "deleted")
    gate.drain()
    assert (bank.on(server).text("d"), server.calls("extraction")) == (None, [])


def test_hindsight_judges_sessions_hidden_tools_and_arguments(server, gate, bank):
    def answers(bank):
        mcp = Mcp(bank)
        bad = [{}, {"content": 5}, {"content": "a", "tags": "solo"}, {"content": "a", "timestamp": "unset"}]
        found = [mcp("retain", **arguments) for arguments in [*bad, {"content": "a", "update_mode": "append"}]]
        bank.configure(mcp_enabled_tools=["recall"])
        found.append(mcp("retain", content="text"))
        for session in ("unknown", ""):
            mcp.headers["mcp-session-id"] = session
            reply = mcp.post("tools/call", {"name": "retain", "arguments": {"content": "text"}})
            found.append((reply.status_code, reply.json()))
        return [*found, bank.http.post(mcp.path, content=b"[not JSON").status_code]

    assert answers(bank) == answers(Bank(server.http))
    assert gate.metric("queue_writes") == 0


def test_a_sessions_tools_are_remembered_until_it_ends_or_its_bank_changes(server, tmp_path):
    listings = []

    def proxy(request):
        body = request.body()
        listings.extend([body] if b'"tools/list"' in body else [])
        reply = server.http.request(request.command, request.path, content=body, headers=request.headers.items())
        kept = [(name, reply.headers[name]) for name in ("content-type", "mcp-session-id") if name in reply.headers]
        request.reply(reply.status_code, reply.content, *kept)

    with serving(proxy) as url, GateProcess(tmp_path, url) as gate:
        bank = Bank(gate.http)
        ended, hidden = Mcp(bank), Mcp(bank)
        statuses = {mcp("retain", content="text")["status"] for mcp in (ended, hidden) * 3}
        assert (statuses, len(listings)) == ({"accepted"}, 2)
        gate.http.delete(ended.path, headers=ended.headers).raise_for_status()
        assert ended.post("tools/call", {"name": "retain", "arguments": {"content": "text"}}).status_code == 404
        assert hidden("retain", content="text")["status"] == "accepted"
        bank.configure(mcp_enabled_tools=["recall"])
        assert ("Unknown tool" in hidden("retain", content="text"), gate.metric("queue_writes")) == (True, 7)


def test_a_wrong_key_gets_hindsights_refusal(locked_server, tmp_path):
    with GateProcess(tmp_path, locked_server.url) as gate:
        bank = Bank(gate.http, key="Bearer right-key")
        mcp = Mcp(bank)
        assert mcp("retain", content="text", document_id="d")["status"] == "accepted"
        mcp.headers["Authorization"] = "Bearer wrong"
        for tool in ("retain", "delete_document"):
            reply = mcp.post("tools/call", {"name": tool, "arguments": {"content": "other", "document_id": "d"}})
            assert (reply.status_code, list(reply.json())) == (401, ["error"])
        assert (gate.metric("queue_writes"), bank.text("d")) == (1, "text")


def test_with_no_bank_named_it_delivers_first_forwards_and_says_why(server, gate):
    bank = Bank(gate.http, "default")
    bank.submit(name := Bank(gate.http).name, "older")
    bank.submit("another", "waits")
    assert Mcp(bank, "/mcp")("sync_retain", content="newer", document_id=name)["memory_ids"]
    assert (bank.on(server).text(name), gate.metric("queue_writes")) == ("newer", 1)
    assert ("name no bank" in gate.cli("status").stdout, gate.metric('unpaced_requests_total{kind="mcp"}')) == (True, 1)
    assert Mcp(bank, "/mcp", X_Bank_Id="default")("retain", content="text")["status"] == "accepted"
    assert gate.metric("queue_writes") == 2


def test_a_stateless_server_with_a_key_that_works_only_on_mcp(tmp_path):
    env = WITH_KEY | {"HINDSIGHT_API_MCP_AUTH_TOKEN": "mcp-key", "HINDSIGHT_API_MCP_STATELESS": "true"}
    with Rig(env=env) as rig, GateProcess(tmp_path, rig.url) as gate:
        bank = Bank(gate.http, key="right-key")
        mcp = Mcp(Bank(gate.http, bank.name, "Bearer mcp-key"))
        for name in ("replaced", "deleted"):
            bank.submit(name, "older")
        assert mcp("sync_retain", content="newer", document_id="replaced")["memory_ids"]
        gate.admin("pause")
        assert "1 queued write" in mcp("delete_document", document_id="deleted")
        gate.admin("resume")
        assert mcp("delete_document", document_id="deleted")["document_deleted"] == 1
        assert (bank.text("replaced"), bank.text("deleted"), gate.metric("queue_writes")) == ("newer", None, 0)
        assert [traffic["cause"] for traffic in gate.admin("status")["unpaced"]] == ["mcp_key"]


def test_a_stateless_server_under_a_base_path(tmp_path):
    with Rig(env={"HINDSIGHT_API_BASE_PATH": "/api", "HINDSIGHT_API_MCP_STATELESS": "true"}) as rig:
        with GateProcess(tmp_path / "mcp", rig.url) as gate:
            a_days_work(rig, gate, Bank(gate.http), "legacy", "single")
        for number, upstream in enumerate(("", "/api")):
            with GateProcess(tmp_path / str(number), rig.url + upstream) as gate:
                for path, status in (("/api", 200), ("/other", 404)):
                    gate.http.base_url = gate.url + path
                    bank = Bank(gate.http)
                    assert bank.retain({"content": "text", "document_id": "d"}).status_code == status
                    assert bank.call("GET", "/tags").status_code == bank.document("GET", "d").status_code == status
                gate.http.base_url = gate.url
                assert gate.metric("queue_writes") == 1


@pytest.mark.parametrize("tool", ["recall", "reflect"])
def test_a_person_on_mcp_holds_the_drain(gate, bank, tool):
    gate.reload(windows=ALWAYS, drain=QUICK | {"quiet_seconds": 600})
    Mcp(bank)(tool, query="bees")
    bank.submit("d", "text")
    assert gate.admin("status")["reason"] == "recall"


def test_a_replace_after_a_failed_read_is_refused(server, tmp_path):
    def proxy(request):
        body = request.body()
        if b'"get_document"' in body and b'"unreadable"' in body:
            result = {"content": [{"type": "text", "text": '{"error": "the database is down"}'}], "isError": False}
            answer = json.dumps({"jsonrpc": "2.0", "id": 7, "result": result}).encode()
            request.reply(200, answer, ("Content-Type", "application/json"))
        else:
            reply = server.http.request(request.command, request.path, content=body, headers=request.headers.items())
            kept = [(name, reply.headers[name]) for name in ("content-type", "mcp-session-id") if name in reply.headers]
            request.reply(reply.status_code, reply.content, *kept)

    with serving(proxy) as url, GateProcess(tmp_path, url) as gate:
        mcp = Mcp(Bank(gate.http))
        assert mcp("get_document", document_id="unreadable") == {"error": "the database is down"}
        assert "not found" in mcp("get_document", document_id="absent")["error"]
        assert "has just failed" in mcp("retain", content="new", document_id="unreadable")["message"]
        assert mcp("retain", content="new", document_id="absent")["status"] == "accepted"


def test_a_listing_with_no_bank_named_delivers_nothing(server, gate, bank):
    bank.submit("d", "text")
    reply = Mcp(bank, "/mcp").post("tools/call", {"name": "list_documents", "arguments": {}})
    assert (reply.headers["x-hindsight-gate-omitted"], gate.metric("queue_writes")) == ("queued-writes", 1)


NEW_PROTOCOL = "2026-07-28"
NEW_META = {"io.modelcontextprotocol/protocolVersion": NEW_PROTOCOL, "io.modelcontextprotocol/clientCapabilities": {}}


def spellings_of_a_retain():
    """Each as the headers, the message's id and the encoding."""
    methods = [[], ["tools/call"], ["tools/list"], ["tools/call", "tools/call"]]
    names = [[], ["retain"], ["=?base64?cmV0YWlu?="], ["=?base64?cmV0YWlu"], ["recall"], ["retain", "retain"]]
    for method, name in itertools.product(methods, names):
        yield [*(("mcp-method", each) for each in method), *(("mcp-name", each) for each in name)], 7, "utf-8"
    usual = [("mcp-method", "tools/call"), ("mcp-name", "retain")]
    yield from ((usual, each, "utf-8") for each in ("seven", "", 0, True, None))
    yield from ((usual, 7, encoding) for encoding in ("utf-8-sig", "utf-16", "utf-32"))


@pytest.mark.parametrize("with_session", [True, False], ids=["a session", "the new protocol"])
def test_whatever_hindsight_takes_as_a_retain_is_queued_and_nothing_else(server, gate, bank, with_session):
    def accepted(bank):
        session = Mcp(bank).headers if with_session else {"mcp-protocol-version": NEW_PROTOCOL}
        common = [*session.items(), ("content-type", "application/json")]
        params = {"name": "retain", "arguments": {"content": "text"}} | ({} if with_session else {"_meta": NEW_META})
        found = []
        for headers, id, encoding in spellings_of_a_retain():
            body = json.dumps({"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}).encode(encoding)
            reply = bank.http.post(f"/mcp/{bank.name}/", content=body, headers=[*common, *headers])
            found.append((headers, id, encoding, reply.status_code, "Memory storage initiated" in reply.text))
        return found

    through = accepted(bank)
    assert (gate.metric("queue_writes"), server.calls("extraction")) == (sum(each[-1] for each in through), [])
    direct = Bank(server.http)
    assert through == accepted(direct)
    assert {each[-1] for each in through} == {True, False}
    direct.settle()


@each_release
def test_blanks_and_nulls_in_optional_arguments_are_stored_as_directly(server, gate, bank):
    names = ("context", "timestamp", "tags", "metadata", "document_id", "strategy", "update_mode", "bank_id")
    cases = [{name: blank} for name in names for blank in ("", None)]
    cases += [{"update_mode": "Replace"}, {"tags": []}, {"metadata": {}}, {"tags": "[]"}, {"content": " "}]

    def accepted(bank):
        bank.consolidates_by_itself(False)
        tool = Mcp(bank)
        replies = [
            tool.result("tools/call", name="retain", arguments={"content": f"case {number}"} | case)
            for number, case in enumerate(cases)
        ]
        return ["Memory storage initiated" in str(reply) for reply in replies]

    def stored(bank):
        documents = [bank.document("GET", name).json() for name in bank.ids()]
        return sorted((each["original_text"] or "", each["tags"]) for each in documents)

    through = accepted(bank)
    assert (gate.metric("queue_writes"), server.calls("extraction")) == (sum(through), [])
    direct = Bank(server.http)
    assert through == accepted(direct)
    direct.settle()
    gate.drain()
    assert stored(bank.on(server)) == stored(direct)
