"""Telling from a document's text what a run did to it."""

from collections.abc import Iterator
from enum import Enum, auto

from hsgate.queue.model import Fingerprint, RemoteDocument
from hsgate.queue.text import digest, parts_of

_MOST_COPIES = 20


class Effect(Enum):
    ABSENT = auto()
    LANDED = auto()
    DOUBLED = auto()
    CHANGED_BY_OTHERS = auto()


def effect_of(fingerprint: Fingerprint, stored: RemoteDocument | None) -> Effect:
    if stored is None:
        return effect_on("", fingerprint)
    if fingerprint.digest_after is None:
        return Effect.LANDED if has_date_of(stored, fingerprint) else Effect.ABSENT
    effect = effect_on(stored.text, fingerprint, stored.digest)
    return Effect.LANDED if effect is not Effect.DOUBLED and is_redacted_form(stored, fingerprint) else effect


def effect_on(text: str | None, fingerprint: Fingerprint, known_digest: str | None = None) -> Effect:
    text = text or ""
    now = known_digest or digest(text)
    if now == fingerprint.digest_after:
        return Effect.LANDED
    if fingerprint.digest_before in (None, now):
        return Effect.ABSENT
    if now == fingerprint.digest_if_doubled or fingerprint.digest_if_doubled in set(
        _with_fewer_copies(text, fingerprint)
    ):
        return Effect.DOUBLED
    if is_redacted_and_doubled(text, fingerprint):
        return Effect.DOUBLED
    # Somebody else has written too. If they only added to it, the expected text is how the document begins.
    start = text[: fingerprint.length]
    return (
        Effect.LANDED
        if fingerprint.digest_after in (digest(start), digest(start[:-1] + "]"))
        else Effect.CHANGED_BY_OTHERS
    )


def _with_fewer_copies(text: str, fingerprint: Fingerprint) -> Iterator[str]:
    """Digests of the text with its repeated ending taken off, a copy at a time.

    Each of Hindsight's retries of a batch adds the batch's good appends again. The last character is left out
    of the comparison, since it is the closing bracket of a conversation.
    """
    for step in fingerprint.copy_lengths:
        shorter = text
        for _ in range(_MOST_COPIES):
            if len(shorter) <= 2 * step or shorter[-1 - step : -1] != shorter[-1 - 2 * step : -1 - step]:
                break
            shorter = shorter[: -1 - step] + shorter[-1]
            yield digest(shorter)


def is_redacted_and_doubled(text: str, fingerprint: Fingerprint) -> bool:
    if not (fingerprint.parts_added and "[REDACTED" in text):
        return False
    added = parts_of(text)[fingerprint.parts_after - fingerprint.parts_added :]
    copies = len(added) // fingerprint.parts_added
    return copies > 1 and added == added[: fingerprint.parts_added] * copies


def is_redacted_form(stored: RemoteDocument, fingerprint: Fingerprint) -> bool:
    """Whether the document is the run's text, redacted. No digest matches that, so it is known by its timestamp."""
    same_date = fingerprint.date is not None and has_date_of(stored, fingerprint)
    may_be_redacted = stored.text is None or "[REDACTED" in stored.text  # Even a text that is not kept has a digest.
    return same_date and may_be_redacted and stored.digest != fingerprint.digest_before


def is_stored_by(stored: RemoteDocument | None, fingerprint: Fingerprint) -> bool:
    """Whether the document holds what the run stored, and nothing that anyone has written since."""
    if fingerprint.digest_after is None:
        return has_date_of(stored, fingerprint)
    if stored is None or not fingerprint.digests_if_deleted_first:  # Format 1 did not record enough to tell.
        return stored is not None
    own = (fingerprint.digest_after, fingerprint.digest_if_doubled, *fingerprint.digests_if_deleted_first)
    found = (stored.digest, *_with_fewer_copies(stored.text or "", fingerprint))
    return any(each in own for each in found) or is_redacted_form(stored, fingerprint)


def has_date_of(stored: RemoteDocument | None, fingerprint: Fingerprint) -> bool:
    return stored is not None and (stored.date or "unset") == (fingerprint.date or "unset")
