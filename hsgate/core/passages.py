"""Queued text as passages: a few hundred characters of prose each, to be searched and shown."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

PASSAGE_CHARS = 600
_SPEAKER = ("role", "speaker", "author", "sender", "from")
_SAID = ("content", "text", "message", "parts", "value")
_NOT_PROSE = {"type", "id", "tool_use_id", "tool_call_id", "signature", "data"}
_ATTACHMENT = re.compile(r"⟦hs-att:\w+⟧")
_BREAK = re.compile(r".*[.!?]\s|.*[。！？]|.*\s", re.DOTALL)  # noqa: RUF001


def lines_of(text: str) -> Iterator[str]:
    """JSON and JSON Lines become `role: text` lines. No line is longer than a passage."""
    whole = _parsed(text)
    for part in [whole] if whole is not None else (_parsed(line) or line for line in text.split("\n")):
        for speaker, said in _turns(part, ""):
            label = f"{speaker[:60]}: " if speaker else ""
            for line in filter(None, (line.strip() for line in _ATTACHMENT.sub("", said).split("\n"))):
                yield from (label + piece for piece in _pieces(line, PASSAGE_CHARS - len(label)))


def pack(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Whole lines, as many as fit. Each comes with the number of its source, and a passage with that of its first."""
    source, passage = 0, ""
    for number, line in lines:
        if passage and len(passage) + 1 + len(line) > PASSAGE_CHARS:
            yield source, passage
            passage = ""
        source, passage = (source, f"{passage}\n{line}") if passage else (number, line)
    if passage:
        yield source, passage


def _parsed(text: str) -> Any:
    try:
        return json.loads(text) if text.lstrip()[:1] in ("[", "{") else None
    except (ValueError, RecursionError):
        return None


def _turns(value: Any, speaker: str, depth: int = 0) -> Iterator[tuple[str, str]]:
    if depth > 32 or value is None:
        return
    if isinstance(value, list):
        for element in value:
            yield from _turns(element, speaker, depth + 1)
    elif not isinstance(value, dict):
        yield speaker, str(value).encode(errors="ignore").decode()  # An escape can spell a lone surrogate.
    else:
        speaker = next((value[key] for key in _SPEAKER if isinstance(value.get(key), str)), speaker)
        speaker = speaker.encode(errors="ignore").decode()
        if said := [value[key] for key in _SAID if value.get(key)]:
            yield from _turns(said, speaker, depth + 1)
            return
        for key, element in value.items():
            if key not in _NOT_PROSE and key not in _SPEAKER:
                yield from _turns(element, speaker or key.encode(errors="ignore").decode(), depth + 1)


def _pieces(line: str, most: int) -> Iterator[str]:
    """Cut after a sentence if there is one, or else after a word."""
    start = 0
    while len(line) - start > most:
        found = _BREAK.match(line, start + most // 3, start + most)
        end = found.end() if found else start + most
        yield line[start:end].strip()
        start = end
    yield line[start:].strip()
