"""The gate on the real reactor and the real adbapi pool."""

import json
import random
import time
import uuid

import pytest
import pytest_twisted
from twisted.internet import reactor
from twisted.internet.defer import Deferred, execute, gatherResults
from twisted.internet.task import deferLater

from hsgate.app import Gate, World
from hsgate.config.settings import Settings
from hsgate.drain import machine
from hsgate.queue import file, intake, meta, rows
from hsgate.queue.database import open_pool
from hsgate.queue.delete_log import DeleteLog
from hsgate.queue.folder import Folder
from hsgate.queue.intake import Arrival
from hsgate.queue.model import Caller, Scope
from hsgate.queue.parse import ParseRules, parse_retain
from hsgate.status import queries
from hsgate.telemetry.tracing import Tracer
from testkit.processes import QUICK
from tests.support.fake_hindsight import FakeHindsight
from tests.support.harness import FakeModelSource, Wire, count_by_length, memory_database


@pytest.fixture
def wire():
    return Wire(FakeHindsight(time.time))


@pytest.fixture
def new_gate(tmp_path, wire):
    folder = Folder(tmp_path)
    file.prepare(folder.queue, file.migrations())
    pool = open_pool(folder.queue)
    pool.start()

    async def make(**drain):
        settings = Settings(hindsight_base_url="http://hindsight", windows=[], timezone="UTC", drain=QUICK | drain)
        world = World(
            monotonic=reactor,
            wall=time.time,
            asleep=lambda: 0,
            model_agent=lambda url: wire,
            model_endpoint=lambda url: None,
            new_id=lambda: str(uuid.uuid4()),
            pool=pool,
            readers=pool,
            reserve=folder,
            delete_log=DeleteLog(folder.delete_log),
            agent=wire,
            proxy_agent=wire,
            count_within_limit=count_by_length,
            embedding_models=FakeModelSource(),
            offload=execute,
            tracer=Tracer(),
            read_settings=lambda: settings,
            token="token",
            most_connections=10,
            on_damage=pytest.fail,
        )
        gate = Gate(settings, world)
        await gate.load()
        return gate

    yield make
    pool.close()


def append(gate, text):
    body = json.dumps({"items": [{"content": text, "document_id": "d", "update_mode": "append"}]}).encode()
    retain = parse_retain(body, "application/json", ParseRules(64, 10, 1000), time.time(), lambda: str(uuid.uuid4()))
    return gate.database.commit_retain(Arrival(retain, "b", Caller.of([]), time.time(), time.time()))


async def drain(gate):
    gate.startService()
    await gate.drain.controls.flush(Scope())
    while (await gate.database.read(queries.counts)).writes:
        gate.drain.wake()
        await gate.drain.controls.flush(Scope())
        await deferLater(reactor, 0.02)
    await gate.stopService()


@pytest_twisted.ensureDeferred
async def test_concurrent_changes_are_all_kept_and_a_failed_one_leaves_nothing(new_gate):
    def count(db, number):
        meta.put(db, "count", meta.get(db, "count", 0) + 1)
        assert number % 3

    database = (await new_gate()).database
    await gatherResults([database.write(count, n).addErrback(lambda f: f.trap(AssertionError)) for n in range(90)])
    assert await database.read(meta.get, "count") == 60


@pytest_twisted.ensureDeferred
async def test_concurrent_retains_keep_their_order(new_gate, wire):
    gate, turns = await new_gate(), [f"turn {number}" for number in range(200)]
    await gatherResults([append(gate, turn) for turn in turns])
    await drain(gate)
    assert wire.hindsight.text("b", "d") == "\n".join(turns)


@pytest.mark.parametrize("seed", range(5))
def test_a_group_of_retains_leaves_what_they_would_one_by_one(seed):
    chance, arrivals = random.Random(seed), []
    for number in range(75):
        item = {"content": "turn " * (number + 1), "document_id": chance.choice("abcd")}
        item["update_mode"] = chance.choice(["append", "replace", "replace"])
        chosen = {"operation_id": str(uuid.UUID(int=chance.randrange(5)))} if chance.random() < 0.2 else {}
        body = json.dumps({"items": [item], "async": True} | chosen).encode()
        retain = parse_retain(body, "application/json", ParseRules(64, 10, 1000), number, lambda: str(uuid.uuid4()))
        arrivals.append(Arrival(retain, "b", Caller.of([]), number, number))

    def stored(groups):
        file.configure(db := memory_database())
        results = [accepted for group in groups for accepted in intake.store_retains(db, group, 1 << 30)]
        writes = [(row["state"], rows.load_write(db, row).texts) for row in rows.select(db, Scope(), "1")]
        documents = [tuple(row) for row in db.execute("SELECT * FROM documents")]
        return [each.result for each in results], sum(each.superseded for each in results), writes, documents

    assert stored([arrivals]) == stored([arrival] for arrival in arrivals)


@pytest.mark.parametrize("state", machine.State.__args__)
@pytest_twisted.ensureDeferred
async def test_it_stops_in_any_state_leaves_no_timer_and_goes_on_afterwards(new_gate, wire, state):
    timers, reached = set(reactor.getDelayedCalls()), Deferred()
    wire.hindsight.delay = wire.hindsight.consolidation_delay = 0.15
    gate = await new_gate(op_deadline_seconds=0.05 if state is machine.Postponing else 60)
    await append(gate, "once")
    await gate.drain.controls.flush(Scope())

    act = gate.drain._act

    async def stop_in_the_state():
        if not isinstance(gate.drain._machine.state, state):
            return await act()
        reactor.callLater(0, reached.callback, None)
        await act()  # Its first await is on the pool's thread, so the stop comes while the step is under way.
        return await Deferred()

    gate.drain._act = stop_in_the_state
    gate.startService()
    await reached
    await gate.stopService()
    made = len(wire.requests)
    await gate.database.read(queries.counts)
    assert (set(reactor.getDelayedCalls()) - timers, len(wire.requests)) == (set(), made)
    await drain(await new_gate())
    assert (wire.hindsight.text("b", "d"), len(wire.hindsight.retains)) == ("once", 1)
