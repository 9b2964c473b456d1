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
    assert h.admin("drop", bank="b") == {"changed": 0, "left": 0, "set_aside": 0, "text": "Dropped: 0 writes."}
    assert h.admin("drop", bank="b", waiting=True)["text"].startswith("Dropped: 1 write. 1 write was left")
    h.flush()
    assert [h.status_of(answer) for answer in accepted] == ["completed", "cancelled"]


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
