"""What the gate can learn of a Hindsight: how it is, and where its release differs from others."""

import re
from dataclasses import dataclass, field
from enum import StrEnum, auto

from hsgate.queue.model import Json

SAYS_UNHEALTHY = "it says so"


class Condition(StrEnum):
    UP = auto()
    UNREACHABLE = auto()
    NOT_HINDSIGHT = auto()
    UNHEALTHY = auto()
    """Hindsight runs, but says that it cannot work, or answers only what needs no database."""


@dataclass(frozen=True, slots=True)
class Observation:
    condition: Condition
    cause: str | None = None
    needs_key: bool | None = None
    """Whether it needs a key. None if that was not asked, or not answered."""
    version: bytes | None = field(default=None, repr=False)
    """The answer to `/version`, if that was Hindsight's."""


@dataclass(frozen=True, slots=True)
class Capabilities:
    """Where Hindsight's releases differ. One that has not said what it is, is taken to be the newest."""

    supported: bool = True
    shared_ids: bool = True
    joins_in_new_documents: bool = True
    """Whether conversations that one retain appends become one, and not a line each, even in a new document."""
    content_blocks: bool = True
    lists_by_update: bool = True
    lists_by_time: bool = True
    searches_text: bool = True
    uploads: bool = True
    documents_in_turn: bool = False
    has_worker: bool = True
    """Whether a worker runs in the API's own process."""

    @staticmethod
    def of(version_reply: Json) -> "Capabilities":
        number = tuple(map(int, re.findall(r"[0-9]{1,9}", str(version_reply.get("api_version")))[:3]))
        if not number:
            return Capabilities()
        features = version_reply.get("features") or {}
        return Capabilities(
            supported=number >= (0, 8, 6),
            shared_ids=number >= (0, 9, 1),
            joins_in_new_documents=number >= (1, 0, 0),
            content_blocks=number >= (0, 10, 0),
            lists_by_update=number >= (0, 9, 0),
            lists_by_time=number >= (0, 10, 1),
            documents_in_turn=number < (0, 10, 0),
            searches_text=number >= (1, 1, 0),
            uploads=features.get("file_upload_api") is not False,
            has_worker=features.get("worker") is not False,
        )
