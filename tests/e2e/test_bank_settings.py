"""A bank's settings count when a retain arrives."""

import re
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from hsgate.hindsight.capabilities import Capabilities
from testkit.bank import SECRET, Bank, defense, prose
from testkit.mcp import Mcp
from testkit.processes import QUICK, wait_for
from tests.e2e.conftest import each_release


def test_a_write_is_dated_in_the_banks_zone(server, gate, bank):
    def date_told():
        return re.findall(r"Event Date: .*", server.calls("extraction")[-1]["tail"])

    zone, direct = ZoneInfo("Pacific/Kiritimati"), Bank(server.http)
    for each in (bank, direct):
        each.configure(default_timezone=zone.key)
    bank.submit("d", "tomorrow at 9")
    gate.drain()
    through, stamp = date_told(), bank.on(server).document("GET", "d").json()["retain_params"]["event_date"]
    direct.outcome(
        direct.submit("d", "tomorrow at 9", timestamp=datetime.fromisoformat(stamp).astimezone(zone).isoformat())
    )
    assert through == date_told() != []
    assert stamp.endswith("+14:00")


@each_release
def test_a_bank_that_keeps_no_text_refuses_an_append_from_the_moment_it_is_set(gate, bank):
    bank.submit("d", "text")
    bank.configure(store_document_text=False)
    assert bank.retain({"content": "text", "document_id": "d", "update_mode": "append"}).status_code == 400


@each_release
def test_a_secret_is_never_shown_as_it_was_sent(server, gate, bank):
    bank.configure(memory_defense=defense("redact"))
    bank.submit("d", f"the key is {SECRET}")
    found = bank.call("GET", "/documents", params={"q": SECRET})
    searches_text = Capabilities.of(server.http.get("/version").json()).searches_text
    assert (found.json()["total"], "x-hindsight-gate-omitted" in found.headers) == (0, searches_text)
    assert (bank.ids(), gate.metric("queue_writes")) == ({"d"}, 1)
    gate.admin("pause")
    refused = bank.document("GET", "d")
    assert (refused.status_code, "1 queued write" in refused.text, SECRET in refused.text) == (503, True, False)
    gate.admin("resume")
    assert bank.text("d") == "the key is [REDACTED:aws_access_key]"


@each_release
def test_a_redacted_append_that_fails_halfway_is_repaired(server, gate, bank):
    bank.configure(memory_defense=defense("redact"))
    bank.append("d", "earlier")
    gate.drain()
    gate.reload(drain=QUICK)
    server.control(fail_on="HALFWAY")
    bank.append("d", text := f"{SECRET}\n{prose(46_000, 2)}\nHALFWAY\n{prose(7000, 3)}")
    gate.flush()
    server.control(fail_on=None)
    gate.drain()
    expected = f"earlier\n{text}".replace(SECRET, "[REDACTED:aws_access_key]")
    assert (bank.on(server).text("d"), gate.metric("queue_dead")) == (expected, 0)


@each_release
def test_a_bank_that_blocks_secrets_answers_as_it_would_directly(server, gate, bank):
    def send(text):
        return bank.retain({"content": text, "document_id": "d"}, **{"async": False})

    bank.configure(memory_defense=defense("block"))
    assert send("Alice keeps bees").headers["x-hindsight-gate"] == "queued"
    secrets = (SECRET, "my number is 078-05-1120", "4111 1111 1111 1111", "mysql://u:p@h", "xoxb-abcdefghij")
    assert [send(secret).status_code for secret in secrets] == [422] * len(secrets)
    blocked = bank.submit("d", SECRET)
    assert (bank.text("d"), bank.status_of(blocked)) == ("Alice keeps bees", "failed")


def recalled(bank, query):
    results = bank.call("POST", "/memories/recall", json={"query": query}).json()["results"]
    return [each["text"][len("YYYY-MM-DD ") * ("queued" in each) :] for each in results]


@each_release
@pytest.mark.parametrize("as_default", [False, True], ids=["the item's strategy", "the default strategy"])
def test_a_strategys_protections_hold_for_its_own_items(server, gate, bank, as_default):
    strategies = {"careful": {"memory_defense": defense("redact")}, "strict": {"memory_defense": defense("block")}}
    bank.configure(retain_strategies=strategies | {"open": {"retain_mission": "all"}})
    if as_default:
        bank.configure(retain_default_strategy="careful")
    bank.submit("secret", f"the zeppelin key is {SECRET}", **({} if as_default else {"strategy": "careful"}))
    bank.submit("plain", "the zeppelin is blue", strategy="open")
    assert recalled(bank, "zeppelin") == ["the zeppelin is blue"]
    assert (bank.text("plain"), server.calls("extraction")) == ("the zeppelin is blue", [])
    assert bank.text("secret") == "the zeppelin key is [REDACTED:aws_access_key]"
    assert gate.metric("queue_writes") == 1
    assert bank.retain({"content": SECRET, "strategy": "strict"}, **{"async": False}).status_code == 422


