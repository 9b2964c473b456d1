"""For its own writes, a caller sees the bank as if the queue had drained."""

import pytest
from twisted.internet.task import deferLater

from hsgate.config.settings import Settings
from hsgate.queue.text import digest
from tests.support.harness import HOUR, NIGHT, Harness, answer_with


def shown(h, name, **kwargs):
    return h.document("GET", name, **kwargs).json().get("original_text")


def listed(h, query=""):
    page = h.bank("GET", f"/documents?{query}").json()
    return [row["id"] for row in page["items"]], page["total"]


def start(h, delay=100):
    h.hindsight.delay = delay
    h.admin("flush")
    h.run(2)


def test_read_add_replace_keeps_every_turn(h):
    for turn in ("one", "two", "three"):
        h.replace("d", f"{shown(h, 'd') or ''}{turn} ")
    h.flush()
    assert h.text("d") == "one two three "


def test_a_read_is_right_before_during_and_after_an_operation():
    h = Harness(drain={"op_poll_interval_seconds": 50})
    h.append("d", "one")
    start(h, delay=10)
    h.append("d", "two", tags=["t"])
    for _ in range(12):
        document = h.document("GET", "d").json()
        assert (document["original_text"], document["tags"]) == ("one\ntwo", ["t"])
        h.run(10)
    assert h.metric("queue_depth") == 0


@pytest.mark.parametrize("in_flight", [False, True])
@pytest.mark.parametrize("path", ["/documents/Vault/My%20note.md", "/documents/Vault%2FMy%20note.md", "/memories", ""])
def test_what_is_deleted_never_comes_back(h, path, in_flight):
    accepted = h.append("Vault/My note.md", "old")
    if in_flight:
        start(h)
    assert h.bank("DELETE", path).status == 200
    assert (shown(h, "Vault/My note.md"), h.poll(accepted)["status"]) == (None, "cancelled" if path else "not_found")
    h.append("Vault/My note.md", "new")
    assert shown(h, "Vault/My note.md") == "new"
    h.run(200)
    h.flush()
    assert (h.text("Vault/My note.md"), h.metric("queue_depth")) == ("new", 0)


def test_a_batch_with_no_ids_that_is_cleared_in_flight_is_deleted_when_it_lands(h):
    h.bank("POST", "/memories", {"items": [{"content": "one"}, {"content": "two"}]})
    start(h)
    h.bank("DELETE", "/memories")
    h.run(200)
    assert (h.hindsight.banks["b"], h.metric("queue_depth")) == ({}, 0)


def test_clearing_a_bank_takes_set_aside_writes_but_clearing_a_type_only_comes_after_the_queue():
    h = Harness(drain={"max_attempts": 1})
    h.hindsight.fail_on = "POISON"
    h.replace("bad", "POISON")
    h.flush()
    h.replace("d", "text")
    h.bank("DELETE", "/memories?type=world")
    assert (h.metric("queue_dead"), h.metric("queue_depth"), h.text("d")) == (1, 0, "text")
    h.bank("DELETE", "/memories")
    assert (h.metric("queue_dead"), h.metric("queue_depth")) == (0, 0)


def test_a_delete_by_alias_reaches_the_queue(h):
    h.hindsight.aliases["nick"] = "b"
    h.replace("d", "text")
    assert (h.document("DELETE", "d", bank="nick").status, h.metric("queue_depth")) == (200, 0)


def test_a_bank_deleted_in_mid_operation_is_not_made_again_by_the_gate(h):
    h.replace("d", "text")
    start(h)
    h.bank("DELETE")
    h.run(60)
    assert h.bank("GET", "/documents").status == 404


def test_what_lands_after_its_bank_was_deleted_goes_again_without_waiting_for_a_window(h):
    h.replace("d", "text")
    start(h, delay=600)
    h.bank("DELETE")
    h.admin("pause")
    h.run(700)
    assert (h.text("d"), h.metric("queue_depth")) == (None, 0)


