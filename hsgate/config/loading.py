"""From the file and the environment to frozen, validated settings."""

from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError

from hsgate.config.settings import Settings
from hsgate.prose import printable

_OVERRIDES = {
    "hindsight_base_url": "HINDSIGHT_GATE_UPSTREAM",
    "timezone": "HINDSIGHT_GATE_TZ",
    "listen": "HINDSIGHT_GATE_LISTEN",
    "model.base_url": "HINDSIGHT_GATE_MODEL_UPSTREAM",
    "model.listen": "HINDSIGHT_GATE_MODEL_LISTEN",
    "model.timeout_seconds": "HINDSIGHT_GATE_MODEL_TIMEOUT",
}
_NEEDS_A_VALUE = {
    "windows": "list some, or write [] to drain only on flush",
    "embedding_model": "name a model or a folder, or write none",
}
"""The keys for which no value could as well mean none as the default."""
_HINTS = {"\t": "; indent with spaces, not tabs", "`": "; leave out the ``` lines around a recipe"}
_LARGEST_FILE = 256 * 1024


class ConfigError(Exception):
    """One line that names the key and the fix."""


def source_of(key: str, environ: Mapping[str, str]) -> str:
    """What a person must change: the variable if it is set, since it overrides the key."""
    return _OVERRIDES[key] if key in overrides_in(environ) else key


def overrides_in(environ: Mapping[str, str]) -> dict[str, str]:
    """The settings that variables override, by their keys."""
    return {key: value for key, name in _OVERRIDES.items() if (value := environ.get(name, "").strip())}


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
    overrides = overrides_in(environ)
    document = _overridden(_read_yaml(content, source), overrides)
    try:
        return Settings.model_validate(document)
    except ValidationError as error:
        # A misspelt key also shows up as a missing one. The misspelling is the cause.
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    location = problem["loc"]
    if location[:2] == ("model", 0) and not isinstance(document["model"], list):  # One server is read as a list of one.
        location = ("model", *location[2:])
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
    if (overridden := key.replace("[0]", "")) in overrides:
        source = _OVERRIDES[overridden]
    raise ConfigError(
        _one_line(": ".join(filter(None, (source, key, _fix_for(problem["type"], problem["msg"], location)))))
    )


def _overridden(document: dict[str, Any], overrides: Mapping[str, str]) -> dict[str, Any]:
    for key, value in overrides.items():
        section, _, name = key.rpartition(".")
        target = document.setdefault(section, {}) if section else document
        target = target[0] if isinstance(target, list) and target else target  # The first of several servers.
        if isinstance(target, dict):  # Otherwise the file is at fault, and that is reported.
            target[name] = value
    return document


class _Loader(yaml.BaseLoader):
    """Reads every scalar as text, so that `22:00` is a time and not YAML's base-60 number 1320."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self.buffer: str = self.buffer.replace("\N{NO-BREAK SPACE}", " ")  # As pasted from a web page.

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, value in node.value:
            if key.value in seen:
                problem = f"{key.value} is set twice; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
            if isinstance(value, yaml.ScalarNode) and not value.style and value.value in ("", "~", "null"):
                if advice := _NEEDS_A_VALUE.get(key.value):
                    problem = f"{key.value} has no value; {advice}"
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
        hint = next((hint for character, hint in _HINTS.items() if repr(character) in str(error.problem)), "")
        raise ConfigError(_one_line(f"{source}:{line} {error.problem}{hint}")) from None
    except yaml.YAMLError:
        raise ConfigError(f"{source}: holds bytes that are not text; save it as UTF-8") from None
    except (RecursionError, ValueError, OverflowError):
        raise ConfigError(f"{source}: not readable as YAML; compare it with the example config.yaml") from None
    if not isinstance(document, dict):
        raise ConfigError(f"{source}: write one `key: value` on each line, with a space after the colon")
    return document


def _fix_for(kind: str, message: str, location: tuple[int | str, ...]) -> str:
    if kind == "extra_forbidden":
        return _fix_for_unknown_key(str(location[-1]).lower(), location[:-1])
    if kind in ("tuple_type", "frozen_set_type"):
        return "write a list, such as [a, b], or one `- entry` on each line"
    if kind == "dict_type":
        return "write `name: value` pairs, such as {name: value}"
    if kind == "model_type":
        return f"write `key: value` pairs here, out of {', '.join(_keys_at(location))}"
    if kind == "missing":
        return "missing; add it"
    return message.removeprefix("Value error, ").replace("Input should be", "must be")


def _fix_for_unknown_key(key: str, location: tuple[int | str, ...]) -> str:
    """Advice for an unknown key. It suggests another only for a slip of the keyboard, not for a likeness."""
    keys = _keys_at(location)
    homes = [f"under {name}" for name in Settings.model_fields if key in _keys_at((name,)) and not _is_list(name)]
    if key in Settings.model_fields:
        homes.append("at the top, with no indent")
    if homes and not any(key in each for each in keys):
        return f"this key belongs {' or '.join(homes)}"
    guesses = [each for each in get_close_matches(key, keys, cutoff=0.8) if abs(len(each) - len(key)) <= 1]
    return f"unknown key; did you mean {guesses[0]}?" if guesses else f"unknown key; use one of {', '.join(keys)}"


def _is_list(name: str) -> bool:
    return name != "model" and get_origin(Settings.model_fields[name].annotation) is tuple


def _keys_at(location: tuple[int | str, ...]) -> list[str]:
    section: Any = Settings
    for part in location:
        if isinstance(part, str):
            section = section.model_fields[part].annotation
            section = next(iter(get_args(section)), section)  # What a list or an optional key holds.
    is_section = isinstance(section, type) and issubclass(section, BaseModel)
    return [field.alias or name for name, field in section.model_fields.items()] if is_section else []


def _one_line(text: str) -> str:
    return printable(text[:400])
