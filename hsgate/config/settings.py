"""Every setting, with its default and its check. `config.yaml` explains each one."""

import re
from datetime import tzinfo
from fnmatch import fnmatchcase
from functools import cached_property
from ipaddress import ip_network
from typing import Annotated, Self
from urllib.parse import urlsplit

import jmespath
import tzlocal
from jmespath.exceptions import JMESPathError
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    IPvAnyNetwork,
    SecretStr,
    model_validator,
)

from hsgate.config.conditions import Selector, Test
from hsgate.config.window import EVERY_DAY, MINUTES_PER_DAY, Window
from hsgate.config.zones import zone_named

GATE_PORT, PROXY_PORT = 8889, 8890
_TEN_YEARS = 10 * 365 * 86400
_LONGEST_RETRY_WAIT = 3600

Seconds = Annotated[float, Field(ge=0, le=_TEN_YEARS)]
PositiveSeconds = Annotated[float, Field(gt=0, le=_TEN_YEARS)]

NEEDS_RESTART = ("listen", "hindsight_base_url", "identity_headers", "model", "embedding_model")
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class DrainSettings(Section):
    batch_seconds: Seconds = 60
    spacing_seconds: Seconds = 1
    submit_timeout_seconds: PositiveSeconds = 30
    op_poll_interval_seconds: PositiveSeconds = 1
    op_deadline_seconds: PositiveSeconds = 3600
    follow_on_deadline_seconds: Seconds = 1800
    poll_interval_seconds: PositiveSeconds = 5
    retry_backoff_seconds: PositiveSeconds = 60
    max_attempts: int = Field(default=5, ge=1)
    max_append_tokens: int = Field(default=10_000, ge=1)
    consolidate: bool = False
    quiet_seconds: Seconds = 30
    idle_seconds: PositiveSeconds | None = None
    settle_seconds: Seconds = 150
    max_age_seconds: PositiveSeconds | None = None

    @property
    def flush_patience(self) -> float:
        """For how long a flush goes on trying while Hindsight or its model fails."""
        return 10 * self.retry_backoff_seconds

    def poll_wait(self, elapsed: float) -> float:
        """The wait before the next poll. It starts short, so that a short operation costs no whole interval."""
        return min(max(elapsed / 4, self.op_poll_interval_seconds / 16), self.op_poll_interval_seconds)

    def retry_wait(self, failures: int) -> float:
        """How long a document waits after its nth failure in a row."""
        return _doubling(self.retry_backoff_seconds, failures, max(self.retry_backoff_seconds, _LONGEST_RETRY_WAIT))

    def outage_wait(self, failures: int) -> float:
        """How long the whole drain waits after Hindsight's nth failure in a row."""
        return _doubling(1, failures, self.retry_backoff_seconds)


def _doubling(first: float, count: int, most: float) -> float:
    return min(first * 2.0 ** min(count - 1, 40), most)


def _minutes(value: object) -> int:
    match = re.fullmatch(r"([0-9]{1,2}):([0-5][0-9])(:00)?", str(value).strip())
    if not match or (minutes := int(match[1]) * 60 + int(match[2])) > MINUTES_PER_DAY:
        raise ValueError("write a time from 00:00 to 24:00 as HH:MM")
    return minutes


def _weekday(value: object) -> int:
    name = str(value).strip().lower()
    for number, day in enumerate(_WEEKDAYS):
        if len(name) >= 3 and day.startswith(name):
            return number
    raise ValueError("write days as a list of mon, tue, wed, thu, fri, sat, sun")


def _http_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or re.search(r"[^!-~]", url):
        raise ValueError("write a URL as http://HOST:PORT, in ASCII and with no spaces")
    if parts.username is not None:
        raise ValueError("leave the user name and password out of the URL")
    return url


def _base_url(url: str) -> str:
    if re.search(r"[?#]", _http_url(url)):
        raise ValueError("leave out the query and the fragment")
    return url.rstrip("/")


def _zone_name(name: str) -> str:
    zone_named(name)
    return name