def test_the_bank_is_made_again_after_it_was_deleted(h):
    h.replace("d", "text")
    h.bank("DELETE")
    h.replace("d", "text")
    assert h.bank("POST", "/memories/recall", {"query": "q"}).status == 200


@pytest.mark.parametrize("in_flight", [False, True])
def test_a_patch_is_not_undone(h, in_flight):
    h.replace("d", "text", tags=["old"], envelope={"document_tags": ["older"]})
    if in_flight:
        start(h)
    assert h.document("PATCH", "d", {}).status == 422
    assert h.document("PATCH", "d", {"tags": ["new"]}).json() == {"success": True}
    assert listed(h, "tags=new") == (["d"], 1)
    h.flush()
    assert h.hindsight.banks["b"]["d"]["tags"] == ["new"]


def test_a_poll_follows_the_write_that_carried_it(h):
    accepted = [h.append("d", "one"), h.replace("d", "two"), h.replace("d", "three"), h.append("d", "four")]
    assert {(p["status"], p["next_retry_at"]) for p in map(h.poll, accepted)} == {
        ("pending", "2026-06-02T01:00:00+00:00")
    }
    assert h.bank("GET", "/stats").json()["pending_operations"] == 2
    h.flush()
    assert {h.poll(answer)["status"] for answer in accepted} == {"completed"}


def test_by_default_a_poller_goes_on_but_still_learns_of_a_failure():
    h = Harness(report_queued_as_completed=Settings().report_queued_as_completed, drain={"max_attempts": 1})
    h.hindsight.fail_on = "POISON"
    accepted = [h.replace("d", "text"), h.replace("e", "POISON")]
    assert [(p["status"], p["result_metadata"]["queued"]) for p in map(h.poll, accepted)] == [("completed", True)] * 2
    assert h.bank("GET", "/stats").json()["pending_operations"] == 0
    h.flush()
    polled = [(p["status"], "queued" in p["result_metadata"]) for p in map(h.poll, accepted)]
    assert polled == [("completed", False), ("failed", False)]


def test_a_cancel_removes_the_write_or_says_that_it_cannot(h):
    def cancel(accepted):
        return h.bank("DELETE", f"/operations/{accepted.json()['operation_id']}").status

    one, two, _ = (h.append("d", text) for text in ("one", "two", "three"))
    superseded, superseding = h.replace("e", "old"), h.replace("e", "new")
    assert [cancel(two), cancel(two), cancel(superseding)] == [200, 409, 200]
    start(h)
    assert cancel(one) == 409
    h.flush()
    assert (h.text("d"), h.poll(two)["status"]) == ("one\nthree", "cancelled")
    assert (h.text("e"), h.poll(superseded)["status"]) == ("old", "completed")


def test_a_listing_has_filters_paging_and_total_right(h):
    for number in range(300):
        h.hindsight.start(
            "b", "batch_retain", 0, {"items": [{"content": "old", "document_id": f"s{number}", "tags": ["t"]}]}
        )
    h.append("s0", "needle", tags=["t"])
    h.replace("s299", "retagged", tags=["u"])
    h.replace("new", "needle", tags=["t"])
    assert listed(h, "limit=4") == (["new", "s299", "s0", "s298"], 301)
    assert listed(h, "tags=t&limit=2&offset=1") == (["s0", "s298"], 300)
    assert listed(h, "tags=t&offset=298") == (["s2", "s1"], 300)
    assert listed(h, "tags=u") == (["s299"], 1)
    assert listed(h, "q=NEEDLE") == (["new", "s0"], 2)
    assert listed(h, "limit=0") == ([], 301)


@pytest.mark.parametrize("requests_before", range(4))
def test_a_listing_is_right_whenever_the_operation_in_flight_lands(h, requests_before):
    for name in "abc":
        h.replace(name, "text")
    h.flush()
    h.replace("new", "text")
    start(h)
    countdown = iter(range(requests_before, -99, -1))

    def land(*_):
        if next(countdown) == 0:
            h.hindsight.ops[h.hindsight.retains[-1][2]["operation_id"]].due = h.now

    h.wire.meddle = land
    assert listed(h, "limit=2") == (["new", "c"], 4)


