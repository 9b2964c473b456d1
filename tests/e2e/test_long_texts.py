"""Every marked sentence of a long document becomes one fact, for as many model calls as it takes directly."""

import json
from collections import Counter

import pytest

from testkit.bank import Bank, prose
from testkit.model import MARKED
from testkit.processes import QUICK, GateProcess
from tests.e2e.conftest import each_release

TURNS = [f"Mark-{number} is so. {prose(2500 if number else 0, number)}".strip() for number in range(31)]
WHOLE = "\n".join(TURNS)
EVERY_FACT_ONCE = Counter(MARKED.findall(WHOLE))


@pytest.fixture(autouse=True)
def by_marks(server):
    server.control(by_marks=True)


def facts(bank):
    return Counter(MARKED.search(fact["text"])[0] for fact in bank.facts("d") if fact["fact_type"] == "world")


@each_release
@pytest.mark.parametrize("mode", ["append", "replace"])
def test_a_short_note_that_grows_long_gets_every_fact_from_one_extraction(server, gate, bank, mode):
    direct = Bank(server.http)
    direct.outcome(direct.submit("d", WHOLE))
    calls_directly = len(server.calls("extraction"))
    direct.settle()
    bank.submit("d", TURNS[0])
    gate.drain()
    server.control(reset=True)
    if mode == "append":
        bank.append("d", "\n".join(TURNS[1:]))
    for number in range(2, 32) if mode == "replace" else ():
        bank.submit("d", "\n".join(TURNS[:number]))
    gate.drain()
    assert (bank.on(server).text("d"), facts(bank)) == (WHOLE, EVERY_FACT_ONCE)
    assert len(server.calls("extraction")) == calls_directly


@each_release
def test_a_gap_that_is_not_foreseen_is_mended(server, gate, bank):
    """With a new size of chunk, a long stored text shares none with its successor."""
    bank.submit("d", "\n".join(TURNS[:28]))
    gate.drain()
    bank.configure(retain_chunk_size=6000)
    bank.submit("d", WHOLE)
    gate.drain()
    assert (bank.on(server).text("d"), facts(bank).keys()) == (WHOLE, EVERY_FACT_ONCE.keys())


@pytest.mark.parametrize("way", ["upload", "several items"])
def test_a_long_write_that_cannot_be_repaired_loses_no_fact(server, gate, bank, way):
    bank.submit("d", TURNS[0])
    gate.drain()
    if way == "upload":
        bank.upload(WHOLE.encode(), document_id="d").raise_for_status()
    else:
        halves = ("\n".join(TURNS[:20]), "\n".join(TURNS[20:]))
        bank.retain(*({"content": half, "document_id": "d"} for half in halves), **{"async": False}).raise_for_status()
    gate.drain()
    assert (bank.on(server).text("d"), facts(bank).keys()) == (WHOLE, EVERY_FACT_ONCE.keys())


def test_each_speakers_append_is_extracted_under_that_speakers_name(server, gate, bank):
    for name, said in (("Ida", "Mark-1 I am allergic to nuts."), ("Tom", "Mark-2 I row.")):
        bank.append("d", said, metadata={"user_name": name})
    gate.drain()
    prompts = [call["tail"] for call in server.calls("extraction")]
    assert [("user_name: Ida" in prompt, MARKED.findall(prompt)) for prompt in prompts] == [
        (True, ["Mark-1"]),
        (False, ["Mark-2"]),
    ]


def test_check_finds_what_an_earlier_release_has_lost_and_mends_it(locked_server, tmp_path):
    server = locked_server
    server.control(by_marks=True)
    direct, other = Bank(server.http, key="right-key"), Bank(server.http, key="right-key")
    item = {"tags": ["t"], "metadata": {"user_name": "Ida"}, "context": "a chat", "timestamp": "2024-01-15T10:30:00Z"}
    for text in (TURNS[0], WHOLE):
        direct.outcome(direct.submit("d", text, **item))
    other.outcome(other.submit("whole", json.dumps([{"said": f"é {turn}"} for turn in TURNS])))
    before = direct.document("GET", "d").json()
    assert len(facts(direct)) < len(TURNS)

    with GateProcess(tmp_path, server.url, drain=QUICK) as gate:
        refused = gate.cli("check", "--documents")
        assert (refused.returncode, "HINDSIGHT_API_KEY" in refused.stderr) == (1, True), refused
        gate.env["HINDSIGHT_API_KEY"] = "right-key"
        found = gate.cli("check", "--documents")
        assert (found.returncode, gate.metric("queue_writes")) == (1, 0), found
        assert f"{direct.name}/d has text from which no fact is stored." in found.stdout
        assert other.name not in found.stdout
        mended = gate.cli("check", "--documents", "--mend", "--json")
        assert {"bank": direct.name, "document": "d", "finding": "mending"} in json.loads(mended.stdout)["documents"]
        assert (mended.returncode, len(facts(direct)) < len(TURNS)) == (0, True)  # It waits for a window.
        gate.drain()
        assert gate.cli("check", "--documents").returncode == 0
    server.control(by_marks=False)
    after, kept = direct.document("GET", "d").json(), ("original_text", "tags", "document_metadata")
    assert (facts(direct), [after[key] for key in kept]) == (EVERY_FACT_ONCE, [before[key] for key in kept])
    assert {(fact["context"], fact["mentioned_at"][:16]) for fact in direct.facts("d")} == {
        ("a chat", "2024-01-15T10:30")
    }
