"""From the file and the environment to frozen, validated settings."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property
from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, Any, Self, get_args
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo, available_timezones

import platformdirs
import tzlocal
import yaml
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    IPvAnyNetwork,
    ValidationError,
    model_validator,
)

from hsgate.core.pace import Pace, PositiveSeconds, Section
from hsgate.core.windows import EVERY_DAY, MINUTES_PER_DAY, Schedule, Window

_OVERRIDES = {
    "hindsight_base_url": "HINDSIGHT_GATE_UPSTREAM",
    "timezone": "HINDSIGHT_GATE_TZ",
    "listen": "HINDSIGHT_GATE_LISTEN",
}
NEEDS_RESTART = ("listen", "hindsight_base_url", "identity_headers")
_LARGEST_FILE = 256 * 1024
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")


class ConfigError(Exception):
    """One line that names the key and the mend."""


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
        raise ValueError("write a URL such as http://127.0.0.1:8888")
    if parts.username is not None:
        raise ValueError("leave the user name and password out of the URL")
    return url


def _base_url(url: str) -> str:
    if re.search(r"[?#]", _http_url(url)):
        raise ValueError("leave out the query and the fragment")
    return url.rstrip("/")


def _zone_name(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        guess = get_close_matches(name.title(), available_timezones(), 1, 0.5) or ["Europe/Berlin"]
        raise ValueError(f"write an IANA time zone such as {guess[0]}") from None
    return name


def _endpoint(listen: str) -> str:
    """`HOST:PORT` and a bare port become Twisted endpoint strings."""
    if re.match(r"(tcp6?|ssl|tls|unix|systemd|haproxy):.", listen):
        return listen
    match = re.fullmatch(r"(?:(?:\[([0-9a-fA-F:.]+)\]|([\w.-]*)):)?([0-9]{1,5})", listen, re.ASCII)
    if not match or int(match[3]) > 65535:
        raise ValueError("write HOST:PORT, such as 127.0.0.1:8889, or a Twisted endpoint string")
    if match[1]:
        return f"tcp6:{match[3]}:interface=" + match[1].replace(":", r"\:")
    return f"tcp:{match[3]}:interface={'127.0.0.1' if match[2] is None else match[2] or '0.0.0.0'}"


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
        raise ValueError("write a header's name, such as X-Tenant-Id")
    return name.lower()


Minutes = Annotated[int, BeforeValidator(_minutes)]
Size = Annotated[ByteSize, Field(gt=0)]


class WindowSetting(Section):
    start: Minutes
    end: Minutes
    days: frozenset[Annotated[int, BeforeValidator(_weekday)]] = Field(default=EVERY_DAY, min_length=1)

    @model_validator(mode="after")
    def _has_a_length(self) -> Self:
        if self.start == self.end or (self.start, self.end) == (MINUTES_PER_DAY, 0):
            raise ValueError("start and end are the same; for the whole day write 00:00 and 24:00")
        return self


_NIGHT = WindowSetting.model_validate({"start": "01:00", "end": "07:00"})


class Probe(Section):
    url: Annotated[str, AfterValidator(_http_url)]
    metric: str = Field(pattern=r"^[a-zA-Z_:][a-zA-Z0-9_:]*$")
    above: float = 0
    labels: dict[str, str] = Field(default_factory=dict)


class UrgentRule(Section):
    """Every condition that is given must hold."""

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


class Admin(Section):
    trusted_networks: tuple[IPvAnyNetwork, ...] = (ip_network("127.0.0.0/8"), ip_network("::1"))


class Monitoring(Section):
    bank_labels: bool = False
    log_requests: bool = False


class Settings(Section):
    listen: Annotated[str, AfterValidator(_endpoint)] = _endpoint("127.0.0.1:8889")
    hindsight_base_url: Annotated[str, AfterValidator(_base_url)] = "http://127.0.0.1:8888"
    timezone: Annotated[str, AfterValidator(_zone_name)] | None = None
    proxy_timeout_seconds: PositiveSeconds = 1830
    windows: tuple[WindowSetting, ...] = Field(default=(_NIGHT,), max_length=100)
    drain: Pace = Pace()
    busy: tuple[Probe, ...] = ()
    urgent: tuple[UrgentRule, ...] = ()
    report_queued_as_completed: bool = False
    identity_headers: tuple[Annotated[str, AfterValidator(_header_name)], ...] = ()
    limits: Limits = Limits()
    admin: Admin = Admin()
    monitoring: Monitoring = Monitoring()

    @model_validator(mode="after")
    def _idle_needs_probes(self) -> Self:
        if self.drain.idle_seconds and not self.busy:
            raise ValueError("drain.idle_seconds: add a probe under busy, or nothing can show that the GPU is idle")
        return self

    @cached_property
    def schedule(self) -> Schedule:
        zone = ZoneInfo(self.timezone) if self.timezone else tzlocal.get_localzone()
        return Schedule(tuple(Window(window.start, window.end, window.days) for window in self.windows), zone)


def config_path(option: str | None, environ: Mapping[str, str]) -> Path | None:
    chosen = option or environ.get("HINDSIGHT_GATE_CONFIG")
    return Path(chosen).expanduser().absolute() if chosen else None


def data_folder(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("HINDSIGHT_GATE_DATA") or platformdirs.user_state_dir("hsgate")).expanduser().absolute()


def load(path: Path | None, environ: Mapping[str, str]) -> Settings:
    if path is None:
        return parse(b"", environ)
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}; give the path of a config file") from None
    return parse(content, environ, str(path))


def parse(content: bytes, environ: Mapping[str, str], source: str = "config") -> Settings:
    overrides = {key: value for key, name in _OVERRIDES.items() if (value := environ.get(name, "").strip())}
    try:
        return Settings.model_validate(_read_yaml(content, source) | overrides)
    except ValidationError as error:
        # A misspelt key also shows up as a missing one. The misspelling is the cause.
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    location = problem["loc"]
    if location and location[0] in overrides:
        source = _OVERRIDES[str(location[0])]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
    raise ConfigError(
        _one_line(": ".join(filter(None, (source, key, _mend(problem["type"], problem["msg"], location)))))
    )


class _Loader(yaml.BaseLoader):
    """Reads every scalar as text, so that `22:00` is a time and not YAML's base-60 number 1320."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, value in node.value:
            if key.value in seen:
                problem = f"{key.value} is set twice; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
            if isinstance(value, yaml.ScalarNode) and not value.style and value.value in ("", "~", "null"):
                if key.value == "windows":
                    problem = "windows has no value; list some, or write [] to drain only on flush"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                del mapping[key.value]
        return mapping


