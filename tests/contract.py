"""What the gate relies on in Hindsight. The fake and each real release must pass all of it.

The quick and end-to-end suites import these tests, and give them `server` and `locked_server`.
"""

import time
import uuid
from email.utils import parsedate_to_datetime

import pytest

from hsgate.drain.failures import came_before_storing
from hsgate.hindsight.capabilities import Capabilities
from hsgate.hindsight.probe import NO_SUCH_OPERATION, start_time_in
from hsgate.hindsight.reports import Status, read_status
from hsgate.queue.long_texts import has_gap
from hsgate.queue.schema import date_of
from hsgate.queue.text import appended, digest
from testkit.bank import SECRET, Bank, defense, prose
from testkit.mcp import Mcp
from testkit.processes import wait_for


@pytest.fixture
def bank(server):
    server.control(delay=0, fail_on=None, fail_status=400)
    yield Bank(server.http)
    server.control(delay=0, fail_on=None)


@pytest.mark.parametrize(
    ("texts", "stored"),
    [
        (["one", "two"], "one\ntwo"),
        (['[{"a":"é"}]'], '[{"a":"é"}]'),
        (['[{"a":"é"}]', '[{"b":2}]'], '[{"a": "é"}, {"b": 2}]'),
        (["[]", '[{"b":2}]'], '[{"b": 2}]'),
        (["text", '[{"a":1}]', '[{"b":2}]'], 'text\n[{"a":1}]\n[{"b":2}]'),
        (['[[{"a":1}]]', '[[{"b":2}]]'], '[[{"a":1}]]\n[[{"b":2}]]'),
        (['[{"a":1},', '{"b":2}]', '[{"c":3}]'], '[{"a": 1}, {"b": 2}, {"c": 3}]'),
    ],
)
def test_how_appends_join(bank, texts, stored):
    for text in texts:
        assert bank.outcome(bank.append("d", text)) == "completed"
    document = bank.document("GET", "d").json()
    assert document["original_text"] == stored == appended(None, texts)
    assert document["content_hash"] == digest(stored)


def test_its_metrics_say_when_it_started_and_what_its_clock_shows(server):
    reply = server.http.get("/metrics")
    assert start_time_in(reply.content) < parsedate_to_datetime(reply.headers["date"]).timestamp() + 2


def test_a_recalled_fact_names_its_document_and_is_filtered_by_its_tags(bank):
    bank.consolidates_by_itself(False)
    for name, tags in {"hers": ["alice"], "his": ["bob"], "anyone's": []}.items():
        bank.outcome(bank.submit(name, "Somebody keeps bees", tags=tags))
    facts = bank.call("POST", "/memories/recall", json={"query": "bees", "tags": ["alice"]}).json()["results"]
    assert {fact["document_id"]: fact.get("tags") or [] for fact in facts} == {"hers": ["alice"], "anyone's": []}


def test_a_fact_that_waits_for_its_consolidation_is_listed_by_its_id_and_is_no_observation(bank):
    bank.consolidates_by_itself(False)
    bank.outcome(bank.submit("d", "Somebody keeps bees"))
    (listed,) = bank.call("GET", "/memories/list?consolidation_state=pending").json()["items"]
    asked = ({"query": "bees", "types": [kind]} for kind in ("world", "observation"))
    found = [bank.call("POST", "/memories/recall", json=each).json()["results"] for each in asked]
    assert [[result["id"] for result in results] for results in found] == [[listed["id"]], []]


def test_control_characters_are_dropped(bank):
    bank.outcome(bank.submit("d", "a\x01b\x7f\tc"))
    assert bank.text("d") == "ab\tc"


def test_the_newest_tags_and_metadata_win_even_when_there_are_none(bank):
    bank.outcome(bank.append("d", "one", tags=["a"], metadata={"k": "v"}))
    bank.outcome(bank.append("d", "two"))
    document = bank.document("GET", "d").json()
    assert (document["tags"], document["document_metadata"]) == ([], None)


def test_an_id_is_taken_once_whatever_the_body(bank, server):
    chosen = str(uuid.uuid4())
    for text in ("once", "again"):
        item = {"content": text, "document_id": "d", "update_mode": "append"}
        assert bank.retain(item, operation_id=chosen).json()["operation_id"] == chosen
        bank.outcome(chosen)
    assert bank.text("d") == "once"
    assert Bank(server.http).retain({"content": "x"}, operation_id=chosen).status_code == 409