def test_a_caller_sees_and_removes_only_its_own_and_only_if_hindsight_agrees():
    h = Harness(keys={"mine", "theirs"})
    accepted = h.replace("d", "private", key="mine")
    h.admin("pause")
    assert h.poll(accepted, key="theirs")["status"] == "not_found"
    for method, route in (("GET", "/documents/d"), ("GET", "/documents"), ("DELETE", "/memories")):
        answer = h.bank(method, route, key="theirs")
        assert (answer.status, b"private" in answer.body, h.bank(method, route, key="wrong").status) == (
            503,
            False,
            401,
        )
    h.hindsight.keys = set()
    assert {h.document(method, "d", key="mine").status for method in ("GET", "DELETE")} == {401}
    h.wire.down = True
    assert {h.document(method, "d", key="mine").status for method in ("GET", "DELETE")} == {502}
    assert h.metric("queue_depth") == 1


def test_with_nothing_queued_the_database_is_not_read(h):
    h.replace("d", "text")
    h.flush()
    h.replace("d", "text", bank="elsewhere")
    uses = h.disk.uses
    for method, rest in (("GET", "/documents/d"), ("GET", "/documents"), ("GET", "/stats"), ("DELETE", "/documents/d")):
        assert h.bank(method, rest).status == 200
    assert h.ask("GET", "/healthz").status == 200
    assert h.disk.uses == uses


def test_version_outlives_hindsight_and_a_restart(h):
    good = h.ask("GET", "/version").json()
    h.wire.down = True
    h.restart()
    assert h.ask("GET", "/version").json() == good


def test_a_replace_after_a_failed_read_is_refused(h):
    h.wire.down = True
    assert h.document("GET", "d").status == 502
    assert [h.replace("d", "x").status, h.append("d", "x").status, h.replace("e", "x").status] == [503, 200, 200]
    h.wire.down = False
    h.document("GET", "d")
    assert h.replace("d", "x").status == 200


def test_a_batch_that_shares_an_id_stays_whole_and_synchronous(h):
    items = [{"content": text, "document_id": "d", "tags": [text]} for text in ("one", "two")]
    h.bank("POST", "/memories", {"items": items})
    h.flush()
    ((_, _, body),) = h.hindsight.retains
    assert (body["async"], [item["tags"] for item in body["items"]]) == (False, [["one"], ["two"]])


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


@pytest.mark.parametrize("query", ["", "q=needle", "tags=t&q=needle", "time_field=created_at&start_date=2020-01-01"])
@pytest.mark.parametrize("mode", ["append", "replace"])
def test_a_listing_takes_a_few_calls_however_much_is_queued(h, query, mode):
    items = [{"content": "stored", "document_id": f"d{number}"} for number in range(0, 300, 2)]
    h.hindsight.start("b", "batch_retain", 0, {"items": items})
    for number in range(300):
        h.replace(f"d{number}", "needle", tags=["t"], update_mode=mode)
    before = len(h.wire.requests)
    page = h.bank("GET", f"/documents?{query}").json()
    assert (page["total"], len(page["items"])) == (300, 100)
    assert len(h.wire.requests) - before <= 12
    lengths = {row["id"]: row["text_length"] for row in page["items"]}
    assert lengths == {name: len(shown(h, name)) for name in lengths}


def test_a_listing_holds_up_nothing_and_ends_when_its_client_leaves(h):
    for number in range(20):
        h.replace(f"d{number}", "text")
    h.wire.meddle = lambda method, target, deliver: "/documents?" in target and deferLater(h.clock, 20, deliver)
    listing, began = h.begin("GET", "/v1/default/banks/b/documents?q=text"), h.now
    assert h.document("DELETE", "d0").status == 200
    h.flush(bank="b", document="d1")
    assert h.now - began < 5
    listing.leave()
    h.run(60)
    assert sum("/documents?" in target for _, target, _ in h.wire.requests) == 1


