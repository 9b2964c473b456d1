"""The real gate, with real SQL, on a fake clock and a fake wire to a fake Hindsight."""

import json
import random
import re
import sqlite3
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from urllib.parse import quote

from twisted.internet.address import IPv4Address
from twisted.internet.defer import Deferred, execute, fail, succeed
from twisted.internet.error import ConnectionLost, ConnectionRefusedError
from twisted.internet.task import Clock, deferLater
from twisted.internet.testing import StringTransport
from twisted.python.failure import Failure
from twisted.web.client import ResponseDone
from twisted.web.http import datetimeToString
from twisted.web.http_headers import Headers

from hsgate.app import Gate, World
from hsgate.config.settings import Settings
from hsgate.queue import backup, file
from hsgate.queue.merge import joined
from hsgate.telemetry.tracing import Tracer
from testkit.bank import true_status
from tests.support.fake_hindsight import FakeHindsight

NOON = datetime(2026, 6, 1, 12, tzinfo=UTC).timestamp()  # A Monday.
HOUR = 3600
NIGHT = NOON + 13 * HOUR  # The default window opens.
TOKEN = "the-admin-token"
EMPTY_RETAIN = b'{"items":[]}'  # The gate asks with it whether Hindsight uses a provider's batch API.
LAST_CHUNK = b"\r\n0\r\n\r\n"
ALWAYS = [{"start": "00:00", "end": "24:00"}]


@dataclass
class Answer:
    status: int
    headers: dict
    body: bytes

    def json(self):
        return json.loads(self.body)


class Response:
    version, phrase, request, previousResponse = (b"HTTP", 1, 1), b"", None, None

    def __init__(self, code, value, headers=None):
        self.code, self._body = code, value if isinstance(value, bytes) else json.dumps(value).encode()
        self.length = len(self._body)
        self.headers = Headers({"content-type": ["application/json"], **(headers or {})})

    def deliverBody(self, protocol):
        protocol.makeConnection(StringTransport())
        protocol.dataReceived(self._body)
        protocol.connectionLost(Failure(ResponseDone()))


class Wire:
    """An agent. `meddle(method, target, deliver)` may return a Deferred to stand in for a request's reply."""

    def __init__(self, hindsight):
        self.hindsight = hindsight
        self.down = False
        self.meddle = None
        self.meddles_with_empty_retains = False
        self.requests = []
        self.pages = {}
        """By target. One that ends in `?` takes any query."""
        self.last_body = b""
        self.other_tenants = {}
        """By key."""

    def request(self, method, uri, headers=None, bodyProducer=None):
        sent = StringTransport()
        if bodyProducer and hasattr(bodyProducer, "_inputFile"):
            sent.write(bodyProducer._inputFile.read())
        elif bodyProducer:
            bodyProducer.startProducing(sent)
        method, target = method.decode(), uri.decode().removeprefix("http://hindsight")
        named = {name.decode().lower(): values[0].decode("latin-1") for name, values in headers.getAllRawHeaders()}
        self.requests.append((method, target, named))
        self.last_body = sent.value()
        if page := self.pages.get(target) or self.pages.get(target.partition("?")[0] + "?"):
            return page(named) if callable(page) else succeed(Response(200, page.encode()))
        if self.down or target.startswith("http"):
            return fail(ConnectionRefusedError())

        def deliver():
            hindsight = self.other_tenants.get(named.get("authorization"), self.hindsight)
            response = Response(*hindsight.handle(method, target, named, sent.value()))
            response.headers.addRawHeader(b"date", datetimeToString(hindsight.now()))
            return response

        is_meddled_with = self.meddle and (self.last_body != EMPTY_RETAIN or self.meddles_with_empty_retains)
        return (is_meddled_with and self.meddle(method, target, deliver)) or succeed(deliver())