def test_an_unknown_operation_is_200_not_found(bank):
    assert read_status(bank.operation(uuid.uuid4())).status is Status.MISSING
    assert bank.call("DELETE", f"/operations/{uuid.uuid4()}").status_code == 404


def test_it_can_be_told_from_another_server(server):
    assert server.http.get(NO_SUCH_OPERATION).json()["status"] == "not_found"
    assert server.http.get(f"/v1{NO_SUCH_OPERATION}").json() == {"detail": "Not Found"}


def test_a_failed_append_stores_nothing_and_its_id_is_spent(bank, server):
    bank.outcome(bank.append("d", "one"))
    server.control(fail_on="POISON")
    failed = bank.append("d", "POISON")
    bank.outcome(failed)
    assert read_status(bank.operation(failed)).status is Status.FAILED
    server.control(fail_on=None)
    bank.retain({"content": "POISON", "document_id": "d", "update_mode": "append"}, operation_id=failed)
    assert (bank.outcome(failed), bank.text("d")) == ("failed", "one")


def test_a_failed_oversized_append_changes_the_text_all_the_same(bank, server):
    bank.outcome(bank.append("d", "one"))
    server.control(fail_on="POISON")
    assert bank.outcome(bank.append("d", prose(53_000) + " POISON")) == "failed"
    assert len(bank.text("d")) > 50_000


def test_a_retain_whose_document_changes_as_it_begins_is_skipped_and_completed(bank, server):
    bank.outcome(bank.submit("d", "one"))
    before = bank.document("GET", "d").json()["updated_at"]
    bank.document("PATCH", "d", json={"tags": ["t"]}).raise_for_status()
    assert bank.document("GET", "d").json()["updated_at"] > before
    server.postdate(bank.name, "d", 600)
    assert (bank.outcome(bank.submit("d", "two")), bank.text("d")) == ("completed", "one")


@pytest.mark.parametrize("text", ["text", "nothing to say"])
def test_the_same_text_again_renews_the_timestamp_and_the_metadata(bank, text):
    for day, metadata in ((15, {"k": "v"}), (16, {"k": "v"}), (16, {"k": "w"}), (16, None)):
        stamp = f"2024-01-{day}T10:30:00+00:00"
        bank.outcome(bank.submit("d", text, timestamp=stamp, metadata=metadata))
        document = bank.document("GET", "d").json()
        assert (date_of(document["retain_params"]["event_date"]), document["document_metadata"]) == (stamp, metadata)


def test_an_unset_timestamp_is_stored_as_none(bank):
    bank.outcome(bank.submit("d", "text", timestamp="unset"))
    assert (bank.document("GET", "d").json()["retain_params"] or {}).get("event_date") is None


def test_a_cancelled_operation_runs_on(bank, server):
    server.control(delay=0.5)
    operation = bank.append("d", "once")
    wait_for(lambda: bank.operation(operation)["child_operations"][0]["status"] == "processing")
    assert bank.call("DELETE", f"/operations/{operation}").status_code == 200
    assert bank.operation(operation)["status"] == "cancelled"
    assert read_status(bank.operation(operation)).status is Status.RUNNING
    wait_for(lambda: read_status(bank.operation(operation)).status is Status.DONE)
    assert bank.text("d") == "once"


def test_an_operation_outlives_its_bank_unseen(bank, server):
    server.control(delay=1, reset=True)
    operation = bank.submit("d", "late")
    wait_for(lambda: server.version == "fake" or server.calls("extraction"))
    bank.call("DELETE").raise_for_status()
    assert bank.operation(operation)["status"] == "not_found"
    assert wait_for(lambda: bank.text("d")) == "late"


def test_items_with_no_id_become_one_document_that_the_child_names(bank):
    operation = bank.retain({"content": "one"}, {"content": "two"}).json()["operation_id"]
    bank.outcome(operation)
    (child,) = read_status(bank.operation(operation)).children
    (name,) = bank.operation(child)["result_metadata"]["document_ids"]
    assert bank.text(name) == "one\ntwo"


def test_items_share_an_id_only_in_a_synchronous_request(bank, server):
    items = [{"content": text, "document_id": "d", "tags": [text]} for text in ("one", "two")]
    assert bank.retain(*items).status_code == 400
    allowed = Capabilities.of(server.http.get("/version").json()).shared_ids
    assert bank.retain(*items, **{"async": False}).status_code == (200 if allowed else 400)
    assert bank.text("d") == ("one\ntwo" if allowed else None)


