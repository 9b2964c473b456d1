import re
from contextlib import suppress
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hsgate.config import loading
from hsgate.config.loading import ConfigError
from hsgate.config.settings import Settings
from hsgate.schedule.windows import Schedule
from testkit.processes import ROOT

SHIPPED = (ROOT / "config.yaml").read_text()
EXAMPLE = re.sub(r"^#(?=\w|  )", "", SHIPPED, flags=re.MULTILINE)
"""The shipped config with every setting switched on."""


def parse(text, **environ):
    return loading.parse(text if isinstance(text, bytes) else text.encode(), environ)


def test_the_example_shows_the_defaults():
    assert parse(SHIPPED) == parse("") == Settings()
    assert parse(EXAMPLE) == Settings(model={"base_url": "http://127.0.0.1:8080"})


@pytest.mark.parametrize("recipe", re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/scheduling.md").read_text(), re.S))
def test_each_recipe_can_be_pasted_at_the_end_of_the_shipped_config(recipe):
    assert parse(SHIPPED + recipe) == parse(recipe)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_means_the_same(encoding):
    text = EXAMPLE.replace("quiet_seconds: 30", "quiet_seconds: 0.5")
    assert parse(text.replace("\n", "\r\n").encode(encoding)) == parse(text) != Settings()


def test_no_break_spaces_from_a_web_page_are_spaces():
    assert parse(FULL.replace(" ", "\xa0")) == parse(FULL)


@pytest.mark.parametrize(
    ("written", "minutes"), [("22:00", 1320), ('"22:00"', 1320), ("01:00", 60), ("7:00", 420), ("24:00", 1440)]
)
def test_times_are_times_quoted_or_not(written, minutes):
    assert parse(f"windows:\n- start: 00:30\n  end: {written}").windows[0].end == minutes


@pytest.mark.parametrize(
    ("written", "endpoint"),
    [
        ("0.0.0.0:80", "tcp:80:interface=0.0.0.0"),
        ("9000", "tcp:9000:interface=127.0.0.1"),
        ("'[::1]:80'", r"tcp6:80:interface=\:\:1"),
        ("tcp:8889", "tcp:8889"),
        ("systemd:domain=INET:name=http", "systemd:domain=INET:name=http"),
    ],
)
def test_listen(written, endpoint):
    assert parse(f"listen: {written}").listen == endpoint


@pytest.mark.parametrize(
    ("written", "hours"), [("UTC+8", 8), ("gmt-5", -5), ("+05:30", 5.5), ("UTC \u22120330", -3.5), ("Etc/GMT+8", -8)]
)
def test_an_offset_means_what_people_mean_by_it(written, hours):
    zone = parse("", HINDSIGHT_GATE_TZ=written).zone
    assert datetime.now(zone).utcoffset().total_seconds() == hours * 3600


def test_the_environment_overrides_the_file():
    settings = parse("timezone: UTC", HINDSIGHT_GATE_TZ="Asia/Tokyo", HINDSIGHT_GATE_UPSTREAM="https://h/api/")
    assert (settings.timezone, settings.hindsight_base_url) == ("Asia/Tokyo", "https://h/api")
    with pytest.raises(ConfigError, match=r"^HINDSIGHT_GATE_LISTEN: listen: write HOST:PORT"):
        parse("", HINDSIGHT_GATE_LISTEN="nowhere")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("embedding_model:", "name a model or a folder, or write none"),
        ("embedding_model: MiniLM", "embedding_model: write a model's OWNER/NAME"),
        ("windos: []", "windos: unknown key; did you mean windows?"),
        ("drain: {spacing_second: 1}", "drain.spacing_second: unknown key; did you mean spacing_seconds?"),
        ("windows: [{strat: 1:00, end: 2:00}]", "windows[0].strat: unknown key; did you mean start?"),
        ("windows: [{start: 25:00, end: 2:00}]", "windows[0].start: write a time"),
        ("windows: [{start: 1320, end: 2:00}]", "windows[0].start: write a time"),
        ("windows: [{start: 2:00, end: 2:00}]", "for the whole day write 00:00 and 24:00"),
        ("windows: [{start: 1:00, end: 2:00, days: [funday]}]", "mon, tue"),
        ("windows: [01:00-07:00]", "windows[0]: write `key: value` pairs here, out of start, end, days"),
        ("windows:", "write [] to drain only on flush"),
        ("timezone: europe/berlin", "timezone: write an IANA time zone such as Europe/Berlin"),
        ("timezone: new york", "such as America/New_York"),
        ("timezone: Asia/Beijing", "as Area/City"),
        ("timezone: PST", "as Area/City"),
        ("timezone: UTC+25", "as Area/City"),
        ("consolidate: true", "consolidate: this key belongs under drain"),
        ("drain: {timezone: UTC}", "drain.timezone: this key belongs at the top"),
        ("drain: {timeout_seconds: 5}", "unknown key; use one of"),
        ("drain: {deadline_seconds: 5}", "unknown key; use one of"),
        ("hindsight_base_url: localhost:8888", "hindsight_base_url: write a URL"),
        ("hindsight_base_url: http://u:secret@h", "leave the user name and password out"),
        ("drain: {spacing_seconds: -1}", "drain.spacing_seconds: must be greater than or equal to 0"),
        ("drain: {op_deadline_seconds: nan}", "drain.op_deadline_seconds: must be a finite number"),
        ("urgent: [{}]", "urgent[0]: give the rule"),
        ("listen: 1\nlisten: 2", "line 2: listen is set twice"),
        ("drain:\n\tspacing_seconds: 1", "indent with spaces"),
        ("listen:80", "a space after the colon"),
        (b"# caf\xe9", "save it as UTF-8"),
        ("a: " + "[" * 100_000, "not readable as YAML"),
        ("#" * 300_000, "larger than"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_gives_one_line_with_the_key_and_the_fix(text, message):
    with pytest.raises(ConfigError) as caught:
        parse(text)
    assert message in str(caught.value)
    assert str(caught.value).isprintable()
    assert "secret" not in str(caught.value)


FULL = """
listen: 127.0.0.1:8889
hindsight_base_url: https://host/api
timezone: Europe/Berlin
windows:
  - {start: 22:00, end: "06:00", days: [mon, sat]}
drain:
  spacing_seconds: 0.5
  idle_seconds: 60
busy:
  - url: http://gpu/metrics
    metric: load
    labels: {gpu: "0"}
urgent: [{bank: "a*"}]
identity_headers: [X-User]
limits: {queue_bytes: 1GiB}
admin: {trusted_networks: [10.0.0.0/8]}
"""
JUNK = (
    st.sampled_from([*"[]{}:,-#&*!|>'\"%@\t\n ", "null", "<<", "&a ", "*a", "? ", "1e999", "\\U99999999"]) | st.text()
)


def test_every_section_can_be_set():
    settings = parse(FULL)
    assert (settings.windows[0].days, settings.busy[0].labels, settings.limits.queue_bytes) == (
        {0, 5},
        {"gpu": "0"},
        1 << 30,
    )


@given(st.lists(st.tuples(st.integers(0, len(FULL)), st.integers(0, 12), JUNK), min_size=1, max_size=3))
def test_no_file_gives_a_traceback(edits):
    text = FULL
    for at, length, junk in edits:
        text = text[: at % len(text)] + junk + text[at % len(text) + length :]
    with suppress(ConfigError):
        assert Schedule.of(parse(text)).longest(1.8e9) >= 0