def _endpoint(listen: str) -> str:
    """A Twisted endpoint string, from `HOST:PORT`, a bare port, or such a string."""
    if re.match(r"(tcp6?|ssl|tls|unix|systemd|haproxy):.", listen):
        return listen
    match = re.fullmatch(r"(?:(?:\[([0-9a-fA-F:.]+)\]|([\w.-]*)):)?([0-9]{1,5})", listen, re.ASCII)
    if not match or int(match[3]) > 65535:
        raise ValueError("write HOST:PORT, such as 127.0.0.1:8889, or a Twisted endpoint string")
    if match[1]:
        return f"tcp6:{match[3]}:interface=" + match[1].replace(":", r"\:")
    return f"tcp:{match[3]}:interface={'127.0.0.1' if match[2] is None else match[2] or '0.0.0.0'}"


def _model_name(name: str | None) -> str | None:
    if name is None or name.lower() == "none":
        return None
    if not re.fullmatch(r"[/.~].*|\w[\w.-]*/\w[\w.-]*", name):
        raise ValueError("write a model's OWNER/NAME on Hugging Face, a folder's path that begins with /, or none")
    return name


def _host_pattern(host: str) -> str:
    if not re.fullmatch(r"[\w.*?-]+", host, re.ASCII):
        raise ValueError("write a name such as gpu.example.org or *.ts.net, with no scheme and no port")
    return host.lower()


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
        raise ValueError("write a header's name, such as X-Tenant-Id")
    return name.lower()


def _selector(text: str) -> str:
    Selector.parse(text)
    return text


def _expression(text: str) -> str:
    try:
        jmespath.compile(text)
    except (JMESPathError, RecursionError):
        raise ValueError("write a JMESPath expression, such as state or length(models)") from None
    return text


Minutes = Annotated[int, BeforeValidator(_minutes)]
Size = Annotated[ByteSize, Field(gt=0)]
HeaderName = Annotated[str, AfterValidator(_header_name)]


class Signal(Section):
    """A value on a web page, and a test of it. With no test, it holds when the value is above zero."""

    url: Annotated[str, AfterValidator(_http_url)] = Field(repr=False)
    headers: dict[HeaderName, SecretStr] = Field(default_factory=dict)
    timeout_seconds: PositiveSeconds = 5
    interval_seconds: PositiveSeconds | None = None
    metric: Annotated[str, AfterValidator(_selector)] | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    expression: Annotated[str, AfterValidator(_expression)] | None = Field(default=None, alias="json")
    above: float | None = None
    below: float | None = None
    equals: str | None = Field(default=None, coerce_numbers_to_str=True)

    @model_validator(mode="after")
    def _is_clear(self) -> Self:
        if (self.metric is None) == (self.expression is None):
            raise ValueError("give either a metric, for a Prometheus page, or json, for a JSON one")
        if self.labels and self.metric is None:
            raise ValueError("labels go with a metric")
        if self.equals is not None and (self.above, self.below) != (None, None):
            raise ValueError("test with equals, or with above and below")
        if self.above is not None and self.below is not None and self.above >= self.below:
            raise ValueError("no value is both above and below these; for either one, write two signals")
        return self

    @property
    def name(self) -> str:
        return self.metric or self.expression or ""

    @property
    def test(self) -> Test:
        return Test(0 if (self.above, self.below, self.equals) == (None,) * 3 else self.above, self.below, self.equals)


class WindowSetting(Section):
    start: Minutes
    end: Minutes
    days: frozenset[Annotated[int, BeforeValidator(_weekday)]] = Field(default=EVERY_DAY, min_length=1)
    when: Signal | None = None

    @model_validator(mode="before")
    @classmethod
    def _a_signal_needs_no_times(cls, given: object) -> object:
        whole_day = isinstance(given, dict) and given.get("when") and not {"start", "end"} & set(given)
        return {"start": "00:00", "end": "24:00"} | given if isinstance(given, dict) and whole_day else given

    @model_validator(mode="after")
    def _has_a_length(self) -> Self:
        if self.start == self.end or (self.start, self.end) == (MINUTES_PER_DAY, 0):
            raise ValueError("start and end are the same; for the whole day write 00:00 and 24:00")
        return self

    @cached_property
    def times(self) -> Window:
        return Window(self.start, self.end, self.days)


_NIGHT = WindowSetting.model_validate({"start": "01:00", "end": "07:00"})