def test_documents_are_read_patched_listed_and_deleted_by_any_id(bank):
    name = "Vault/My nöte: 1.md"
    assert bank.call("PUT", json={}).json()["bank_id"] == bank.name
    assert {bank.document(method, name, json={"tags": []}).status_code for method in ("GET", "PATCH", "DELETE")} == {
        404
    }
    bank.outcome(bank.submit(name, "text"))
    bank.outcome(bank.submit("newer", "text"))
    assert bank.document("PATCH", name, json={}).status_code == 422
    bank.document("PATCH", "newer", json={"tags": ["t"]}).raise_for_status()
    assert [row["id"] for row in bank.call("GET", "/documents").json()["items"]] == ["newer", name]
    assert bank.call("GET", "/documents?tags=t").json()["total"] == 1
    bank.document("DELETE", name).raise_for_status()
    bank.call("DELETE", "/memories?type=world").raise_for_status()
    assert (bank.text(name), bank.text("newer")) == (None, "text")
    bank.call("DELETE", "/memories").raise_for_status()
    assert bank.text("newer") is None


def test_an_id_that_ends_like_a_route_is_found_only_by_searching(bank):
    bank.outcome(bank.submit("my/chunks", "text"))
    assert bank.text("my/chunks") is None
    assert bank.call("GET", "/documents", params={"q": "my/chunks"}).json()["items"][0]["content_hash"] == digest(
        "text"
    )


@pytest.mark.parametrize("automatic", [True, False])
def test_consolidation_follows_a_retain_unless_the_bank_says_not(bank, automatic):
    bank.consolidates_by_itself(automatic)
    assert bank.call("GET", "/config").json()["config"]["enable_auto_consolidation"] is automatic
    bank.outcome(bank.submit("d", "text"))
    assert any(operation["task_type"] == "consolidation" for operation in bank.operations()) is automatic
    assert bank.outcome(bank.call("POST", "/consolidate", json={}).json()["operation_id"]) == "completed"


def test_facts_whose_consolidation_fails_are_marked_until_they_are_recovered(bank, server):
    def pending_and_failed():
        listed = (bank.call("GET", f"/memories/list?consolidation_state={state}") for state in ("pending", "failed"))
        return [each.json()["total"] for each in listed]

    def consolidate():
        return bank.outcome(bank.call("POST", "/consolidate", json={}).json()["operation_id"])

    bank.consolidates_by_itself(False)
    bank.outcome(bank.submit("d", "text"))
    assert pending_and_failed() == [1, 0]
    server.control(fail_on=" ")
    assert consolidate() == "completed"
    assert pending_and_failed() == [0, 1]
    server.control(fail_on=None)
    assert bank.call("POST", "/consolidation/recover", json={}).json()["retried_count"] == 1
    assert pending_and_failed() == [1, 0]
    consolidate()
    assert pending_and_failed() == [0, 0]


def test_a_consolidation_that_the_model_forbids_leaves_its_facts_pending(bank, server):
    bank.consolidates_by_itself(False)
    bank.outcome(bank.submit("d", "text"))
    server.control(fail_on=" ", fail_status=403)
    started = bank.call("POST", "/consolidate", json={}).json()["operation_id"]
    wait_for(
        lambda: (found := bank.operation(started))["status"] in ("failed", "completed") or found.get("next_retry_at")
    )
    server.control(fail_on=None, fail_status=400)
    pending = bank.call("GET", "/memories/list?consolidation_state=pending").json()["total"]
    assert pending == (server.version != "0.8.6")


def test_a_dry_run_shows_whether_the_model_works(bank, server):
    bank.call("PUT", json={})
    assert "facts" in bank.call("POST", "/memories/dry-run-extract", json={"content": "a b"}).json()
    server.control(fail_on=" ")
    assert bank.call("POST", "/memories/dry-run-extract", json={"content": "a b"}).status_code == 500


def test_a_key_is_bare_or_bearer_and_version_needs_none(locked_server):
    def status(key):
        return Bank(locked_server.http, "b", key).call("PUT", json={}).status_code

    assert [status(key) for key in ("right-key", "Bearer right-key", "wrong", None)] == [200, 200, 401, 401]
    assert "api_version" in locked_server.http.get("/version").json()
    assert locked_server.http.get(NO_SUCH_OPERATION).json()["detail"].startswith("Authentication failed")


