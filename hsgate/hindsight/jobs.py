"""The jobs whose model calls give way to people, and the marks by which Hindsight's calls show their job.

A call has no header or field for that, so the marks are words of its prompts. A test pins them on each release.
"""

import re
from dataclasses import dataclass, field
from enum import StrEnum, auto

from hsgate.queue.model import Json

CALL_TIMEOUT = 120
"""Hindsight's default."""

_PROBES = ("Say 'ok'", "test")
_EXTRACTION = re.compile(
    r"Extract facts from the following (?:text )?chunk\.\n\nChunk: \d+/\d+\nEvent Date: [^(\n]*(?:\((\S+)\))?\n"
)
_FIRST_LINE_OF_CHUNK = re.compile(r"\n\n(?:Content|Text):\n\s*(.*)")
_CONSOLIDATION = re.compile(r"(?:### System:\n)?You (?:keep a long-term memory\.|are a memory consolidation system\.)")
_RECONCILIATION = "You reconcile long-term memory observations. A NEW observation"
_REFRESH = re.compile(
    r'## (?:Additional )?Context\nYou are writing a document called "'
    r"|You are (?:integrating \*new|removing \*retracted) information\*"
)


class ModelJob(StrEnum):
    RETAIN = auto()
    CONSOLIDATION = auto()
    REFRESH = auto()
    BACKGROUND = auto()
    """The work of any other program that asks to give way."""


@dataclass(frozen=True, slots=True)
class Marks:
    job: ModelJob | None = None
    is_probe: bool = False
    """Whether it is the tiny call that Hindsight makes as it starts."""
    event_date: str | None = None
    """For an extraction, the timestamp of its item. None if that is unset."""
    first_line: str = field(default="", repr=False)
    """For an extraction, the first line of its text."""
    is_between_writes: bool = False
    """Whether Hindsight may have stored half of a result, which it would store again if this call failed."""


def marks_of(request: Json) -> Marks:
    texts = _texts_in([request.get("system"), request.get("messages"), request.get("prompt")])
    prompt = "\n".join(texts)
    if prompt.removeprefix("### User:\n").strip() in _PROBES:
        return Marks(is_probe=True)
    if _CONSOLIDATION.match(prompt):
        return Marks(ModelJob.CONSOLIDATION)
    # A reflect's prompt quotes memories, which may hold any words. Only an extraction also asks for a `fact_type`.
    if (found := _EXTRACTION.search(prompt)) and "fact_type" in prompt[: found.start()]:
        chunk = _FIRST_LINE_OF_CHUNK.search(prompt, found.end())
        return Marks(ModelJob.RETAIN, event_date=found[1], first_line=chunk[1] if chunk else "")
    if len(texts) == 1 and _RECONCILIATION in prompt:
        return Marks(ModelJob.CONSOLIDATION, is_between_writes=True)
    return Marks(ModelJob.REFRESH if _REFRESH.search(prompt) else None)


def _texts_in(value: object) -> list[str]:
    """The texts of messages in OpenAI's, Anthropic's or Ollama's form."""
    if isinstance(value, list):
        return [text for each in value for text in _texts_in(each)]
    if isinstance(value, dict):
        return _texts_in(value.get("content") or value.get("text"))
    return [value] if isinstance(value, str) and value else []