class UrgentRule(Section):
    """A rule that makes a write urgent. Every condition that is given must hold."""

    bank: str | None = None
    tag: str | None = None
    synchronous: bool = False

    @model_validator(mode="after")
    def _has_a_condition(self) -> Self:
        if not (self.bank or self.tag or self.synchronous):
            raise ValueError("give the rule a bank, a tag or synchronous: true")
        return self

    def matches(self, bank: str, tags: list[str], synchronous: bool) -> bool:
        return (
            (not self.bank or fnmatchcase(bank, self.bank))
            and (not self.tag or self.tag in tags)
            and (synchronous or not self.synchronous)
        )


class Limits(Section):
    retain_body_bytes: Size = ByteSize(64 << 20)
    retain_items: int = Field(default=10_000, ge=1)
    passthrough_body_bytes: Size = ByteSize(1 << 30)
    json_depth: int = Field(default=64, ge=8, le=200)
    queue_bytes: Size = ByteSize(4 << 30)


class ModelSettings(Section):
    base_url: Annotated[str, AfterValidator(_base_url), AfterValidator(lambda url: url.removesuffix("/v1"))]
    listen: Annotated[str, AfterValidator(_endpoint)] = _endpoint(f"127.0.0.1:{PROXY_PORT}")
    parallel: int | None = Field(default=None, ge=1)
    timeout_seconds: PositiveSeconds | None = None
    elsewhere: tuple[str, ...] = ()
    allowed_hosts: tuple[Annotated[str, AfterValidator(_host_pattern)], ...] = ()

    def is_elsewhere(self, model: str | None) -> bool:
        return model is not None and any(fnmatchcase(model.lower(), pattern.lower()) for pattern in self.elsewhere)

    def allows_host(self, host: str) -> bool:
        return any(fnmatchcase(host, pattern) for pattern in self.allowed_hosts)


def _as_a_list(servers: object) -> object:
    return servers if isinstance(servers, list | tuple) else [] if servers is None else [servers]


def _each_its_own(servers: tuple[ModelSettings, ...]) -> tuple[ModelSettings, ...]:
    for key in ("base_url", "listen"):
        if len({getattr(server, key) for server in servers}) < len(servers):
            raise ValueError(f"give each server its own {key}")
    return servers


class AdminSettings(Section):
    trusted_networks: tuple[IPvAnyNetwork, ...] = (ip_network("127.0.0.0/8"), ip_network("::1"))


class MonitoringSettings(Section):
    bank_labels: bool = False
    log_requests: bool = False


class Settings(Section):
    listen: Annotated[str, AfterValidator(_endpoint)] = _endpoint(f"127.0.0.1:{GATE_PORT}")
    hindsight_base_url: Annotated[str, AfterValidator(_base_url)] = "http://127.0.0.1:8888"
    timezone: Annotated[str, AfterValidator(_zone_name)] | None = None
    proxy_timeout_seconds: PositiveSeconds = 1830
    windows: tuple[WindowSetting, ...] = Field(default=(_NIGHT,), max_length=100)
    drain: DrainSettings = DrainSettings()
    model: Annotated[tuple[ModelSettings, ...], BeforeValidator(_as_a_list), AfterValidator(_each_its_own)] = ()
    busy: tuple[Signal, ...] = ()
    urgent: tuple[UrgentRule, ...] = ()
    recall_queued: bool = True
    embedding_model: Annotated[str | None, AfterValidator(_model_name)] = "Xenova/all-MiniLM-L6-v2"
    report_queued_as_completed: bool = True
    identity_headers: tuple[HeaderName, ...] = ()
    limits: Limits = Limits()
    admin: AdminSettings = AdminSettings()
    monitoring: MonitoringSettings = MonitoringSettings()

    @model_validator(mode="after")
    def _has_a_zone(self) -> Self:
        try:
            _ = self.zone
        except (KeyError, ValueError):
            raise ValueError("timezone: the machine's own is not clear; set yours, as Area/City") from None
        return self

    def differences(self, other: "Settings") -> list[str]:
        return [key for key in type(self).model_fields if getattr(self, key) != getattr(other, key)]

    @cached_property
    def zone(self) -> tzinfo:
        return zone_named(self.timezone) if self.timezone else tzlocal.get_localzone()

    @cached_property
    def window_signals(self) -> list[Signal]:
        return [window.when for window in self.windows if window.when]
