"""Real Hindsight, given the same traffic directly, is the oracle."""

import itertools
import json
import os
import random
from collections import Counter
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import quote

import pytest

from testkit.bank import Bank, prose
from testkit.mcp import Mcp
from testkit.model import MARKED
from testkit.processes import QUICK, GateProcess
from testkit.rig import OLDEST
from tests.e2e.conftest import each_release
from tests.support.bodies import ACCEPTED, REFUSED

NAMES = ["chat", "Vault/My nöte.md", "json", "a:b?c", "x%2Fy"]
SEEDS = range(int(os.environ.get("HSGATE_DIFFERENTIAL_SEEDS", 3)))
TAGS = ["red", "green", "blue"]


def random_item(chance, name, number):
    turns = [{"role": "user", "content": f"turn {number} é"}]
    usual = [json.dumps(turns, separators=(",", ":"))] * 6 if name == "json" else [f"turn {number}"] * 4
    item = {
        "content": chance.choice([*usual, f" spaced {number} 你好\n", "[]", json.dumps([turns]), json.dumps(turns)]),
        "document_id": name,
        "update_mode": chance.choice(["append"] * 4 + ["replace", None]),
        "tags": chance.sample(TAGS, chance.randrange(3)),
    }
    if chance.random() < 0.08:
        item["content"] = prose(7000, number)
    rare = {"metadata": {"n": str(number)}, "context": "a context", "timestamp": "2024-01-15T10:30:00Z"}
    return item | {key: value for key, value in rare.items() if chance.random() < 0.25}


def random_request(chance, number, version):
    name, path = (name := chance.choice(NAMES)), f"/documents/{quote(name)}"
    kind = chance.choices(["retain", "batch", "read", "list", "patch", "delete", "clear"], [40, 8, 14, 18, 6, 5, 1])[0]
    if kind in ("retain", "batch"):
        names = [name] if kind == "retain" else chance.sample(NAMES, 2)
        items = [random_item(chance, name, number) for name in names]
        if kind == "batch" and version != OLDEST and chance.random() < 0.5:
            items[1] |= {"document_id": names[0], "update_mode": items[0]["update_mode"]}
        return "POST", "/memories", {"json": {"items": items, "document_tags": chance.choice([None] * 5 + [["all"]])}}
    query = {
        "tags": chance.sample(TAGS, chance.randrange(1, 3)),
        "tags_match": chance.choice(["any", "all", "any_strict", "all_strict"]),
        "limit": chance.randrange(4),
        "offset": chance.randrange(3),
        "q": chance.choice(["CHAT", "turn 1", "n"]),
        "time_field": "created_at",
        "start_date": chance.choice(["2020-01-01", "2999-01-01T00:00:00Z"]),
    }
    return {
        "read": ("GET", path, {}),
        "list": (
            "GET",
            "/documents",
            {"params": {key: value for key, value in query.items() if chance.random() < 0.3}},
        ),
        "patch": ("PATCH", path, {"json": {"tags": chance.sample(TAGS, chance.randrange(3))}}),
        "delete": ("DELETE", path, {}),
        "clear": ("DELETE", "/memories", {}),
    }[kind]


def essence(document):
    keys = ("id", "original_text", "content_hash", "text_length", "document_metadata")
    return {key: document.get(key) for key in keys} | {"tags": sorted(document.get("tags", []))}


def shown(reply, paged):
    """The order of a listing follows the time of delivery, so which rows are on a page is not compared."""
    assert reply.status_code < 500, reply.text
    body = reply.json()
    if "items" not in body:
        return reply.status_code, essence(body)
    return body["total"], len(body["items"]), paged or sorted(map(essence, body["items"]), key=str)