def parked_child(bank, server):
    server.control(fail_on="POISON")
    operation = bank.append("d", "POISON")
    (child,) = read_status(bank.operation(operation)).children
    wait_for(lambda: (shown := bank.operation(child))["status"] == "pending" and shown.get("next_retry_at"))
    server.control(fail_on=None)
    return operation, child


def test_a_failure_is_parked_and_then_run_again(bank, server):
    operation, _ = parked_child(bank, server)
    assert (bank.outcome(operation), bank.text("d")) == ("completed", "POISON")


@pytest.mark.parametrize("ending", ["cancelled", "bank deleted"])
def test_a_parked_child_can_be_stopped_for_certain(bank, server, ending):
    operation, child = parked_child(bank, server)
    bank.call("DELETE", f"/operations/{child}" if ending == "cancelled" else "").raise_for_status()
    if ending == "cancelled":
        report = read_status(bank.operation(operation) | {"child_operations": [bank.operation(child)]})
        assert (report.status, "Error code: 400" in report.error) == (Status.FAILED, True)
    time.sleep(1.5)  # Past its retry.
    assert bank.text("d") is None


def test_a_failed_operation_can_be_run_again_until_it_is_deleted(bank, server):
    server.control(fail_on="POISON")
    kept, deleted = bank.append("kept", "POISON"), bank.append("deleted", "POISON")
    assert [bank.outcome(kept), bank.outcome(deleted)] == ["failed", "failed"]
    server.control(fail_on=None)
    for name in (*read_status(bank.operation(deleted)).children, deleted):
        bank.call("DELETE", f"/operations/{name}/delete").raise_for_status()
    assert bank.call("POST", f"/operations/{deleted}/retry").status_code == 404
    (child,) = read_status(bank.operation(kept)).children
    bank.call("POST", f"/operations/{child}/retry").raise_for_status()
    assert wait_for(lambda: bank.text("kept")) == "POISON"


def test_a_deleted_bank_forgets_its_ids(bank):
    chosen = str(uuid.uuid4())
    for _ in range(2):
        bank.retain({"content": "text", "document_id": "d"}, operation_id=chosen).raise_for_status()
        assert (bank.outcome(chosen), bank.text("d")) == ("completed", "text")
        bank.settle()
        bank.call("DELETE").raise_for_status()


def test_a_redacted_document_has_a_marker_and_the_timestamp_of_its_last_write(bank):
    bank.configure(memory_defense=defense("redact"))
    for stamp in ("2024-01-15T10:30:00.123456-08:00", "2024-01-16T10:30:00Z"):
        bank.outcome(bank.append("d", f"the key is {SECRET}", timestamp=stamp))
        document = bank.document("GET", "d").json()
        assert date_of(document["retain_params"]["event_date"]) == date_of(stamp)
    assert document["original_text"] == "\n".join(["the key is [REDACTED:aws_access_key]"] * 2)


def test_settings_that_refuse_a_retain(bank):
    bank.configure(memory_defense=defense("block"), store_document_text=False)
    append = {"content": "text", "document_id": "d", "update_mode": "append"}
    assert bank.retain(append, **{"async": False}).status_code == 400
    assert bank.retain({"content": SECRET}, **{"async": False}).status_code == 422
    blocked = bank.submit("d", SECRET)
    assert bank.outcome(blocked) == "failed"
    assert "blocked by Memory Defense" in read_status(bank.operation(blocked)).error


def test_an_upload_is_a_conversion_and_then_a_retain_that_is_made_as_the_conversion_ends(bank):
    bank.call("PUT", json={})
    (good,), (empty,) = (
        bank.upload(text, document_id=name, timestamp="2024-01-15T10:30:00Z").json()["operation_ids"]
        for name, text in (("d", b"text"), ("empty", b""))
    )
    assert [bank.outcome(good), bank.outcome(empty)] == ["completed", "failed"]
    assert "Failed to parse file" in bank.operation(empty)["error_message"]
    conversion = bank.operation(good)
    (retain,) = bank.call("GET", "/operations?type=retain").json()["operations"]
    assert (retain["created_at"], conversion["result_metadata"]["document_id"]) == (conversion["completed_at"], "d")
    assert (bank.outcome(retain["id"]), bank.text("d")) == ("completed", "text")
    assert date_of(bank.document("GET", "d").json()["retain_params"]["event_date"]) == "2024-01-15T10:30:00+00:00"


