"""Which documents a listing holds, and how it shows them."""

from collections.abc import Sequence
from dataclasses import dataclass

from hsgate.core.times import epoch
from hsgate.core.writes import Json

_LISTED = ("id", "bank_id", "content_hash", "created_at", "updated_at", "memory_unit_count", "tags")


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
    def needs_only_tags(self) -> bool:
        return not self.search and self.start is None and self.end is None

    def admits_tags(self, tags: Sequence[str]) -> bool:
        if self.tags_match == "exact":
            return self.tags == set(tags)
        if not self.tags or not tags:
            return not self.tags or not self.tags_match.endswith("_strict")
        return self.tags <= set(tags) if self.tags_match.startswith("all") else not self.tags.isdisjoint(tags)

    def matched_fields(self, document: Json) -> list[str]:
        fields = ("id", "original_text") if self.searches_text else ("id",)
        return [name for name in fields if self.search and self.search.lower() in (document[name] or "").lower()]

    def admits(self, document: Json) -> bool:
        moment = epoch(document[self.time_field])
        return (
            self.admits_tags(document["tags"])
            and (not self.search or bool(self.matched_fields(document)))
            and (self.start is None or moment >= self.start)
            and (self.end is None or moment < self.end)
        )

    def row(self, document: Json) -> Json:
        """A document as a listing shows it."""
        return {key: document[key] for key in _LISTED} | {
            "text_length": len(document["original_text"] or ""),
            "retain_params": document.get("retain_params"),
            "document_metadata": document.get("document_metadata"),
            "matched_fields": self.matched_fields(document),
        }
