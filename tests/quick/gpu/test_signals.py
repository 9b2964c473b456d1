"""Signals, for `busy` and for `windows`."""

import json
import re
from datetime import UTC, datetime, timedelta, timezone

import pytest
from twisted.internet.defer import Deferred, succeed

from hsgate.config.loading import ConfigError, parse
from hsgate.config.settings import Signal
from hsgate.gpu.readings import reading_from
from testkit.processes import ROOT
from tests.support.harness import ALWAYS, HOUR, NIGHT, NOON, Harness, Response, answer_with

URL = "http://home/api/states/sensor.price"
CHEAP = {"url": URL, "json": "state", "below": 0.15}
BUSY = {"url": URL, "metric": "load"}
CARDS = 'use{gpu="0"} 5\n  use{gpu="1",note="a } b"} 80 1700000000\r\nuse_total 99\n<junk>'


@pytest.mark.parametrize(
    ("page", "signal", "value", "holds"),
    [
        (
            "# TYPE llamacpp:requests_processing gauge\nllamacpp:requests_processing 1",
            {"metric": "llamacpp:requests_processing"},
            1,
            True,
        ),
        ('reqs{priority=""} 0\nreqs{priority="1"} 9', {"metric": "reqs", "labels": {"priority": ""}}, 0, False),
        (CARDS, {"metric": "use"}, 80, True),
        (CARDS, {"metric": "use", "below": 10}, 5, True),
        (CARDS, {"metric": 'use{gpu="0"}', "above": 10}, 5, False),
        (CARDS, {"metric": 'use{gpu!~"1|2", note=""}'}, 5, True),
        ("# TYPE done counter\ndone\t1e3", {"metric": "done", "equals": "1000"}, 1000, True),
        ("\ufeffload +Inf", {"metric": "load"}, float("inf"), True),
        ("load_total 4\nload NaN", {"metric": "load"}, None, False),
        ("load is high", {"metric": "load"}, None, False),
        ('{"state": "0.12"}', {"json": "state", "below": 0.15}, 0.12, True),
        ('{"state": "-0.02"}', {"json": "state", "above": 0, "below": 0.15}, -0.02, False),
        ('{"state": "unavailable"}', {"json": "state", "below": 0.15}, None, False),
        ('{"state": "unavailable"}', {"json": "state", "equals": "unavailable"}, None, False),
        ('{"state": "cheap"}', {"json": "state", "below": 0.15}, None, False),
        ('{"state": "on"}', {"json": "state", "equals": "On"}, "on", True),
        (
            '[{"is_processing": false}, {"is_processing": true}]',
            {"json": "[].is_processing", "equals": "true"},
            "true",
            True,
        ),
        ('{"models": []}', {"json": "length(models)"}, 0, False),
        ("{}", {"json": "length(models)"}, None, False),
        ('{"state": {}}', {"json": "state"}, None, False),
        ("<html>", {"json": "state"}, None, False),
    ],
)
def test_reading_a_page(page, signal, value, holds):
    reading = reading_from(page.encode(), Signal(url=URL, **signal), 0, UTC, False)
    assert (reading.value, reading.passes, reading.error is None) == (value, holds, value is not None)
    json.dumps(reading.summary(for_window=True), allow_nan=False)


@pytest.mark.parametrize(
    ("signal", "hint"),
    [
        ("", "either a metric"),
        ("metric: m, json: state", "either a metric"),
        ("json: 'a b'", "JMESPath"),
        ("metric: 'm{a=1}'", "write a series"),
        ("json: s, above: 2, below: 1", "write two signals"),
        ("json: s, above: 2, equals: 3", "test with equals"),
        ("jsn: s", "did you mean json"),
        ("json: s, headers: Bearer SECRET", "name: value"),
    ],
)
def test_a_mistake_in_a_signal_is_named(signal, hint):
    for config in (f"busy: [{{url: 'http://h', {signal}}}]", f"windows: [{{when: {{url: 'http://h', {signal}}}}}]"):
        with pytest.raises(ConfigError, match=hint) as error:
            parse(config.encode(), {})
        assert "SECRET" not in str(error.value)


def price(h, state):
    h.wire.pages[URL] = json.dumps({"state": state})