def test_a_failed_operation_stores_the_documents_before_the_bad_one(bank, server):
    server.control(fail_on="POISON")
    failing = bank.retain(*({"content": text, "document_id": text} for text in ("good", "POISON")))
    assert bank.outcome(failing.json()["operation_id"]) == "failed"
    assert came_before_storing(read_status(bank.operation(failing.json()["operation_id"])).error)
    assert (bank.text("good"), bank.text("POISON")) == ("good", None)


def test_a_document_that_gives_no_facts_shows(bank):
    operations = [bank.submit(text, text) for text in ("nothing to say", "something")]
    assert [bank.outcome(each) for each in operations] == ["completed"] * 2
    assert [read_status(bank.operation(each)).facts for each in operations] == [0, 1]
    listed = bank.call("GET", "/documents").json()["items"]
    assert {row["id"]: row["memory_unit_count"] for row in listed} == {"nothing to say": 0, "something": 1}


NOTE = "A short note."
LONG = f"{NOTE}\n{prose(53_000)}"


def replace_and_count(bank, text):
    """The characters in the chunks that a replace leaves, and its facts beyond one for each chunk."""
    assert (bank.outcome(bank.submit("d", text)), bank.text("d")) == ("completed", text)
    chunks = bank.chunks("d")
    return len("".join(chunks)), bank.document("GET", "d").json()["memory_unit_count"] - len(chunks)


def test_a_long_replace_that_goes_on_from_a_short_text_loses_its_first_slice(bank):
    bank.consolidates_by_itself(False)
    replace_and_count(bank, NOTE)
    assert replace_and_count(bank, LONG)[0] < len(LONG) - 10_000
    assert has_gap(LONG, bank.chunks("d"))
    covered, extra_facts = replace_and_count(bank, LONG)
    assert covered > len(LONG) - 100
    assert extra_facts in (0, 1)  # Some releases keep the fact of the short text's chunk too.


@pytest.mark.parametrize("before", [[NOTE], [NOTE, LONG]], ids=["whole", "with a gap"])
def test_padding_gets_every_chunk_extracted_and_comes_off_with_no_new_facts(bank, before):
    bank.consolidates_by_itself(False)
    for text in before:
        replace_and_count(bank, text)
    assert replace_and_count(bank, f"\n{LONG}")[1] == 0
    chunks, facts = bank.chunks("d"), {fact["id"] for fact in bank.facts("d")}
    assert not has_gap(LONG, chunks)
    assert replace_and_count(bank, LONG)[1] == 0
    assert (bank.chunks("d"), {fact["id"] for fact in bank.facts("d")}) == (chunks, facts)


def test_a_long_replace_that_fails_in_its_last_slice_has_stored_its_text(bank, server):
    server.control(fail_on="POISON")
    assert (bank.outcome(bank.submit("d", text := f"{LONG} POISON")), bank.text("d")) == ("failed", text)
    assert has_gap(text, bank.chunks("d"))


def test_a_document_that_gives_no_facts_has_no_chunks(bank):
    bank.outcome(bank.submit("d", "nothing to say"))
    assert bank.chunks("d") == []


def test_the_tools_that_store_read_and_delete_a_document(bank):
    call = Mcp(bank)
    bank.outcome(call("retain", content="Somebody keeps bees", document_id="d")["operation_id"])
    assert call("get_document", document_id="d")["original_text"] == "Somebody keeps bees"
    assert [row["id"] for row in call("list_documents")["items"]] == ["d"]
    assert "d" in [fact["document_id"] for fact in call("recall", query="bees")["results"]]
    assert [call("delete_document", document_id="d")["document_deleted"] for _ in range(2)] == [1, 0]
    assert call("get_document", document_id="d") == {"error": "Document 'd' not found"}


def test_facts_are_found_by_a_part_of_their_text_in_any_case(bank):
    for document, text in (("d", "Alice keeps bees."), ("e", "Bob bakes bread.")):
        bank.outcome(bank.submit(document, text))
    found = bank.call("GET", "/memories/list?q=BEE").json()["items"]
    assert [fact["document_id"] for fact in found if fact.get("fact_type") != "observation"] == ["d"]