@each_release
def test_text_that_the_bank_does_not_keep_is_never_shown(server, gate, bank):
    def seen():
        found = bank.call("GET", "/documents", params={"q": "zeppelin"}).json()["total"]
        (row,) = bank.call("GET", "/documents").json()["items"]
        return bank.document("GET", "d").json()["original_text"], found, row["text_length"], row["content_hash"]

    bank.configure(store_document_text=False)
    bank.submit("d", "the zeppelin is blue")
    queued = seen()
    assert (queued[:2], recalled(bank, "zeppelin"), server.calls("extraction")) == ((None, 0), [], [])
    gate.drain()
    assert seen() == queued


@each_release
def test_a_redacted_text_that_is_not_kept_stays_deleted(server, gate, bank):
    bank.configure(store_document_text=False, memory_defense=defense("redact"))
    server.control(delay=1.5)
    bank.submit("d", f"the key is {SECRET}")
    gate.admin("flush")
    wait_for(lambda: server.calls("extraction"))
    assert bank.document("DELETE", "d").status_code == 200
    gate.drain()
    bank.on(server).settle()
    assert bank.on(server).ids() == set()


OFF = {"enabled": False}
CHANGES = {
    "reset": lambda bank: bank.call("DELETE", "/config").raise_for_status(),
    "patch": lambda bank: bank.configure(memory_defense=OFF),
    "null": lambda bank: bank.configure(memory_defense=None),
    "variable's name": lambda bank: bank.configure(HINDSIGHT_API_MEMORY_DEFENSE=OFF),
    "strategy": lambda bank: bank.configure(
        retain_strategies={"open": {"memory_defense": OFF}}, retain_default_strategy="open"
    ),
    "template": lambda bank: bank.call(
        "POST", "/import", json={"version": "1", "bank": {"memory_defense": OFF}}
    ).raise_for_status(),
    "tool": lambda bank: Mcp(bank)("update_bank", config_updates={"memory_defense": OFF}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_protections_comes_after_the_writes_before_it(server, gate, bank, change):
    bank.configure(memory_defense=defense("redact"))
    bank.submit("before", SECRET)
    CHANGES[change](bank)
    bank.submit("after", SECRET)
    gate.drain()
    assert [bank.on(server).text(name) for name in ("before", "after")] == ["[REDACTED:aws_access_key]", SECRET]


@each_release
def test_a_retry_stores_no_secret_after_the_protections_have_gone(server, gate, bank):
    gate.reload(drain=QUICK | {"max_attempts": 1})
    bank.configure(memory_defense=defense("redact"))
    server.control(fail_on="POISON")
    bank.submit("d", f"POISON {SECRET}")
    gate.drain()
    server.control(fail_on=None)
    bank.call("DELETE", "/config").raise_for_status()
    gate.cli("retry", check=True)
    gate.drain()
    assert (bank.on(server).text("d"), "protections" in gate.cli("list", "--set-aside").stdout) == (None, True)
    gate.cli("retry", "--unprotected", check=True)
    gate.drain()
    assert bank.on(server).text("d") == f"POISON {SECRET}"


@each_release
@pytest.mark.parametrize("stricter", [{"store_document_text": False}, {"memory_defense": defense("block")}])
def test_a_write_is_not_refused_by_a_later_setting(server, gate, bank, stricter):
    bank.append("d", SECRET)
    bank.configure(**stricter)
    assert (bank.on(server).text("d"), gate.metric("queue_writes"), gate.metric("queue_dead")) == (SECRET, 0, 0)


def test_settings_that_leave_the_protections_as_they_are_set_nothing_off(server, gate, bank):
    settings = {"memory_defense": defense("redact"), "store_document_text": True}
    bank.configure(**settings)
    bank.submit("d", "text")
    bank.configure(**settings, retain_mission="Keep facts.", retain_strategies={"short": {"retain_chunk_size": 900}})
    bank.configure(retain_strategies=None, retain_default_strategy=None)
    bank.call("POST", "/import", json={"version": "1", "bank": {"memory_defense": None}}).raise_for_status()
    bank.call("PUT", json={}).raise_for_status()
    Mcp(bank)("update_bank", config_updates=settings)
    assert (gate.metric("queue_writes"), server.calls("extraction")) == (1, [])
