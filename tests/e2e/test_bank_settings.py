"""A bank's settings count when a retain arrives."""

import re
from datetime import datetime
from zoneinfo import ZoneInfo

from testkit.bank import SECRET, Bank, defense, prose
from testkit.processes import QUICK
from tests.e2e.conftest import both_releases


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


@both_releases
def test_a_bank_that_keeps_no_text_refuses_an_append_from_the_moment_it_is_set(gate, bank):
    bank.submit("d", "text")
    bank.configure(store_document_text=False)
    assert bank.retain({"content": "text", "document_id": "d", "update_mode": "append"}).status_code == 400
    assert gate.metric("queue_writes") == 1


@both_releases
def test_a_secret_is_never_shown_as_it_was_sent(gate, bank):
    bank.configure(memory_defense=defense("redact"))
    bank.submit("d", f"the key is {SECRET}")
    assert (bank.ids(), gate.metric("queue_writes")) == ({"d"}, 1)
    gate.admin("pause")
    refused = bank.document("GET", "d")
    assert (refused.status_code, "1 queued write" in refused.text, SECRET in refused.text) == (503, True, False)
    gate.admin("resume")
    assert bank.call("GET", "/documents", params={"q": SECRET}).json()["total"] == 0
    assert bank.text("d") == "the key is [REDACTED:aws_access_key]"


@both_releases
def test_a_redacted_append_that_fails_halfway_is_repaired(server, gate, bank):
    bank.configure(memory_defense=defense("redact"))
    bank.append("d", "earlier")
    gate.drain()
    gate.configure(drain=QUICK)
    gate.reload()
    server.control(fail_on="HALFWAY")
    bank.append("d", text := f"{SECRET}\n{prose(46_000, 2)}\nHALFWAY\n{prose(7000, 3)}")
    gate.flush()
    server.control(fail_on=None)
    gate.drain()
    expected = f"earlier\n{text}".replace(SECRET, "[REDACTED:aws_access_key]")
    assert (bank.on(server).text("d"), gate.metric("queue_dead")) == (expected, 0)


@both_releases
def test_a_bank_that_blocks_secrets_answers_as_it_would_directly(server, gate, bank):
    def send(text):
        return bank.retain({"content": text, "document_id": "d"}, **{"async": False})

    bank.configure(memory_defense=defense("block"))
    assert send("Alice keeps bees").headers["x-hindsight-gate"] == "queued"
    secrets = (SECRET, "my number is 078-05-1120", "4111 1111 1111 1111", "mysql://u:p@h", "xoxb-abcdefghij")
    assert [send(secret).status_code for secret in secrets] == [422] * len(secrets)
    blocked = bank.submit("d", SECRET)
    assert (bank.text("d"), bank.operation(blocked)["status"]) == ("Alice keeps bees", "failed")