def _read_yaml(content: bytes, source: str) -> dict[str, Any]:
    if len(content) > _LARGEST_FILE:
        raise ConfigError(f"{source}: larger than {_LARGEST_FILE // 1024} KiB; give the path of a config file")
    try:
        document = yaml.load(content, _Loader) or {}
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}:" if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        raise ConfigError(_one_line(f"{source}:{line} {error.problem}{hint}")) from None
    except yaml.YAMLError:
        raise ConfigError(f"{source}: holds bytes that are not text; save it as UTF-8") from None
    except (RecursionError, ValueError, OverflowError):
        raise ConfigError(f"{source}: not readable as YAML; compare it with the example config.yaml") from None
    if not isinstance(document, dict):
        raise ConfigError(f"{source}: write one `key: value` on each line, with a space after the colon")
    return document


def _mend(kind: str, message: str, location: tuple[int | str, ...]) -> str:
    if kind == "extra_forbidden":
        keys = _keys_at(location[:-1])
        guess = get_close_matches(str(location[-1]).lower(), keys, 1)
        return f"unknown key; did you mean {guess[0]}?" if guess else f"unknown key; use one of {', '.join(keys)}"
    if kind in ("tuple_type", "frozen_set_type"):
        return "write a list, such as [a, b], or one `- entry` on each line"
    if kind == "model_type":
        return f"write `key: value` pairs here, out of {', '.join(_keys_at(location))}"
    if kind == "missing":
        return "missing; add it"
    return message.removeprefix("Value error, ").replace("Input should be", "must be")


def _keys_at(location: tuple[int | str, ...]) -> list[str]:
    section: Any = Settings
    for part in location:
        section = get_args(section)[0] if isinstance(part, int) else section.model_fields[part].annotation
    return list(section.model_fields)


def _one_line(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:400])
