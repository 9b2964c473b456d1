import pytest

from tests.support.harness import NIGHT, NOON, TOKEN, Harness

WITH_TOKEN = {"Authorization": f"Bearer {TOKEN}"}


@pytest.mark.parametrize(
    ("request_line", "headers", "peer", "status"),
    [
        ("POST /admin/flush", {}, "127.0.0.1", 200),
        ("POST /admin/flush", {}, "192.0.2.7", 401),
        ("POST /admin/flush", WITH_TOKEN, "192.0.2.7", 200),
        ("POST /admin/flush", {"X-Forwarded-For": "192.0.2.7"}, "127.0.0.1", 401),
        ("POST /admin/flush?bank=b", {}, "127.0.0.1", 401),
        ("GET /admin/flush", {}, "127.0.0.1", 405),
        ("GET /admin/documents", {}, "127.0.0.1", 401),
        ("GET /admin/writes", {"Authorization": "Bearer é"}, "127.0.0.1", 401),
        ("POST /admin/retry", {}, "127.0.0.1", 401),
        ("POST /admin/drop?all=true", {}, "127.0.0.1", 401),
        ("POST /admin/drop", WITH_TOKEN, "127.0.0.1", 422),
        ("POST /admin/pause?seconds=soon", {}, "127.0.0.1", 422),
        ("POST /admin/pause", {"Origin": "http://localhost:8889"}, "127.0.0.1", 200),
        ("POST /admin/pause", {"Origin": "https://other.example"}, "127.0.0.1", 403),
        ("POST /admin/pause", {"Origin": "null"}, "127.0.0.1", 403),
        ("GET /admin/status", {"Sec-Fetch-Site": "cross-site"} | WITH_TOKEN, "127.0.0.1", 403),
        ("POST /admin/pause", {"Origin": "http://rebound.example", "Host": "rebound.example"}, "127.0.0.1", 403),
        ("GET /healthz", {}, "192.0.2.7", 200),
    ],
)
def test_access(h, request_line, headers, peer, status):
    assert h.ask(*request_line.split(), headers=headers, peer=peer).status == status


def test_a_setting_widens_the_trusted_networks():
    h = Harness(admin={"trusted_networks": ["192.0.2.0/24"]})
    assert h.ask("POST", "/admin/flush", peer="192.0.2.7").status == 200


def test_banks_are_named_only_with_the_token_or_by_choice():
    for labels in (False, True):
        h = Harness(monitoring={"bank_labels": labels})
        h.replace("d", "text", bank="private-name")
        assert b"private-name" not in h.ask("GET", "/admin/status").body
        assert (b"private-name" in h.ask("GET", "/metrics").body) is labels
        assert h.admin("status")["banks"][0]["bank"] == "private-name"


def test_status_says_what_waits_why_whether_it_fits_and_what_was_saved(h):
    h.hindsight.delay = 2 * 3600 // 3
    for text in ("one", "two", "three"):
        h.append("d", text)
    status = h.admin("status")
    assert (status["reason"], status["until"], status["oldest_write_at"]) == ("outside_window", NIGHT, NOON)
    assert status["fits_next_window"] is None
    h.admin("flush")
    h.run(5)
    assert h.admin("status")["running"] == {
        "kind": "retain",
        "bank": "b",
        "document": "d",
        "why": "flush",
        "since": NOON,
    }
    h.flush()
    h.restart()
    for number in range(10):
        h.replace(f"d{number}", "text")
        assert h.admin("status")["fits_next_window"] is (number < 8)
    assert (h.admin("status")["savings"]["writes"], h.admin("status")["savings"]["operations"]) == (3, 1)


def test_documents_are_paged_and_content_comes_only_on_request(h):
    for name in "abc":
        h.replace(name, "the content")
    first = h.admin("documents?limit=2")
    second = h.admin(f"documents?limit=2&after={first['next']}")
    assert ([row["document"] for row in first["items"] + second["items"]], second["next"]) == (list("abc"), None)
    assert "the content" not in str([first, h.admin("writes")])
    assert "the content" in str(h.admin("writes?content=true"))


def test_drop_leaves_what_hindsight_may_be_working_on(h):
    h.hindsight.delay = 100
    accepted = [h.replace(name, "text") for name in "ab"]
    h.admin("flush")
    h.run(5)
    assert h.admin("drop", bank="b")["text"] == "Dropped: 0 writes."
    assert h.admin("drop", bank="b", waiting=True)["text"].startswith("Dropped: 1 write. 1 write was left")
    h.flush()
    assert [h.status_of(answer) for answer in accepted] == ["completed", "cancelled"]


def asked_to_drop(h, **chosen):
    asked = h.admin("drop", **chosen, dry_run=True)
    return asked["text"], lambda: h.admin("drop", **chosen, question=asked["question"])


def test_a_drop_names_its_documents_and_spares_what_came_since(h):
    h.append("seen", "one")
    text, confirm = asked_to_drop(h, bank="b", waiting=True)
    h.append("seen", "two")
    h.append("unseen", "three")
    assert ("to b/seen?" in text, confirm()["text"]) == (True, "Dropped: 1 write.")
    h.flush()
    assert (h.text("seen"), h.text("unseen")) == ("two", "three")


@pytest.mark.parametrize("change", [lambda h: h.replace("d", "newer"), Harness.flush], ids=["replaced", "sent"])
def test_a_drop_says_that_a_write_has_moved_on(h, change):
    h.replace("d", "older")
    _, confirm = asked_to_drop(h, write=1, waiting=True)
    change(h)
    done = confirm()
    assert (done["changed"], done["moved_on"], "was not touched" in done["text"]) == (0, 1, True)


def test_a_drop_spares_a_write_that_somebody_has_retried_since():
    h = Harness(drain={"max_attempts": 1})
    h.hindsight.fail_on = "text"
    h.replace("d", "text")
    h.flush()
    _, confirm = asked_to_drop(h, write=1, waiting=True)
    h.hindsight.fail_on = None
    h.admin("retry")
    assert confirm()["moved_on"] == 1
    h.flush()
    assert h.text("d") == "text"


def test_a_question_that_the_gate_has_forgotten_drops_nothing(h):
    h.replace("d", "text")
    _, confirm = asked_to_drop(h, all=True, waiting=True)
    h.restart()
    assert ("out of date" in confirm()["detail"], h.metric("queue_depth")) == (True, 1)


def test_a_document_that_is_sent_now_keeps_its_place_in_a_flush_of_everything():
    h = Harness(drain={"batch_seconds": 0})
    h.hindsight.delay = 10
    for name in "abcd":
        h.replace(name, "text")
    h.admin("flush", bank="b", document="a")
    h.run(1)
    h.admin("flush", bank="b", document="d")
    h.flush()
    assert [item["document_id"] for item in h.sent] == list("adbc")


def test_health_never_depends_on_hindsight(h):
    h.wire.down = True
    h.run(62)
    assert h.ask("GET", "/healthz").json() | {"version": ""} == {
        "status": "ok",
        "version": "",
        "uptime_seconds": 62,
        "seconds_since_last_tick": 2,
    }
    assert (h.ask("GET", "/readyz").status, h.metric("upstream_up")) == (200, 0)


def test_dropping_one_write_of_an_operation_drops_only_that_one():
    h = Harness(keys={"old"})
    h.hindsight.delay = 20
    for text in ("one", "two", "three"):
        h.append("d", text, key="old")
    h.admin("flush")
    h.run(5)
    h.hindsight.keys = set()
    h.run(5)
    assert h.admin("drop", write=1)["changed"] == 1
    assert [write["write"] for write in h.set_aside()] == [2, 3]
