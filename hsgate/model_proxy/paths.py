"""Whose a request to the model server is, and whether it uses the GPU."""

import re
from dataclasses import dataclass
from urllib.parse import unquote_to_bytes

from hsgate.hindsight.jobs import HINDSIGHTS_JOBS, ModelJob
from hsgate.queue.model import Json

_PREFIX = re.compile(rb"/(hindsight|%b)(/.*)" % "|".join([*HINDSIGHTS_JOBS, ModelJob.BACKGROUND]).encode(), re.DOTALL)
_EXTRA_V1 = re.compile(rb"^/v1(?=/v1/|/api/)")  # Anthropic's and Ollama's clients add their whole path to a base URL.
# A server may answer these only between two batches, so they are nobody even when they are slow.
_HARMLESS_READS = re.compile(
    rb"(/|\.\w+|/(models?(/.*)?|tags|ps|version|health.*|ready\w*|live\w*|ping|metrics|props|slots|running"
    rb"|events|logs(/.*)?|\w*info|ui(/.*)?))$"
)
_HARMLESS_POSTS = re.compile(
    rb"/((de)?tokenize|count_tokens|apply-template|api/(show|pull|push|create|copy|blobs/.*))/*$"
)
_HINDSIGHTS_BATCH = 512
_EMBEDS = re.compile(rb"/(embed(dings?)?|rerank(ing)?)/*$")


@dataclass(frozen=True, slots=True)
class ModelPath:
    uri: bytes
    """The target to send to the model server."""
    job: ModelJob | None
    """The job that the path names."""
    is_hindsights: bool
    uses_gpu: bool
    """False for what is known to be harmless, and for Hindsight's embeddings, which a recall needs too."""

    @property
    def may_give_way(self) -> bool:
        return self.uses_gpu and (self.is_hindsights or self.job is not None)


def read_path(method: bytes, uri: bytes) -> ModelPath:
    prefix = None
    if match := _PREFIX.fullmatch(uri):
        prefix, uri = match[1].decode(), match[2]
    job = None if prefix in (None, "hindsight") else ModelJob(prefix or "")
    is_hindsights = prefix not in (None, ModelJob.BACKGROUND)
    uri = _EXTRA_V1.sub(b"", uri)
    path = unquote_to_bytes(uri.partition(b"?")[0])
    if method == b"POST":
        is_harmless = bool(_HARMLESS_POSTS.search(path) or (is_hindsights and _EMBEDS.search(path)))
    else:
        is_harmless = method in (b"HEAD", b"OPTIONS", b"DELETE") or bool(_HARMLESS_READS.search(path))
    return ModelPath(uri, job, is_hindsights, uses_gpu=not is_harmless)


def is_ollamas_own(uri: bytes) -> bool:
    return uri.partition(b"?")[0].endswith((b"/api/chat", b"/api/generate"))


def only_keeps_warm(uri: bytes, request: Json) -> bool:
    """Whether a request has no prompt, with which Ollama only loads or unloads its model."""
    return is_ollamas_own(uri) and "model" in request and not (request.get("prompt") or request.get("messages"))


def without_hindsights_batch(uri: bytes, request: Json) -> Json | None:
    """A request without the `num_batch` that Hindsight always sends, for which Ollama would load its model again."""
    options = request.get("options")
    if not (is_ollamas_own(uri) and isinstance(options, dict) and options.get("num_batch") == _HINDSIGHTS_BATCH):
        return None
    return request | {"options": {name: value for name, value in options.items() if name != "num_batch"}}
