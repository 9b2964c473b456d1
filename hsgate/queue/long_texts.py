"""Getting every part of a long text extracted.

Hindsight cuts a replace of over `drain.max_append_tokens` into slices, and each slice into chunks. If the new text
begins with the stored text, and shares no chunk with it, Hindsight never extracts the first slice. It reports the
operation as completed all the same, and the stored text is whole. A client that sends every turn seldom meets this,
since its document grows a little at a time. The gate merges turns, so it would meet it often.

The cure is to send the text twice. The first replace has one character of white space before the text, its *padding*.
That text does not begin with the stored one, so Hindsight extracts all of it. The second replace is the exact text.
Hindsight strips each chunk of white space, so it finds the same chunks, and does not call its model again.

A text is padded if it is likely to meet the fault. Where it is not, the drain compares Hindsight's chunks with the text
afterwards. A part of the text that is in no chunk is a *gap*, and the same two replaces mend it.
"""

import re
from collections.abc import Iterable
from dataclasses import replace

from hsgate.queue.merge import Submission
from hsgate.queue.model import Fingerprint, Kind, RemoteDocument, Write
from hsgate.queue.text import digest, text_of, turns_of

_PROBE_CHARACTERS = 40
_MISSES_THAT_MAKE_A_GAP = 4
_PART_CHARACTERS = 1 << 16  # One pass over megabytes would hold the interpreter lock, and with it every other request.
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|[bfnrt\\])")
_NOT_A_LETTER = re.compile(r"[\W_\U00010000-\U0010ffff]+")


def for_slicing(
    submission: Submission, head: Write, stored: RemoteDocument | None, earlier: Fingerprint | None, short: int
) -> Submission:
    """Return a replace that Hindsight will slice, marked to be checked for gaps, and padded if it needs that.

    `earlier` is the fingerprint of an earlier try under the same id, which Hindsight may store in this one's place.
    A stored text of up to `short` characters may have no full chunk.
    """
    (first, *others), landed = submission.body["items"], head.landed
    fingerprint = replace(submission.fingerprint, is_sliced=True, mends_gaps=bool(landed and landed.mends_gaps))
    if head.kind is Kind.UPLOAD or not isinstance(first["content"], str):
        return Submission(submission.body, fingerprint)
    text = "\n".join(text_of(item["content"]) for item in (first, *others))
    is_needed = (landed.mends_gaps and not landed.padding) if landed else _may_be_skipped(text, stored, short)
    if not (padding := earlier.padding if earlier else _padding_for(text) if is_needed else ""):
        return Submission(submission.body, fingerprint)
    fingerprint = replace(
        fingerprint,
        padding=padding,
        digest_after=(padded := digest(padding + text)),
        digests_if_deleted_first=[padded],
        length=len(padding) + len(text),
        revises=fingerprint.revises or earlier is None,
    )
    items = [first | {"content": padding + first["content"]}, *others]
    return Submission(submission.body | {"items": items}, fingerprint)


def _may_be_skipped(text: str, stored: RemoteDocument | None, short: int) -> bool:
    """Whether Hindsight may skip the first slice of `text`, which extends the stored text but may share no chunk.

    A JSON conversation is cut by its turns, and a text that goes on after its closing bracket by its lines.
    """
    if not (stored and stored.text and len(text) > len(stored.text) and text.startswith(stored.text)):
        return False
    return len(stored.text) <= short or turns_of(stored.text) is not None


def _padding_for(text: str) -> str:
    """A character with which the text does not begin, so that it can be taken off again whether or not it is there."""
    return " " if text.startswith("\n") else "\n"


def has_gap(text: str, chunks: Iterable[str]) -> bool:
    """Whether a part of a document's text is in none of its chunks, which are given in order.

    Chunks are not exact pieces of the text. Hindsight strips them, writes JSON anew, and keeps a repeated chunk only
    once. So this compares letters and digits alone, and allows for a few short differences if the lengths agree.

    Hindsight keeps no chunk of a slice in which its model found no fact. Such a slice is a gap too, unless the whole
    document has no chunks: the fault leaves the earlier ones in place.
    """
    covered = "".join(map(_letters, chunks))
    if not covered:
        return False
    whole = _letters(text)
    most_misses = 1 if len(covered) < len(whole) - _PROBE_CHARACTERS else _MISSES_THAT_MAKE_A_GAP
    position = misses = 0
    for start in range(0, len(whole), _PROBE_CHARACTERS):
        probe = whole[start : start + _PROBE_CHARACTERS]
        if (found := covered.find(probe, position)) >= 0 or (found := covered.find(probe)) >= 0:
            position, misses = found, 0
        elif (misses := misses + 1) >= most_misses:
            return True
    return False


def is_whole(text: str, chunks: Iterable[str]) -> bool:
    """Whether the chunks are certain to hold all of the text. Hindsight stores a chunk together with its facts."""
    return "".join(map(_letters, chunks)) == _letters(text) != ""


def _letters(text: str) -> str:
    """The text's letters and digits, whether or not JSON escapes them."""
    parts = (text[start : start + _PART_CHARACTERS] for start in range(0, len(text), _PART_CHARACTERS))
    unescaped = (_ESCAPE.sub(lambda escape: chr(int(escape[1], 16)) if escape[1] else "", part) for part in parts)
    return "".join(_NOT_A_LETTER.sub("", part) for part in unescaped)
