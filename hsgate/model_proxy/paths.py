"""Whose a request to the model server is, and whether it generates text."""

import re
from dataclasses import dataclass
from urllib.parse import unquote_to_bytes

from hsgate.hindsight.jobs import ModelJob

_JOB = re.compile(rb"/(%b)(/.*)" % "|".join(ModelJob).encode(), re.DOTALL)
# OpenAI's, Anthropic's, Ollama's, llama.cpp's, SGLang's and TGI's, and Google's.
_GENERATES = re.compile(
    rb"(/(completions?|responses|messages|chat|generate|infill|generate_stream)|:(streamG|g)enerateContent)/*$"
)


@dataclass(frozen=True, slots=True)
class ModelPath:
    job: ModelJob | None
    """The job that the path names, or None for a person's request."""
    uri: bytes
    """The target to send to the model server."""
    generates: bool


def read_path(method: bytes, uri: bytes) -> ModelPath:
    job = None
    if match := _JOB.fullmatch(uri):
        job, uri = ModelJob(match[1].decode()), match[2]
    path = unquote_to_bytes(uri.partition(b"?")[0])
    return ModelPath(job, uri, generates=method == b"POST" and _GENERATES.search(path) is not None)
