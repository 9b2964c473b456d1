"""An address at which something other than Hindsight answers."""

import pytest

from tests.support.harness import ALWAYS, Harness, answer_with

OTHERS = {
    "another FastAPI server": (404, {"detail": "Not Found"}),
    "a web app that has a page for any path": (200, b"<html>"),
    "a login page": (307, b"", {"location": ["/login"]}),
    "a proxy with nothing behind it": (404, b"404 page not found"),
    "a gate": (508, {"detail": "a loop"}),
}


@pytest.mark.parametrize("other", OTHERS)
def test_it_is_named_and_costs_no_write(other):
    h = Harness(keys={"one", "two"}, windows=ALWAYS)
    h.admin("pause")
    for key in ("one", "two"):
        h.append(key, "once", key=key)
    h.wire.meddle = answer_with(*OTHERS[other])
    h.restart()
    h.admin("resume")
    h.run(7200)
    status = h.admin("status")
    assert (status["verdict"]["code"], status["hindsight_reachable"]) == ("not_hindsight", False)
    assert (h.metric("queue_writes"), h.metric("queue_dead"), h.meta("needs_key")) == (2, 0, True)
    h.wire.meddle = None
    h.run(7200)
    assert (h.admin("status")["verdict"]["code"], h.text("one"), h.text("two")) == ("healthy", "once", "once")


def test_a_proxy_that_routes_only_the_api_is_still_hindsight():
    for keys in (None, {"k"}):
        h = Harness(keys=keys)
        missing = answer_with(404, b"<html>")
        h.wire.meddle = lambda _, target, __, missing=missing: None if target.startswith("/v1/") else missing()
        h.run(700)
        assert h.admin("status")["verdict"]["code"] == "healthy"


def test_the_version_under_v1_is_a_route_and_not_a_base_path():
    h = Harness()
    assert h.ask("GET", "/v1/version").json()["api_version"] == "1.2.0"
    assert h.ask("POST", "/v1/v1/default/banks/b/memories", {"items": [{"content": "text"}]}).status == 404
    h.wire.down = True
    assert h.ask("GET", "/v1/version").headers["x-hindsight-gate"] == "remembered"
