"""The jobs whose model calls give way to people, and the marks by which Hindsight's calls show their job.

A call has no header or field for that, so the marks are words of its prompts. A prompt also quotes what users have
written, which may be any words, so each mark counts only in the place where Hindsight puts it. A test pins the marks on
each release.
"""

import re
from enum import StrEnum, auto

from hsgate.queue.model import Json

DEFAULT_TIMEOUT = 120
"""The seconds that Hindsight gives a call, unless it is told otherwise."""
ADVISED_TIMEOUT = 1800

_PROBES = ("Say 'ok'", "test")
_SYSTEM, _USER = "### System:\n", "### User:\n"  # LiteLLM joins the messages with these for Ollama's `/api/generate`.
_EXTRACTION = ("Extract SIGNIFICANT facts from text.", "Extract facts from text into structured format")
_CONSOLIDATION = ("You keep a long-term memory.", "You are a memory consolidation system.")
_DELTA = ("You are integrating *new information*", "You are removing *retracted information*")
_SCHEMA = re.compile(r"\A\s*You must respond with valid JSON matching this schema:\n\{.*?\n\}\s*", re.DOTALL)
_CHECK_FOR_DUPLICATES = "You reconcile long-term memory observations. A NEW observation"
_PAGE = '\n## Additional Context\nYou are writing a document called "'
_FINAL_PROMPT = "## Memory Bank Context\n"


class ModelJob(StrEnum):
    RETAIN = auto()
    CONSOLIDATION = auto()
    REFRESH = auto()
    BACKGROUND = auto()
    """The work of any other program that asks to give way."""
    WARM_UP = auto()
    """A call of the gate's own, for one token at most, which loads a model or a conversation."""


HINDSIGHTS_JOBS = (ModelJob.RETAIN, ModelJob.CONSOLIDATION, ModelJob.REFRESH)


def is_probe(request: Json) -> bool:
    """Whether a request is the tiny call that Hindsight makes as it starts."""
    texts = texts_of(request)
    return len(texts) == 1 and texts[0].strip() in _PROBES


def job_of(request: Json) -> ModelJob | None:
    """The job that a call is marked with. A reflect's calls have no mark, and neither have some of a refresh's."""
    first, second, *_ = [*texts_of(request), "", ""]
    if first.startswith(_EXTRACTION):
        return ModelJob.RETAIN
    if first.startswith(_CONSOLIDATION) or _SCHEMA.sub("", first + second).startswith(_CHECK_FOR_DUPLICATES):
        return ModelJob.CONSOLIDATION
    # A refresh names its page in the system prompt, or in the first section after the bank's in the final prompt.
    ends_the_bank_section = second.startswith(_FINAL_PROMPT) and second.startswith(_PAGE, second.find("\n## "))
    return (
        ModelJob.REFRESH if first.startswith(_DELTA) or (second and _PAGE in first) or ends_the_bank_section else None
    )


def texts_of(request: Json) -> list[str]:
    """The texts of a request's messages, in OpenAI's, Anthropic's or Ollama's form."""
    if isinstance(prompt := request.get("prompt"), str):
        return [text for text in prompt.removeprefix(_SYSTEM).split(_USER, 1) if text]
    return _texts_in([request.get("system"), request.get("messages")])


def _texts_in(value: object) -> list[str]:
    if isinstance(value, list):
        return [text for each in value for text in _texts_in(each)]
    if isinstance(value, dict):
        return _texts_in(value.get("content") or value.get("text"))
    return [value] if isinstance(value, str) and value else []