def through_mcp(chance, number):
    name = chance.choice(NAMES)
    item = {key: value for key, value in random_item(chance, name, number).items() if key != "update_mode"}
    tool, arguments = chance.choice(
        [("sync_retain", item)] * 3
        + [("retain", item | {"update_mode": "append"})] * 3
        + [("get_document", {"document_id": name}), ("delete_document", {"document_id": name}), ("list_documents", {})]
    )

    def send(bank):
        value = Mcp(bank)(tool, **arguments)
        rows = sorted(map(essence, value.get("items", ())), key=str)
        return essence(value), rows, value.get("status"), value.get("document_deleted"), "error" in value

    return (tool, arguments), send


def upload(chance, number):
    entry = {"document_id": chance.choice(NAMES), "tags": chance.sample(TAGS, 1)}
    return ("upload", entry), lambda bank: bank.upload(b"file %d" % number, **entry).status_code


def clone(bank):
    copy = Bank(bank.http, key=bank.headers.get("Authorization"))
    bank.outcome(
        bank.call("POST", "/clone", params={"target_bank_id": copy.name}).raise_for_status().json()["operation_id"]
    )
    return shown(copy.call("GET", "/documents"), False)


def random_step(chance, number, version):
    """What it is, and a function that takes it on a bank and gives what the client is shown."""
    can_clone = not version.startswith(("0.8.", "0.9."))
    way = chance.choices(["rest", "mcp", "upload", "clone"], [80, 15, 4, int(can_clone)])[0]
    if way != "rest":
        return {"mcp": through_mcp, "upload": upload, "clone": lambda *_: ("clone", clone)}[way](chance, number)
    method, path, options = request = random_request(chance, number, version)
    paged = {"limit", "offset"} & set(options.get("params", ()))
    return request, lambda bank: shown(bank.call(method, path, **options), paged)


def alike(ours, theirs):
    """A listing does not know the text of a file that is yet to be converted."""
    if isinstance(ours, dict) and ours["id"] and ours["content_hash"] is None:
        return alike(*({**each, "content_hash": "", "text_length": 0} for each in (ours, theirs)))
    if isinstance(ours, list | tuple):
        return type(ours) is type(theirs) and len(ours) == len(theirs) and all(map(alike, ours, theirs))
    return ours == theirs


def chunks_without_facts(bank, name):
    """Merging changes how a text is cut, and so the number of its facts. The stand-in gives one for each chunk."""
    chunks = bank.call("GET", f"/documents/{quote(name)}/chunks", params={"limit": 1000}).json().get("items", ())
    return len({chunk["chunk_id"] for chunk in chunks} - {fact["chunk_id"] for fact in bank.facts(name)})


@each_release
@pytest.mark.parametrize("seed", SEEDS)
def test_random_traffic_is_shown_and_stored_alike(server, tmp_path, seed):
    """Every other seed has an identity header, so that the gate takes its two clients for two callers."""
    chance, direct = random.Random(seed), Bank(server.http)
    drain = QUICK | {"op_deadline_seconds": 20}  # A clear can make a batch fail, whose documents are then held.
    with GateProcess(tmp_path, server.url, drain=drain, identity_headers=["X-User"] * (seed % 2)) as gate:
        clients = [first := Bank(gate.http), Bank(gate.http, first.name, "Bearer another")]
        for each in (direct, first):
            each.consolidates_by_itself(False)
        replies = []
        gate.http.event_hooks["response"].append(replies.append)
        for number in range(120):
            step, take = random_step(chance, number, server.version)
            expected = take(direct)
            direct.settle()  # Also for its own upkeep, which can deadlock with a later clear.
            found = take(client := chance.choices(clients, [9, 1])[0])
            if "x-hindsight-gate-omitted" in replies[-1].headers:  # A listing says when it is incomplete.
                gate.drain()
                found = take(client)
            assert alike(found, expected), f"step {number}: {step}\n{found}\n{expected}"
            if chance.random() < 0.08:
                gate.admin("flush")  # The traffic goes on while it drains.
            elif chance.random() < 0.2:
                gate.admin("pause", seconds=0.001)  # It ends the flush.
        gate.drain()
        assert (gate.metric("queue_dead"), "_error " in gate.log) == (0, False)
    for name in NAMES:
        assert shown(first.on(server).document("GET", name), False) == shown(direct.document("GET", name), False)
        assert chunks_without_facts(first.on(server), name) == chunks_without_facts(direct, name)