class Disk:
    """A pool with no thread, and the reserve. `before` and `after` see each use of the connection."""

    def __init__(self, db):
        self.db = db
        self.uses = 0
        self.full = False
        self.before = self.after = lambda: None

    def runWithConnection(self, func):
        self.uses += 1
        self.before()
        result = execute(func, self.db)
        self.after()
        return result

    def fill(self):
        self.full = True
        self.db.execute("PRAGMA incremental_vacuum").fetchall()
        self.db.execute("PRAGMA max_page_count = 1")

    def hold_reserve(self):
        return not self.full

    def spend_reserve(self, share=1):
        pages = self.db.execute("PRAGMA page_count").fetchone()[0]
        self.db.execute(f"PRAGMA max_page_count = {pages + 16 if self.full else 2**30}")

    def fix(self):
        self.full = False
        self.spend_reserve()


class DeleteLogInMemory:
    """A `DeleteLog` with no file."""

    def __init__(self):
        self.name, self.deleted = None, []

    def id(self):
        return self.name

    def begin(self, name):
        self.name, self.deleted = name, []

    def add(self, entries):
        self.deleted += entries
        return self.name is not None

    def entries(self):
        return self.deleted


class Life:
    """One run of the process. Once it is dead, nothing that it asked for ever comes back."""

    def __init__(self, harness):
        self.harness, self.dead = harness, False
        self.waiting_clients = []

    def seconds(self):
        return self.harness.clock.seconds() - NOON

    def wall(self):
        return self.harness.clock.seconds() + self.harness.skew

    def callLater(self, delay, function, *args):
        return self.harness.clock.callLater(delay, lambda: self.dead or function(*args))

    def request(self, *args, cancels=False, **kwargs):
        return self._unless_dead(lambda: self.harness.wire.request(*args, **kwargs), cancels)

    def runWithConnection(self, func):
        return self._unless_dead(lambda: self.harness.disk.runWithConnection(lambda db: self.dead or func(db)))

    def _unless_dead(self, ask, cancels=False):
        if self.dead:
            return Deferred()
        asking = ask()
        result = Deferred(lambda _: asking.cancel() if cancels else None)
        asking.addBoth(lambda outcome: None if self.dead or result.called else result.callback(outcome))
        return result


@dataclass
class Verbatim:
    life: Life
    url: bytes

    def request(self, method, target, *rest):
        return self.life.request(method, self.url + target, *rest, cancels=True)


def count_by_length(texts, as_lines, limit):
    return succeed(sum(len(joined(texts[:n], as_lines)) <= 4 * limit for n in range(1, len(texts) + 1)))


def memory_database():
    db = sqlite3.connect(":memory:", isolation_level=None)
    _empty_queue().backup(db)
    return db


@cache
def _empty_queue():
    db = sqlite3.connect(":memory:", isolation_level=None)
    db.executescript("PRAGMA auto_vacuum = INCREMENTAL;" + "".join(file.migrations()))
    return db


class FakeModelSource:
    """With no embedder, the model is still being fetched."""

    def __init__(self, embedder=None):
        self._embedder = embedder

    async def fetch(self, name):
        return self._embedder or await Deferred()

    async def load(self, name):
        return self._embedder