def test_a_window_is_open_only_while_its_signal_holds():
    h = Harness(windows=[{"when": CHEAP}], drain={"settle_seconds": 0})
    for state, shown in (
        ("0.30", "state is 0.3, so its window is shut"),
        ("unavailable", "cannot be read (unavailable)"),
    ):
        price(h, state)
        h.replace("d", "text")
        h.run(60)
        assert (h.sent, shown in h.admin("status")["window_signals"][0]["text"]) == ([], True)
    price(h, "0.10")
    h.run(60)
    assert (h.text("d"), h.metric("in_window")) == ("text", 1)
    del h.wire.pages[URL]
    h.run(5)
    h.replace("later", "text")
    h.run(600)
    assert (h.text("later"), h.metric('probe_up{probe="window 0:state"}')) == (None, 0)


def test_a_window_with_times_and_a_signal_needs_both():
    h = Harness(windows=[{"start": "01:00", "end": "07:00", "when": CHEAP}])
    price(h, 0.1)
    h.replace("d", "text")
    h.run(HOUR)
    price(h, 0.2)
    h.skip_to(NIGHT)
    h.run(HOUR)
    assert h.sent == []
    price(h, 0.1)
    h.run(310)
    assert h.text("d") == "text"


def test_a_page_that_is_too_slow_is_busy_but_does_not_open_a_window():
    for settings in ({"windows": ALWAYS, "busy": [BUSY]}, {"windows": [{"when": CHEAP}]}):
        h = Harness(**settings)
        h.wire.pages[URL] = lambda _: Deferred()
        h.replace("d", "text")
        h.run(600)
        assert h.sent == []


def test_headers_are_sent_from_the_environment_and_never_shown(monkeypatch, log):
    h = Harness(windows=ALWAYS, busy=[BUSY | {"headers": {"Authorization": "Bearer ${GPU_KEY}", "X-Other": "SECRET"}}])
    h.run(1)
    assert h.admin("status")["probes"][0]["error"] == "GPU_KEY is not set in the environment"
    monkeypatch.setenv("GPU_KEY", "SECRET\n")
    h.wire.pages[URL] = lambda sent: succeed(
        Response(200 if sent["authorization"] == "Bearer SECRET" else 401, b"load 1")
    )
    h.replace("d", "text")
    h.run(600)
    assert (h.sent, h.admin("status")["reason"]) == ([], "busy")
    assert "SECRET" not in str([h.admin("status"), h.ask("GET", "/metrics").body, h.settings, log])


@pytest.mark.parametrize(("location", "error"), [("/metrics/", None), ("http://elsewhere/metrics/", "HTTP 307")])
def test_a_redirect_is_followed_only_on_the_same_server(location, error):
    h = Harness(windows=ALWAYS, busy=[BUSY])
    h.wire.pages |= {URL: answer_with(307, b"", {"location": [location]}), "http://home/metrics/": "load 0"}
    h.replace("d", "text")
    h.run(60)
    assert h.admin("status")["probes"][0]["error"] == error


def requests_for(h, url=URL):
    return [target for _, target, _ in h.wire.requests].count(url)


def slots(make):
    """A day's prices from midnight. They are low only from 18:00 to 19:00 UTC."""
    starts = [NOON + (hour - 12) * HOUR for hour in range(24)]
    return [make(start, start + HOUR, 0.08 if start == NOON + 6 * HOUR else 0.41) for start in starts]


def local(moment):
    return datetime.fromtimestamp(moment, timezone(timedelta(hours=2))).isoformat()


PAGES = {
    "evcc": {"rates": slots(lambda start, end, price: {"start": local(start), "end": local(end), "value": price})},
    "aWATTar": {
        "data": slots(
            lambda start, end, price: {
                "start_timestamp": int(start * 1000),
                "end_timestamp": int(end * 1000),
                "marketprice": price * 500,
            }
        )
    },
    "Nord Pool": {
        "attributes": {
            "raw_today": slots(lambda start, end, price: {"start": local(start), "end": local(end), "value": price})
        }
    },
    "ENTSO-e": {
        "attributes": {
            "prices": slots(lambda start, _, price: {"time": local(start).replace("T", " "), "price": price})
        }
    },
}