class Transcripts:
    """Conversations in three forms that grow by marked sentences, with sizes around a chunk and around a slice."""

    FORMS = ("plain", "json", "lines")

    def __init__(self, chance, version):
        self._chance, self._numbers, self._turns = chance, itertools.count(), {form: [] for form in self.FORMS}
        self._takes_long_appends = version != OLDEST  # That release drops the earlier text.

    def next_item(self):
        chance, form = self._chance, self._chance.choice(self.FORMS)
        size = chance.choices([60, 900, 2900, 3100, 9000, 19_000, 23_000, 45_000], [8, 5, 2, 2, 2, 1, 1, 1])[0]
        new = [self._turn(min(size, 2500)) for _ in range(-(-size // 2500))]
        if chance.random() < 0.1 or len(self._turns[form]) > 40:
            self._turns[form] = new[:1] if chance.random() < 0.5 else new
            return {"document_id": form, "content": self._written(form, self._turns[form])}
        self._turns[form] += new
        if chance.random() < 0.5 and (size < 19_000 or self._takes_long_appends):
            return {"document_id": form, "content": self._written(form, new), "update_mode": "append"}
        return {"document_id": form, "content": self._written(form, self._turns[form])}

    def _turn(self, size):
        return f"Mark-{(number := next(self._numbers))} é. {prose(size - 20, number)}".strip()

    def _written(self, form, turns):
        said = [{"role": "user", "content": turn} for turn in turns]
        return {"plain": "\n".join(turns), "json": json.dumps(said), "lines": "\n".join(map(json.dumps, said))}[form]


def marks_in(bank, kind):
    listed = bank.call("GET", "/memories/list", params={"type": kind, "limit": 10_000}).json()["items"]
    return Counter(MARKED.search(each["text"])[0] for each in listed)


@each_release
@pytest.mark.parametrize("seed", SEEDS)
def test_random_conversations_give_every_fact_and_observation_that_they_give_directly(server, tmp_path, seed):
    """Directly, Hindsight loses some facts itself, so the gate is also held to the marks in the text."""
    chance, direct = random.Random(seed), Bank(server.http)
    server.control(by_marks=True)
    with GateProcess(tmp_path, server.url, drain=QUICK) as gate:
        transcripts, bank = Transcripts(chance, server.version), Bank(gate.http)
        for step in range(24):
            item = transcripts.next_item()
            assert direct.outcome(direct.retain(item).json()["operation_id"]) == "completed"
            direct.settle()
            bank.retain(item).raise_for_status()
            if chance.random() < 0.3 or step == 23:
                gate.drain()
                bank.settle()
                assert_same_facts(bank.on(server), direct, may_be_doubled=server.version == OLDEST)
        assert (gate.metric("queue_dead"), "_error " in gate.log) == (0, False)


def assert_same_facts(ours, direct, may_be_doubled):
    """The oldest release keeps the facts of a chunk that a long replace overwrites, with or without the gate."""
    texts = [ours.text(form) for form in Transcripts.FORMS]
    assert texts == [direct.text(form) for form in Transcripts.FORMS]
    told = Counter(MARKED.findall(str(texts)))
    for kind in ("world", "observation"):
        found = marks_in(ours, kind)
        assert told.keys() & marks_in(direct, kind).keys() <= found.keys(), kind
        if may_be_doubled and kind == "observation":
            # It also keeps the observations of each chunk that it overwrites. Which those are depends on where its
            # chunks happen to end, so both banks may have some of replaced text, and not the same ones.
            assert told.keys() <= found.keys()
        else:
            assert found.keys() == told.keys() if may_be_doubled else found == told, kind


def test_a_retain_is_answered_as_hindsight_answers_it(server, gate, bank):
    def answer(bank, body):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        reply = bank.call("POST", "/memories", content=content, headers={"Content-Type": "application/json"})
        value = reply.json()
        detail = value.get("detail")
        where = (detail[0]["type"], detail[0]["loc"][:4]) if isinstance(detail, list) else type(detail)
        return reply.status_code, where, set(value), value.get("items_count"), value.get("async")

    direct = Bank(server.http)
    for body, status in [*REFUSED, *((body, 200) for body in ACCEPTED)]:
        expected = answer(direct, body)
        assert (expected[0], answer(bank, body)) == (status, expected), body
    gate.drain()
    direct.settle()
    assert gate.metric("queue_dead") == 0
    assert bank.call("GET", "/documents").json()["total"] == direct.call("GET", "/documents").json()["total"]

    for path in ("/v1/other/banks/b", "/v1/default/banks/a%2Fb", "/v1/default/banks/_reserved"):
        statuses = {
            each.http.post(f"{path}/memories", json={"items": [{"content": "x"}], "async": True}).status_code
            for each in (server, gate)
        }
        assert statuses in ({400}, {404}), path


def spellings_of_a_retain(bank):
    """Each as the method, the target, the headers and the body."""
    path, text = f"/v1/default/banks/{bank}/memories", json.dumps({"items": [{"content": "é"}], "async": True})
    json_type = [("Content-Type", "application/json")]
    targets = [path, f"{path}/", f"{path}?a=b", f"{path}?", f"/{path}", f"{path};a", path.upper(), f"{path}%20"]
    targets += [
        path.replace(*change) for change in (("m", "%6d"), ("/mem", "%2Fmem"), ("/mem", "/./mem"), ("v1", "v%31"))
    ]
    for method, target in itertools.product(["POST", "PUT"], [*targets, f"http://any.example{path}"]):
        yield method, target, json_type, text.encode()
    types = [
        "APPLICATION/JSON",
        "application/json; charset=latin-1",
        "application/x+json",
        "text/json",
        "text/plain",
        "",
    ]
    for headers in [[], *([("Content-Type", each), *more] for each in types for more in ([], json_type))]:
        yield "POST", path, headers, text.encode()
    for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
        yield "POST", path, json_type, text.encode(encoding)
    for body in (f" {text}\n", text + text, text.replace("async", "async_"), text.replace("{", '{"items": 1, ', 1)):
        yield "POST", path, json_type, body.encode()
    yield (
        "POST",
        path,
        [*json_type, ("Transfer-Encoding", "chunked")],
        b"%x\r\n%b\r\n0\r\n\r\n" % (len(text), text.encode()),
    )


def send_verbatim(port, method, target, headers=(), body=b""):
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.putrequest(method, target)
        for header in headers if "Transfer-Encoding" in dict(headers) else [*headers, ("Content-Length", len(body))]:
            connection.putheader(*header)
        connection.endheaders(body)
        reply = connection.getresponse()
        return reply.status, bool(reply.read()), "date" in reply.headers


def test_whatever_hindsight_takes_as_a_rest_retain_is_queued_and_nothing_else(server, gate, bank):
    def answers(port, name):
        return [(number, *send_verbatim(port, *each)) for number, each in enumerate(spellings_of_a_retain(name))]

    through = answers(gate.port, bank.name)
    assert (gate.metric("queue_writes"), bank.operations()) == (sum(each[1] == 200 for each in through), [])
    direct = Bank(server.http)
    assert through == answers(server.port, direct.name)
    assert {200, 404, 422} <= {each[1] for each in through}
    direct.settle()


def test_head_is_answered_as_hindsight_answers_it(server, gate, bank):
    direct = Bank(server.http)
    direct.outcome(direct.submit("d", "text"))
    bank.submit("d", "text")
    for route in ("documents/d", "documents/absent", "documents", "stats"):
        expected = send_verbatim(server.port, "HEAD", f"/v1/default/banks/{direct.name}/{route}")
        assert send_verbatim(gate.port, "HEAD", f"/v1/default/banks/{bank.name}/{route}") == expected
    direct.settle()
