"""A passage: a few hundred characters of queued text, which a recall finds and shows as it would a fact."""

import base64
import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from hsgate.queue.model import Json
from hsgate.recall.transcripts import Line

PASSAGE_CHARS = 600
_BREAK = re.compile(r".*[.!?]\s|.*[。！？]|.*\s", re.DOTALL)  # noqa: RUF001
_ID = re.compile(r"queued-[0-9a-f]{16}-([\w-]+)", re.ASCII)
_FIELDS_OF_A_FACT = ("entities", "occurred_start", "occurred_end", "chunk_id", "source_fact_ids", "scores")


@dataclass(frozen=True, slots=True)
class Passage:
    text: str = field(repr=False)
    document: str
    date: str | None
    context: str | None = field(repr=False)
    tags: list[str]
    metadata: dict[str, str] | None = field(repr=False)
    whole: str = field(default="", repr=False)
    """The text of which `text` is an excerpt."""

    @property
    def id(self) -> str:
        """The passage's id. It spells out the document, so that an error can name that even after delivery."""
        digest = hashlib.sha256(self.whole.encode()).hexdigest()[:16]
        return f"queued-{digest}-{base64.urlsafe_b64encode(self.document.encode()).decode().rstrip('=')}"

    def as_result(self, type_field: str, fact_type: str) -> Json:
        return dict.fromkeys(_FIELDS_OF_A_FACT) | {
            "id": self.id,
            "text": self.text,
            type_field: fact_type,
            "context": self.context,
            "mentioned_at": self.date,
            "document_id": self.document,
            "metadata": self.metadata or {},
            "tags": self.tags,
            "queued": True,
        }


def document_of(passage_id: str) -> str | None:
    """The document in a passage's id, or None if it is not such an id."""
    if not (found := _ID.fullmatch(passage_id)):
        return None
    try:
        return base64.urlsafe_b64decode(found[1] + "==").decode()
    except ValueError:
        return None


def text_of(lines: Iterable[Line]) -> str:
    return "\n".join(f"{label}: {text}" if label else text for label, text in lines)


def pack(lines: Iterable[tuple[int, Line]]) -> Iterator[tuple[int, list[Line]]]:
    """Pack lines into passages. Each line comes with the number of its source, and a passage with that of its first."""
    source, room = 0, 0
    passage: list[Line] = []
    for number, line in lines:
        label_chars = len(line.label) + len(": ") if line.label else 0
        for piece in _pieces(line.text, PASSAGE_CHARS - label_chars):
            if passage and label_chars + len(piece) > room:
                yield source, passage
                passage = []
            if not passage:
                source, room = number, PASSAGE_CHARS
            passage.append(Line(line.label, piece))
            room -= label_chars + len(piece) + len("\n")
    if passage:
        yield source, passage


def _pieces(line: str, most: int) -> Iterator[str]:
    """A long line in pieces, each cut after a sentence if there is one, or else after a word."""
    start = 0
    while len(line) - start > most:
        found = _BREAK.match(line, start + most // 3, start + most)
        end = found.end() if found else start + most
        if piece := line[start:end].strip():
            yield piece
        start = end
    yield line[start:].strip()
