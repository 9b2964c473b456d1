"""Each route and tool that the gate queues or overlays, against real Hindsight directly. Then commands and the page."""

import subprocess
import time
from itertools import count
from statistics import median

import httpx

from bench.common import Stopwatch, hsgate, scratch, table, wait_until_embedded
from testkit.bank import Bank
from testkit.mcp import Mcp
from testkit.processes import BIN
from testkit.rig import Rig

STORED, QUEUED, ROUNDS = 200, (20, 200, 20_000), 60
TOPICS = ("bees", "sailing", "pottery", "chess", "gardens", "trains", "opera", "cheese", "comets", "ferns")
_numbers = count()


def note(name):
    number = next(_numbers)
    text = f"Person{number % 997} talked about {TOPICS[number % 10]} and item{number % 4999}. " + "It rained. " * 40
    return {"content": text, "document_id": name, "tags": [TOPICS[number % 3]]}


def new_note():
    return note(f"new-{next(_numbers)}")


class Client:
    """Each method makes one timed request. What it needs is set up first, and is not timed."""

    def __init__(self, server, bank, rig):
        self.server, self.bank, self.rig = server, bank.on(server), rig
        self.watch, self._tools = Stopwatch(server), Stopwatch(server, **Mcp(self.bank, "/mcp").headers)

    def rest(self, method, path, body=None, bank=None):
        return self.watch(f"/v1/default/banks/{bank or self.bank.name}{path}", body, method)

    def mcp(self, tool, bank=None, **arguments):
        params = {"name": tool, "arguments": arguments | {"bank_id": bank or self.bank.name}}
        seconds = self._tools("/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
        assert b'"isError":false' in self._tools.content.replace(b" ", b""), self._tools.content
        assert b'\\"error\\"' not in self._tools.content, self._tools.content
        return seconds

    def upload(self):
        form = httpx.Request("POST", "/", data={"request": "{}"}, files={"files": ("a.txt", new_note()["content"])})
        path = f"/v1/default/banks/{self.bank.name}/files/retain"
        return self.watch(path, form.read(), **{"Content-Type": form.headers["content-type"]})

    def written(self, bank=None):
        """A new document and its operation. It is queued in the gate, and stored in Hindsight."""
        item, bank = new_note(), bank or self.bank
        operation = bank.retain(item).raise_for_status().json()["operation_id"]
        bank.on(self.rig).settle()
        return item["document_id"], operation

    def small_bank(self):
        bank = Bank(self.server.http)
        self.written(bank)
        return bank.name

    def after_a_write(self, request, server):
        """The write is made only on the gate's turn, so that the direct client's does not go around the gate."""
        if self.server is not self.rig:
            self.written(self.bank.on(server))
        return request(self)


def requests(fact, operations):
    """For each, how it is made over REST and over MCP, and how many times."""

    def question():
        return {
            "query": f"Who talked about {TOPICS[(number := next(_numbers)) // 2 % 10]} and item{number % 4999}?",
            "budget": "mid",
        }

    listing = (lambda c: c.rest("GET", "/documents")), (lambda c: c.mcp("list_documents"))

    def reading(name):
        return lambda c: c.rest("GET", f"/documents/{name}"), lambda c: c.mcp("get_document", document_id=name)

    often = {
        "List documents": listing,
        "List by tag": (lambda c: c.rest("GET", "/documents?tags=bees"), None),
        "Recall": (lambda c: c.rest("POST", "/memories/recall", question()), lambda c: c.mcp("recall", **question())),
        "Get a document with a queued write": reading("stored-0"),
        "Get another": reading(f"stored-{STORED - 1}"),
        "Get a fact": (lambda c: c.rest("GET", f"/memories/{fact}"), lambda c: c.mcp("get_memory", memory_id=fact)),
        "Poll an operation": (
            lambda c: c.rest("GET", f"/operations/{operations[c.server]}"),
            lambda c: c.mcp("get_operation", operation_id=operations[c.server]),
        ),
        "Stats": (lambda c: c.rest("GET", "/stats"), lambda c: c.mcp("get_bank_stats")),
        "Version": (lambda c: c.watch("/version"), None),
    }
    seldom = {
        "Search for a new word": (
            lambda c: c.rest("GET", f"/documents?q=item{next(_numbers) % 999}"),
            lambda c: c.mcp("list_documents", q=f"item{next(_numbers) % 999}"),
        ),
        "Search for a word that is nowhere": (
            lambda c: c.rest("GET", f"/documents?q=absent{next(_numbers)}"),
            lambda c: c.mcp("list_documents", q=f"absent{next(_numbers)}"),
        ),
        "Patch a document": (lambda c: c.rest("PATCH", "/documents/stored-1", {"tags": [str(next(_numbers))]}), None),
        "Retain": (
            lambda c: c.rest("POST", "/memories", {"items": [new_note()], "async": True}),
            lambda c: c.mcp("retain", **new_note()),
        ),
        "Upload": (Client.upload, None),
        "List after a retain": [lambda c, each=each: c.after_a_write(each, c.server) for each in listing],
        "List after Hindsight has changed": [lambda c, each=each: c.after_a_write(each, c.rig) for each in listing],
        "Delete a document": (
            lambda c: c.rest("DELETE", f"/documents/{c.written()[0]}"),
            lambda c: c.mcp("delete_document", document_id=c.written()[0]),
        ),
        "Clear a small bank": (
            lambda c: c.rest("DELETE", "/memories", bank=c.small_bank()),
            lambda c: c.mcp("clear_memories", bank=c.small_bank()),
        ),
        "Delete a small bank": (
            lambda c: c.rest("DELETE", "", bank=c.small_bank()),
            lambda c: c.mcp("delete_bank", bank=c.small_bank()),
        ),
    }
    return often, seldom


def ratio(request, direct, through, rounds, settle):
    if request is None:
        return None
    times = {direct: [], through: []}
    for number in range(rounds):
        for client in (direct, through) if number % 2 else (through, direct):
            times[client].append(request(client))
            if settle:  # Neither is timed while Hindsight works off the other's turn.
                direct.bank.settle()
    return median(times[direct]), median(times[through]) / median(times[direct])


def operator(gate, bank):
    """Median seconds for each command, and each of the page's requests."""

    def command(*arguments):
        began = time.perf_counter()
        subprocess.run([BIN / "hsgate", *arguments], cwd=gate.folder, env=gate.env, capture_output=True, check=True)
        return time.perf_counter() - began

    watch, found = Stopwatch(gate, Authorization=f"Bearer {gate.token}"), {}
    for arguments in (
        ["status"],
        ["list"],
        ["show", bank.name, "stored-0"],
        ["resume"],
        ["check"],
        ["export"],
        ["find", "rained"],
    ):
        found[f"`hsgate {arguments[0]}`"] = median(command(*arguments) for _ in range(3))
    for path in ("status", "history", "banks", "banks?q=Queued-19", "documents", "documents?q=Queued-19", "writes"):
        found[f"`/admin/{path}`"] = median(watch(f"/admin/{path}") for _ in range(15))
    return found


def main(sizes=QUEUED, only=""):
    rows, commands = {}, {}
    with scratch() as folder, Rig() as rig:
        for size in sizes:
            bank = Bank(rig.http)
            bank.retain(*(note(f"stored-{number}") for number in range(STORED))).raise_for_status()
            operation = bank.submit("stored-last", "It rained.")
            bank.settle(600)
            with hsgate(folder / str(size), rig.url) as gate:
                queued = [note(f"stored-{n}" if n < 10 else f"queued-{n}") for n in range(size - 1)]
                for start in range(0, len(queued), 1000):
                    bank.on(gate).retain(*queued[start : start + 1000]).raise_for_status()
                operations = {rig: operation, gate: bank.on(gate).submit("queued-last", "It rained.")}
                direct, through = Client(rig, bank, rig), Client(gate, bank, rig)
                often, seldom = requests(bank.facts(f"stored-{STORED - 1}")[0]["id"], operations)
                wait_until_embedded(gate)
                for group, rounds in ((often, ROUNDS), (seldom, ROUNDS // 4)):
                    for name, ways in group.items():
                        if only in name:
                            found = [ratio(way, direct, through, rounds, group is seldom) for way in ways]
                            rows.setdefault(name, []).append(found)
                for name, seconds in operator(gate, bank).items() if only in "commands" else ():
                    commands.setdefault(name, []).append(f"{seconds * 1e3:,.0f}")

    def cell(found, show):
        return "; ".join(show(*each) for each in found if each)

    table(
        "Median ÷ direct, by documents queued: REST; MCP",
        ["Request", "Direct, ms", *(f"{size:,}" for size in sizes)],
        [
            [name, cell(found[-1], lambda direct, _: f"{direct * 1e3:.1f}")]
            + [cell(each, lambda _, times: f"{times:.2f}") for each in found]
            for name, found in rows.items()
        ],
    )
    table(
        "Milliseconds, by documents queued",
        ["Command or request", *(f"{size:,}" for size in sizes)],
        [[name, *times] for name, times in commands.items()],
    )