class Harness:
    count_within_limit = staticmethod(count_by_length)

    def __init__(self, db=None, keys=None, seed=0, start=NOON, prepare=lambda hindsight: None, **settings):
        self._most_connections = settings.pop("most_connections", 100)
        self.embedder = settings.pop("embedder", None)
        self.clock, self.skew, self.asleep = Clock(), 0, 0
        self.clock.advance(start)
        self.hindsight = FakeHindsight(self.clock.seconds, keys)
        prepare(self.hindsight)
        self.wire = Wire(self.hindsight)
        self.disk = Disk(db or memory_database())
        file.configure(self.disk.db)
        self.settings = Settings.model_validate(
            {"hindsight_base_url": "http://hindsight", "timezone": "UTC"} | settings
        )
        self.delete_log = DeleteLogInMemory()
        self.damaged = False
        self._random = random.Random(seed)
        self.life = None
        self.restart()

    def restart(self):
        """As after `kill -9`: only what was committed is left."""
        if self.life:
            self.life.dead = True
            for tell in self.life.waiting_clients:
                tell()
        self.life = life = Life(self)
        world = World(
            monotonic=life,
            wall=life.wall,
            asleep=lambda: self.asleep,
            new_id=lambda: str(uuid.UUID(int=self._random.getrandbits(128), version=4)),
            pool=life,
            readers=life,
            reserve=self.disk,
            delete_log=self.delete_log,
            agent=life,
            proxy_agent=life,
            model_agent=lambda url: Verbatim(life, url.encode()),
            model_endpoint=lambda url: None,
            count_within_limit=lambda *args: self.count_within_limit(*args),
            embedding_models=FakeModelSource(self.embedder),
            offload=execute,
            tracer=Tracer(),
            read_settings=lambda: self.settings,
            token=TOKEN,
            most_connections=self._most_connections,
            on_damage=lambda: setattr(self, "damaged", True),
        )
        self.gate = gate = Gate(self.settings, world)
        Deferred.fromCoroutine(gate.load()).addCallback(lambda _: gate.startService())

    def back_up(self):
        self.disk.db.backup(copy := sqlite3.connect(":memory:", isolation_level=None))
        backup.mark_as_backup(copy, self.life.wall())
        return copy

    def restore(self, copy):
        self.disk.db = copy
        file.configure(copy)
        self.restart()

    @property
    def now(self):
        return self.clock.seconds()

    def run(self, seconds=0, until=lambda: False):
        end = self.now + seconds
        while not until():
            due = min((call.getTime() for call in self.clock.getDelayedCalls()), default=end + 1)
            self.clock.advance(max(min(due, end) - self.now, 0))
            if due > end:
                return False
        return True

    def sleep(self, seconds):
        return deferLater(self.clock, seconds)

    def skip_to(self, moment):
        """Pass idle hours in one step."""
        self.clock.advance(moment - self.now)

    def sleep_until(self, moment):
        """The machine is suspended, with Hindsight on it."""
        for op in self.hindsight.ops.values():
            op.due += (moment - self.now) * (op.due > self.now)
        self.asleep += moment - self.now
        self.skip_to(moment)

    def begin(self, method, path, body=None, headers=None, peer="127.0.0.1", to_model=False, server=0):
        """Send a request. The function returned gives its answer, or None while there is none."""
        data = b"" if body is None else body if isinstance(body, bytes) else json.dumps(body).encode()
        fields = {"Host": "localhost:8889", "Content-Type": "application/json", "Content-Length": len(data)}
        head = "".join(f"{name}: {value}\r\n" for name, value in (fields | (headers or {})).items())
        transport, life = StringTransport(IPv4Address("TCP", "127.0.0.1", 8889), IPv4Address("TCP", peer, 1)), self.life
        when_ready, keep = Deferred(), transport.write

        def is_arriving():
            return answer.is_streaming() and not life.dead and not transport.disconnecting

        def tell():
            self.clock.callLater(0, lambda: when_ready.called or is_arriving() or when_ready.callback(None))

        if to_model:
            transport.writeSequence = lambda pieces: (keep(b"".join(pieces)), tell())
            transport.write = lambda data: (keep(data), tell())
            life.waiting_clients.append(tell)
        site = self.gate.model_proxy.sites[self.settings.model[server].listen] if to_model else self.gate.site
        channel = site.buildProtocol(None)
        channel.makeConnection(transport)
        channel.dataReceived(f"{method} {path} HTTP/1.1\r\n{head}\r\n".encode("latin-1") + data)

        def answer():
            if not transport.value():
                return None
            channel.connectionLost(Failure(ConnectionLost()))
            head, _, content = transport.value().partition(b"\r\n\r\n")
            first, *lines = head.decode().split("\r\n")
            return Answer(int(first.split()[1]), {n.lower(): v for n, v in (x.split(": ", 1) for x in lines)}, content)

        answer.leave = lambda: channel.connectionLost(Failure(ConnectionLost()))
        answer.ready = lambda: bool(transport.value()) or life.dead
        answer.when_ready = when_ready
        answer.is_streaming = lambda: b": chunked" in transport.value() and not transport.value().endswith(LAST_CHUNK)
        return answer

    def ask(self, *args, **kwargs):
        answer = self.begin(*args, **kwargs)
        self.run(2 * HOUR, until=answer.ready)
        return answer()

    def bank(self, method, rest="", body=None, bank="b", key=None, headers=None):
        headers = ({"Authorization": key} if key else {}) | (headers or {})
        return self.ask(method, f"/v1/default/banks/{bank}{rest}", body, headers)

    def tool(self, name, arguments, bank="b", key=None):
        """Call an MCP tool. Its result is given as REST would give it, with an error as 404 or 500."""
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}}
        asked, life = self.begin("POST", f"/mcp/{bank}/", message, {"Authorization": key} if key else {}), self.life
        self.run(2 * HOUR, until=lambda: life.dead or (asked.ready() and not asked.is_streaming()))
        answer = None if asked.is_streaming() else asked()
        if not answer or answer.status != 200:
            return answer
        (message,) = re.findall(rb"\{.*\}", answer.body)  # A long wait opens a stream of events, and this is its last.
        result = json.loads(message).get("result") or {"isError": True, "content": [{"text": message.decode()}]}
        text = result["content"][0]["text"]
        error = text if result["isError"] else json.loads(text).get("error")
        return Answer(200 if error is None else 404 if "not found" in error else 500, answer.headers, text.encode())

    def document(self, method, name, body=None, **kwargs):
        return self.bank(method, f"/documents/{quote(name)}", body, **kwargs)

    def replace(self, document, text, bank="b", key=None, headers=None, envelope=None, **item):
        body = {"items": [{"content": text, "document_id": document, **item}], "async": True} | (envelope or {})
        return self.bank("POST", "/memories", body, bank, key, headers)

    def upload(self, document, text, bank="b", key=None, **entry):
        options = json.dumps({"files_metadata": [{"document_id": document, **entry}]})
        part = "--x\r\nContent-Disposition: form-data; name="
        form = f'{part}"request"\r\n\r\n{options}\r\n{part}"files"; filename="f.txt"\r\n\r\n{text}\r\n--x--\r\n'
        return self.bank(
            "POST", "/files/retain", form.encode(), bank, key, {"Content-Type": "multipart/form-data; boundary=x"}
        )

    def append(self, document, text, **kwargs):
        return self.replace(document, text, update_mode="append", **kwargs)

    def poll(self, accepted, **kwargs):
        return self.bank("GET", f"/operations/{accepted.json()['operation_id']}", **kwargs).json()

    def status_of(self, accepted, **kwargs):
        return true_status(self.poll(accepted, **kwargs))

    def admin(self, verb, **body):
        method = (
            "POST"
            if verb.partition("?")[0] in ("flush", "pause", "resume", "retry", "drop", "release", "mend", "find")
            else "GET"
        )
        return self.ask(method, f"/admin/{verb}", body, {"Authorization": f"Bearer {TOKEN}"}).json()

    def flush(self, **scope):
        self.admin("flush", **scope)
        assert self.run(48 * HOUR, until=lambda: not self.meta("flushes")), "the flush never ended"

    def meta(self, name):
        row = self.disk.db.execute("SELECT value FROM meta WHERE name = ?", (name,)).fetchone()
        return row and json.loads(row[0])

    def metric(self, name):
        page = self.ask("GET", "/metrics").body.decode()
        return next(float(line.split()[-1]) for line in page.splitlines() if line.startswith(f"hindsight_gate_{name} "))

    def set_aside(self):
        return self.admin("writes?set_aside=true&content=true")["items"]

    def text(self, document, bank="b"):
        return self.hindsight.text(bank, document)

    @property
    def sent(self):
        """The first item of each retain that reached Hindsight."""
        return [body["items"][0] for _, _, body in self.hindsight.retains]

    def on_next(self, method, ending, then):
        """Meddle once with the next request of that method whose path ends so."""

        def meddle(its_method, target, deliver):
            if its_method != method or not target.partition("?")[0].endswith(ending):
                return None
            self.wire.meddle = None
            return then(deliver)

        self.wire.meddle = meddle


def lose_reply(deliver):
    deliver()
    return fail(ConnectionLost())


def answer_with(*response):
    return lambda *_: succeed(Response(*response))