@pytest.mark.parametrize("feed", PAGES)
def test_each_recipe_opens_the_window_in_the_cheap_hour_alone(feed, monkeypatch):
    monkeypatch.setenv("HA_TOKEN", "token")
    recipe = re.search(rf"  # {feed}.*\n((?:  .*\n)+?)(?=  #|```)", (ROOT / "docs/scheduling.md").read_text())[1]
    (window,) = parse(f"windows:\n{recipe}".encode(), {}).windows
    h = Harness(windows=[window], drain={"poll_interval_seconds": 30})
    h.wire.pages[window.when.url] = json.dumps(PAGES[feed])
    h.replace("d", "text")
    h.run(7 * HOUR + 60)
    h.replace("later", "text")
    h.run(HOUR)
    assert [at - NOON for at, *_ in h.hindsight.retains] == [pytest.approx(6 * HOUR + 15, abs=15)]
    assert requests_for(h, window.when.url) <= 20


@pytest.mark.parametrize(
    ("page", "expression", "found"),
    [
        ([{"t": NOON - 10, "v": 1}, {"t": str(NOON + 10), "v": 2}], "current(@, &t).v", 1),
        ([{"t": "2026-06-01T12:00:00Z", "v": 2}, {"t": "2026-06-01T11:00Z", "v": 1}], "current(@, &t).v", 2),
        ([{"t": "2026-06-01T13:30", "e": "2026-06-01T14:30", "v": 1}], "current(@, &t, &e).v", 1),
        ([{"t": NOON - 30, "v": 1}, {"t": NOON - 20, "v": 2}], "current(@, &t).v", "no slot"),
        ([], "current(@, &t).v", "no slot"),
        ([{"t": "soon"}], "current(@, &t).v", "neither ISO 8601"),
        ([{"t": 1}], "current(@, 't').v", "does not fit"),
        ([{"t": 1}], "curent(@, &t).v", "does not exist"),
        ([{"v": 0.41}, {"v": 0.08}], "[].v", "gives 2 values"),
        ([{"v": 0.08}], "[].v", 0.08),
    ],
)
def test_a_window_needs_the_one_present_value(page, expression, found):
    signal = Signal(url=URL, json=expression, below=5)
    reading = reading_from(json.dumps(page).encode(), signal, NOON, timezone(timedelta(hours=2)), True)
    assert found in reading.error if isinstance(found, str) else reading.value == found
    assert reading.passes != isinstance(found, str)


@pytest.mark.parametrize(
    ("page", "most"),
    [
        (answer_with(429, b"", {"retry-after": ["3600"]}), 3),
        (answer_with(500, b""), 20),
        ('{"state": 0.3}', 80),
    ],
)
def test_a_page_that_fails_or_stays_the_same_is_read_seldom(page, most):
    h = Harness(windows=[{"when": CHEAP}])
    h.wire.pages[URL] = page
    h.replace("d", "text")
    h.wire.requests.clear()
    h.run(3 * HOUR)
    assert 2 < requests_for(h) <= most


def test_waiting_for_a_lull_takes_few_readings():
    h = Harness(windows=[], busy=[BUSY], drain={"idle_seconds": 900})
    h.wire.pages[URL] = "load 0"
    h.replace("d", "text")
    h.run(60)
    h.wire.requests.clear()
    assert h.run(HOUR, until=lambda: h.sent)
    assert 2 < requests_for(h) <= 6


def test_a_model_that_llama_cpps_router_has_not_loaded_is_idle():
    h = Harness(windows=[], busy=[BUSY], drain={"idle_seconds": 60})
    h.wire.pages[URL] = answer_with(400, {"error": {"code": 400, "message": "model is not loaded"}})
    h.replace("d", "text")
    assert h.run(HOUR, until=lambda: h.sent)
    assert h.admin("status")["probes"][0]["error"] is None


def test_a_page_past_the_limit_is_a_fault():
    h = Harness(busy=[BUSY])
    h.wire.pages[URL] = "load 0\n" * 700_000
    h.run(10)
    assert h.admin("status")["probes"][0]["error"] == "its answer is over 4 MiB"
