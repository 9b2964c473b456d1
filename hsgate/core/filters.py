"""Which documents a listing holds, and how it shows them."""

from collections.abc import Sequence
from dataclasses import dataclass

from hsgate.core.tags import matches
from hsgate.core.times import epoch
from hsgate.core.writes import Json

_LISTED = (
    "id",
    "bank_id",
    "content_hash",
    "created_at",
    "updated_at",
    "memory_unit_count",
    "tags",
    "retain_params",
    "document_metadata",
)


@dataclass(frozen=True, slots=True)
class Filter:
    """The conditions of `GET .../documents`, less those that the Hindsight behind the gate ignores."""

    tags: frozenset[str] = frozenset()
    tags_match: str = "any_strict"
    search: str = ""
    searches_text: bool = True
    time_field: str = "updated_at"
    start: float | None = None
    end: float | None = None

    @property
    def needs_only_search(self) -> bool:
        return not self.tags and self.tags_match != "exact" and self.start is None and self.end is None

    def admits(self, tags: Sequence[str], moment: float) -> bool:
        """Apart from the search."""
        in_time = (self.start is None or moment >= self.start) and (self.end is None or moment < self.end)
        return in_time and matches(self.tags, self.tags_match, tags)

    def matched_fields(self, name: str, *, in_text: bool) -> list[str]:
        found = {"id": self.search.lower() in name.lower(), "original_text": self.searches_text and in_text}
        return [field for field, matched in found.items() if matched and self.search]

    def row(self, document: Json) -> Json:
        in_text = self.search.lower() in (document["original_text"] or "").lower()
        return row_of(document) | {"matched_fields": self.matched_fields(document["id"], in_text=in_text)}

    def holds(self, row: Json) -> bool:
        return self.admits(row["tags"], epoch(row[self.time_field])) and bool(row["matched_fields"] or not self.search)


def row_of(document: Json) -> Json:
    """A document as a listing shows it."""
    length = len(document["original_text"]) if document["original_text"] else document.get("text_length") or 0
    return {key: document.get(key) for key in _LISTED} | {"text_length": length}
