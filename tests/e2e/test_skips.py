"""Hindsight skips a retain whose document is patched in its first milliseconds, and reports it as completed."""

import pytest

from testkit.bank import SECRET, Bank, defense
from testkit.rig import OLDEST
from tests.e2e.conftest import each_release, impatient

DATED = {"document_id": "d", "timestamp": "2024-01-15T10:30:00Z"}
CHANGES = {
    "replace": lambda bank: bank.retain(DATED | {"content": "two"}),
    "append": lambda bank: bank.retain(DATED | {"content": "two", "update_mode": "append"}),
    "metadata": lambda bank: bank.retain(DATED | {"content": "one", "metadata": {"k": "v"}}),
    "upload": lambda bank: bank.upload(b"two", document_id="d"),
    "batch": lambda bank: bank.retain(DATED | {"content": "two"}, {"content": "other", "document_id": "e"}),
    "same id": lambda bank: bank.retain(DATED | {"content": "two"}, DATED | {"content": "three"}, **{"async": False}),
}


def shown(bank):
    document = bank.document("GET", "d").json()
    return document["original_text"], document["document_metadata"], bank.text("e")


@each_release
@pytest.mark.parametrize("change", CHANGES)
@impatient
def test_a_skipped_write_is_kept_until_it_is_stored(server, gate, bank, change):
    if (change, server.version == OLDEST) in (("same id", True), ("append", False)):
        pytest.skip("This release reports a failure instead.")
    direct = Bank(server.http)
    for each in (bank, direct):
        each.retain(DATED | {"content": "one"}, **{"async": False}).raise_for_status()
    gate.drain()
    server.postdate(bank.name, "d", 600)
    for each in (bank, direct):
        CHANGES[change](each).raise_for_status()
    gate.drain()
    if change != "upload":  # Hindsight dates the document anew as it files an upload, so the second try is stored.
        (kept,) = gate.admin("writes?set_aside=true")["items"]
        assert (kept["document"], kept["attempts"], "the document did not change" in kept["error"]) == ("d", 3, True)
        server.postdate(bank.name, "d", -600)
        gate.admin("retry", bank=bank.name)
        gate.drain()
    direct.settle()
    assert shown(bank.on(server)) == shown(direct)
    assert gate.metric("drain_failed_total")


@each_release
@pytest.mark.parametrize("way", ["append", "replace", "upload"])
@impatient
def test_a_patch_during_the_operation_loses_no_write(server, gate, bank, way):
    bank.submit("d", expected := "turn")
    gate.drain()
    for number in range(8):
        text = f"turn {number}"
        if way == "upload":
            bank.upload(text.encode(), document_id="d").raise_for_status()
        else:
            bank.submit("d", text, update_mode=way)
        expected = f"{expected}\n{text}" if way == "append" else text
        gate.admin("flush")
        for _ in range(25):
            bank.document("PATCH", "d", json={"tags": [text]}).raise_for_status()
        gate.drain()
        stored = bank.on(server).document("GET", "d").json()
        assert (stored["original_text"], stored["tags"]) == (expected, [text])


STAMPS = ["2024-01-15T10:30:00.5-08:00", "2024-01-15T10:30:00", "2024-01-15", "unset"]
REPEATED = [
    *({"timestamp": stamp} for stamp in STAMPS),
    *({"content": text} for text in ("a\x01b\r\n", " padded ", "\x01", "nothing to say", '[{"a":"é"}]', SECRET)),
    *({"metadata": metadata} for metadata in ({}, {"k": ""}, {"k": "a\x01b"}, {"k": SECRET}, {"k": None})),
    {"content": "[]", "update_mode": "append"},
    {"content": [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]},
]


@each_release
@pytest.mark.parametrize(
    "settings", [{}, {"memory_defense": defense("redact")}, {"store_document_text": False}], ids=str
)
@impatient
def test_a_write_that_repeats_what_is_there_is_not_taken_for_a_skipped_one(server, gate, bank, settings):
    bank.configure(**settings | ({} if server.version == OLDEST else {"default_timezone": "Asia/Tokyo"}))
    for _ in range(2):
        for number, item in enumerate(REPEATED):
            bank.retain(DATED | {"document_id": f"d{number}", "content": "text"} | item)
        for stamp in STAMPS:
            bank.upload(b"file", document_id=stamp, timestamp=stamp, metadata={"k": "v"}).raise_for_status()
        bank.retain(*(DATED | {"content": text, "metadata": {"k": text}} for text in ("a", "b")), **{"async": False})
        gate.drain()
    assert len(bank.on(server).ids()) >= len(REPEATED)
    assert (gate.admin("writes?set_aside=true")["items"], gate.metric("drain_failed_total")) == ([], 0)
