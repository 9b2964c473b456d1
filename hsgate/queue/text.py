"""Text as Hindsight stores it: the characters that it drops, and how it joins an append."""

import base64
import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

_DROPPED = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ud800-\udfff]")
_SLICE = 1 << 16


def clean(text: str) -> str:
    """Drop what Hindsight drops: lone surrogates, and control characters other than tab and line ends."""
    if len(text) <= _SLICE:
        return text if text.isprintable() else _DROPPED.sub("", text)
    # One pass over megabytes would hold the interpreter lock, and with it every other request.
    if any(_DROPPED.search(text, start, start + _SLICE) for start in range(0, len(text), _SLICE)):
        return "".join(_DROPPED.sub("", text[start : start + _SLICE]) for start in range(0, len(text), _SLICE))
    return text


def digest(text: str) -> str:
    """The same value as a document's `content_hash`."""
    return hashlib.sha256(text.encode()).hexdigest()


def text_of(content: str | list[dict[str, Any]]) -> str:
    """The text stored for an item's content. An attachment becomes a placeholder in a paragraph of its own."""
    if isinstance(content, str):
        return content
    parts: list[str] = []
    after_attachment = False
    for block in content:
        attachment = block["type"] != "text"
        if parts and (attachment or after_attachment):
            parts = ["".join(parts).rstrip("\n"), "\n\n"]
        if attachment:
            parts.append(f"⟦hs-att:{hashlib.sha256(base64.b64decode(block['source']['data'])).hexdigest()[:12]}⟧")
        elif block["text"]:
            parts.append(block["text"])
        after_attachment = attachment
    return "".join(parts)


def turns_of(text: str) -> list[Any] | None:
    """The elements of `text` if it is a conversation, which to Hindsight is a JSON array of objects."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, list) and all(isinstance(turn, dict) for turn in value) else None


def parts_of(text: str) -> list[Any]:
    """A text's turns if it is a conversation, and otherwise its lines."""
    turns = turns_of(text)
    return text.split("\n") if turns is None else turns


def first_parts(text: str, count: int) -> str:
    turns = turns_of(text)
    return "\n".join(text.split("\n")[:count]) if turns is None else _write_turns(turns[:count])


def as_conversation(parts: Sequence[str]) -> str | None:
    """The parts as one conversation, if every one of them is a conversation."""
    turns: list[Any] = []
    for part in parts:
        if (more := turns_of(part)) is None:
            return None
        turns += more
    return _write_turns(turns)


def appended(stored: str | None, texts: Sequence[str]) -> str:
    """What a document holds after each of `texts` is appended by a request of its own.

    Two conversations become one, and anything else is joined by a newline.
    """
    lines = [stored] if stored else []
    turns: list[Any] | None = None  # While set, this is the document, and `lines` is out of date.
    ends_in_plain_text = True  # A conversation after a newline can never close an array opened before it.
    for text in texts:
        more = turns_of(text)
        if more is not None and turns is None and lines and (ends_in_plain_text or len(lines) == 1):
            turns = turns_of("\n".join(lines))
        if more is not None and turns is not None:
            turns += more
            continue
        if turns is not None:
            lines, turns = [_write_turns(turns)], None
        if lines or text:
            lines.append(text)
        ends_in_plain_text = more is None
    return "\n".join(lines) if turns is None else _write_turns(turns)


def _write_turns(turns: list[Any]) -> str:
    return clean(json.dumps(turns, ensure_ascii=False))