@pytest.mark.parametrize("route", ["/documents/d", "/documents"])
def test_a_slow_read_is_right_though_the_drain_overtakes_it(h, route):
    h.append("d", "one")
    h.append("d", "two", context="its own operation")

    def late(deliver):
        reply = deliver()
        return deferLater(h.clock, 20, lambda: reply)

    h.on_next("GET", route, late)
    reading = h.begin("GET", f"/v1/default/banks/b{route}")
    h.flush()
    h.run(30)
    answer = reading().json()
    assert answer.get("items", [answer])[0]["content_hash"] == digest("one\ntwo")


@pytest.mark.parametrize("path", ["/documents/d", "/memories", ""])
def test_a_deleted_document_is_not_seen_between_its_landing_and_the_next_poll(path):
    for method, route, body, sees in (
        ("PATCH", "/documents/d", {"tags": ["t"]}, lambda answer: answer.status != 404),
        ("DELETE", "/documents/d", None, lambda answer: answer.status != 404),
        ("GET", "/documents", None, lambda answer: answer.json()["total"]),
        ("POST", "/memories/recall", {"query": "unwanted"}, lambda answer: b"unwanted" in answer.body),
    ):
        h = Harness(drain={"op_poll_interval_seconds": 500})
        h.replace("d", "unwanted")
        start(h, delay=10)
        h.bank("DELETE", path)
        h.run(20)
        assert h.text("d") == "unwanted"
        assert not sees(h.bank(method, route, body))


def test_a_deletion_that_is_cut_short_is_finished_at_the_next_start(h):
    h.bank("POST", "/memories", {"items": [{"content": "text", "document_id": str(n)} for n in range(500)]})
    h.disk.after = lambda: (
        h.disk.db.execute("SELECT count(*) < 500 FROM writes").fetchone()[0] and setattr(h.life, "dead", True)
    )
    assert h.bank("DELETE") is None
    assert h.disk.db.execute("SELECT count(*) FROM writes").fetchone()[0] > 200
    h.disk.after = lambda: None
    h.restart()
    assert h.metric("queue_writes") == 0


def test_another_tenants_bank_of_the_same_name_is_left_to_its_window():
    h = Harness(keys={"mine", "theirs"})
    h.replace("d", "private", key="mine")

    def two_tenants(method, target, deliver):
        made = {"bank_id": "b", "created_at": h.wire.requests[-1][2].get("authorization")}
        return target.startswith("/v1/default/banks?") and answer_with(200, {"banks": [made]})()

    h.wire.meddle = two_tenants
    assert [h.bank(method, "/documents/d", key="theirs").status for method in ("GET", "DELETE")] == [404, 404]
    assert (h.sent, shown(h, "d", key="mine")) == ([], "private")


def test_a_delete_reaches_a_write_that_was_accepted_under_an_alias_in_an_outage(h):
    h.hindsight.aliases["nick"] = "b"
    h.wire.down = True
    h.replace("d", "text", bank="nick")
    h.wire.down = False
    assert (h.document("DELETE", "d").status, h.metric("queue_depth")) == (200, 0)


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


def test_it_takes_no_request_before_it_has_asked_whether_callers_differ(h):
    h.disk.db.execute("DELETE FROM meta WHERE name = 'needs_key'")
    h.wire.meddle = lambda method, target, deliver: deferLater(h.clock, 0.5, deliver)
    h.restart()
    assert not h.gate.running
    h.run(5, until=lambda: h.gate.running)
    assert h.meta("needs_key") is False


def test_a_clear_that_deadlocks_with_the_drain_is_made_again(h):
    h.replace("d", "unwanted")
    start(h, delay=10)
    detail = "Failed to delete agent data: DeadlockDetectedError: deadlock detected"
    h.on_next("DELETE", "/memories", answer_with(500, {"detail": detail}))
    assert h.bank("DELETE", "/memories").status == 200
    h.flush()
    assert h.text("d") is None
