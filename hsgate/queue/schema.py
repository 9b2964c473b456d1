"""Hindsight's retain request. Like Hindsight's it is a pydantic model, so coercions and errors come out the same."""

import base64
import json
import uuid
from datetime import MAXYEAR, MINYEAR, datetime
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

T = TypeVar("T")
# Each error takes far more memory than the value that caused it, so a list reports only its first.
Many = Annotated[list[T], Field(fail_fast=True)]


def parse_timestamp(value: object) -> datetime | Literal["unset"] | None:
    if value is None or value == "":
        return None
    if not isinstance(value, str):
        raise ValueError(f"timestamp must be a string, got {type(value).__name__}")
    if value.lower() == "unset":
        return "unset"
    try:
        moment = datetime.fromisoformat(value.replace("Z", "+00:00"))
    except ValueError:
        raise ValueError("timestamp must be ISO 8601, like '2024-01-15T10:30:00Z', or 'unset'") from None
    if moment.year in (MINYEAR, MAXYEAR):
        raise ValueError(f"year {moment.year} is not a real date; send one, or 'unset'")
    return moment


def date_of(timestamp: str | None) -> str | None:
    """One spelling for each timestamp, so that one that was sent can be compared with one that is stored."""
    try:
        moment = parse_timestamp(timestamp)
    except ValueError:
        return None
    return moment.isoformat() if isinstance(moment, datetime) else moment


def _listed(tags: object) -> object:
    """Tags as a list. MCP bridges send a list as JSON text, and a lone tag as itself."""
    if not isinstance(tags, str):
        return tags
    try:
        parsed = json.loads(tags)
    except (ValueError, RecursionError):
        return [tags]
    return parsed if isinstance(parsed, list) else [tags]


def _canonical_uuid(value: str) -> str:
    try:
        return str(uuid.UUID(value))
    except ValueError:
        raise ValueError("operation_id must be a valid UUID") from None


class AttachmentSource(BaseModel):
    type: Literal["base64"] = "base64"
    media_type: str = Field(pattern=r"^[\w.+-]+/[\w.+-]+$")
    data: str

    @property
    def decodes(self) -> bool:
        try:
            return bool(base64.b64decode(self.data, validate=True))
        except ValueError:
            return False


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str


class AttachmentBlock(BaseModel):
    type: Literal["image", "file"]
    source: AttachmentSource
    filename: str | None = None


Content = str | Many[Annotated[TextBlock | AttachmentBlock, Field(discriminator="type")]]


def _not_blank(content: Content) -> Content:
    texts = [content] if isinstance(content, str) else [getattr(block, "text", "attached") for block in content]
    if all(not text or text.isspace() for text in texts):
        raise ValueError("content cannot be empty")
    return content


class Entity(BaseModel):
    text: str
    type: str | None = None


class Item(BaseModel):
    content: Annotated[Content, AfterValidator(_not_blank)]
    timestamp: Annotated[Any, BeforeValidator(parse_timestamp)] = None
    context: str | None = None
    metadata: Annotated[dict[str, str], Field(fail_fast=True)] | None = None
    document_id: str | None = None
    entities: Many[Entity] | None = None
    resolve_entities: bool = True
    tags: Annotated[Many[str] | None, BeforeValidator(_listed)] = None
    observation_scopes: Literal["per_tag", "combined", "all_combinations", "shared"] | Many[Many[str]] | None = None
    strategy: str | None = None
    update_mode: Literal["replace", "append"] | None = None


class RetainRequest(BaseModel):
    items: Many[Item]
    asynchronous: bool = Field(default=False, alias="async")
    document_tags: Many[str] | None = None
    operation_id: Annotated[str, AfterValidator(_canonical_uuid)] | None = None
