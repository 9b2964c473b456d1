"""Writes that must go before a request."""

import pytest

from tests.quick.bank.steps import shown
from tests.support.harness import HOUR, NIGHT, Harness, answer_with


@pytest.mark.parametrize(
    ("rule", "write"),
    [
        ({"bank": "b*"}, {}),
        ({"tag": "now"}, {"tags": ["now"]}),
        ({"synchronous": True}, {"envelope": {"async": False}}),
    ],
)
def test_an_urgent_write_takes_its_document_at_once_and_in_order(rule, write):
    h = Harness(urgent=[rule])
    h.replace("other", "waits", bank="elsewhere")
    h.append("d", "one")
    h.append("d", "two", **write)
    h.run(5)
    assert (h.text("d"), h.metric("queue_depth")) == ("one\ntwo", 1)


def test_a_synchronous_urgent_retain_is_answered_when_applied_or_else_as_queued():
    h = Harness(urgent=[{"synchronous": True}])

    def outcome(text):
        return h.append("d", text, envelope={"async": False}).headers["x-hindsight-gate"]

    h.hindsight.delay = 30
    assert (outcome("one"), h.text("d")) == ("applied", "one")
    h.wire.down = True
    assert outcome("two") == "queued"
    h.wire.down = False
    h.admin("pause")
    assert outcome("three") == "queued"
    h.skip_to(NIGHT + HOUR)
    h.run(60)
    assert h.text("d") == "one"


def test_another_tenants_bank_of_the_same_name_is_left_to_its_window():
    h = Harness(keys={"mine", "theirs"})
    h.replace("d", "private", key="mine")

    def two_tenants(method, target, deliver):
        made = {"bank_id": "b", "created_at": h.wire.requests[-1][2].get("authorization")}
        return target.startswith("/v1/default/banks?") and answer_with(200, {"banks": [made]})()

    h.wire.meddle = two_tenants
    assert [h.bank(method, "/documents/d", key="theirs").status for method in ("GET", "DELETE")] == [404, 404]
    assert (h.sent, shown(h, "d", key="mine")) == ([], "private")


@pytest.mark.parametrize(
    ("obstacle", "said"),
    [("paused", b"paused"), ("outage", b"failing"), ("failure", b"have failed"), ("slow", b"longer")],
)
def test_an_export_is_refused_and_not_forwarded_if_the_writes_cannot_go(obstacle, said):
    h = Harness(proxy_timeout_seconds=100)
    h.replace("d", "POISON")
    h.replace("e", "POISON")
    h.hindsight.fail_on = {"outage": " ", "failure": "POISON"}.get(obstacle)
    h.hindsight.delay = 500 if obstacle == "slow" else 0
    h.admin("pause" if obstacle == "paused" else "resume")
    answer = h.bank("POST", "/transfer/export")
    assert (answer.status, b"2 queued write" in answer.body, said in answer.body) == (503, True, True)
    assert not [target for _, target, _ in h.wire.requests if "export" in target]


def test_writes_are_due_only_while_a_request_waits_for_them(h):
    h.hindsight.delay = 10
    for name in "abc":
        h.replace(name, "text")
    cloning = h.begin("POST", "/v1/default/banks/b/clone?target_bank_id=c")
    h.run(5)
    cloning.leave()
    h.run(100)
    assert len(h.sent) == 1
