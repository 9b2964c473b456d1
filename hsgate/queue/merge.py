"""Which of a document's writes can be sent as one request, and what that request is.

The rule for both is the same: the request must leave the text, byte for byte, that the writes
would have left one by one.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import takewhile

from hsgate.queue.fingerprints import Effect, effect_on, has_date_of, is_redacted_and_doubled, is_redacted_form
from hsgate.queue.model import Fingerprint, Json, Kind, Mode, RemoteDocument, Write
from hsgate.queue.schema import date_of, parse_timestamp
from hsgate.queue.text import appended, digest, first_parts, parts_of, turns_of

# Fields in which the writes of one run may differ. Any other difference, in an unknown field too, ends the run.
_MERGEABLE = {"content", "timestamp", "tags", "metadata", "entities", "update_mode", "resolve_entities"}
CHANGED_SINCE_BACKUP = "The document changed after the backup was made, so this write may already be in it."
_TOKEN, _WORD = re.compile(r"[\w-]+"), re.compile(r"[^\W\d_]+")
_ID_OR_TIME = re.compile(r"[0-9][A-Za-z]|^(?=.*[0-9])[0-9A-Fa-f-]{7,}$")
"""A token in which a letter follows a digit, as in `msg_01XF` and `2026-06-01T12`, or a long hexadecimal number."""


@dataclass(frozen=True, slots=True)
class Submission:
    body: Json = field(repr=False)
    fingerprint: Fingerprint


def first_run(writes: Sequence[Write], stored: RemoteDocument | None) -> list[Write]:
    """The most writes, from the oldest on, that one request can stand for. The limit on tokens is applied later."""
    head = writes[0]
    if head.landed:
        return list(takewhile(lambda write: write.landed == head.landed, writes))
    if not _is_plain(head):
        return [head]
    key = _merge_key(head)
    run = [
        head,
        *takewhile(lambda w: w.mode is Mode.APPEND and _is_plain(w) and _merge_key(w) == key, writes[1:]),
    ]
    if head.mode is Mode.APPEND and stored and stored.text is None:
        # Only plain text joins the same way whatever is stored.
        return list(takewhile(lambda write: not write.texts[0].rstrip().endswith("]"), run)) or [head]
    if head.mode is Mode.APPEND and stored and stored.text and turns_of(stored.text) is not None:
        # Turns that join a stored conversation cannot share a request with text that would end it.
        return list(takewhile(lambda write: turns_of(write.texts[0]) is not None, run)) or run
    return run


def is_plain_append(run: Sequence[Write]) -> bool:
    """Whether the run goes out as one text append, which Hindsight's limit on tokens applies to."""
    return run[0].mode is Mode.APPEND and _is_plain(run[0])


def joined(texts: Sequence[str], as_lines: bool) -> str:
    return "\n".join(texts) if as_lines else appended(None, texts)


def joins_as_lines(stored: RemoteDocument | None) -> bool:
    """Whether appends join as lines. Once a document is plain text, even conversations are added as sent."""
    return bool(stored and stored.text and turns_of(stored.text) is None)


def compose(
    run: Sequence[Write],
    stored: RemoteDocument | None,
    *,
    oversized: bool = False,
    chunk_size: int = 0,
    joins_in_new_documents: bool = True,
) -> Submission:
    submission = _compose(run, stored, oversized, joins_in_new_documents)
    items = submission.body["items"]
    once = replace(run[0], body=submission.body).applied_to(None, joins_in_new_documents)
    fingerprint = replace(
        submission.fingerprint,
        digests_if_deleted_first=[digest(once)],
        date=date_of(items[0]["timestamp"]),
        is_one_chunk=submission.fingerprint.length <= chunk_size,
    )
    if fingerprint.digest_if_doubled:
        as_turns = len(appended("[{}]", [once])) - len("[{}]")
        steps = sorted({len(items[0]["content"]) + 1, as_turns})
        fingerprint = replace(
            fingerprint,
            digests_if_deleted_first=[*fingerprint.digests_if_deleted_first, digest(appended(once, [once]))],
            copy_lengths=steps,
        )
    if run[0].kind is Kind.UPLOAD:
        fingerprint = replace(fingerprint, digest_after=None)
    if stored:
        fingerprint = replace(
            fingerprint, revision_before=stored.revision, revises=_revises(stored, run[0].kind, items[0], fingerprint)
        )
    return Submission(submission.body, fingerprint)


def sent_again(submission: Submission, earlier: Fingerprint) -> Submission:
    """A submission for a second try, which keeps the document's revision as the first try saw it.

    The first try may have just landed, so only the revision from before it can show that Hindsight skipped the write.

    If that try saw no document, as when its key could not read it, a replace goes by the present revision.
    """
    if earlier.revision_before is None and not earlier.appends:
        return submission
    return Submission(
        submission.body,
        replace(submission.fingerprint, revision_before=earlier.revision_before, revises=earlier.revises),
    )


def _revises(stored: RemoteDocument, kind: Kind, item: Json, fingerprint: Fingerprint) -> bool:
    """Whether a run is sure to change the document. For a file, an attachment or a secret, only its date can tell."""
    plain = kind is not Kind.UPLOAD and isinstance(item["content"], str)
    foreseen = plain and stored.text is not None and not is_redacted_form(stored, fingerprint)
    differs = (stored.digest, stored.metadata or {}) != (fingerprint.digest_after, item.get("metadata") or {})
    return (foreseen and differs) or not has_date_of(stored, fingerprint)


def _compose(
    run: Sequence[Write], stored: RemoteDocument | None, oversized: bool, joins_in_new_documents: bool
) -> Submission:
    head = run[0]
    before = stored.text if stored else None
    if head.landed and before:
        return _replace(run, stored, repaired(before, run, head.landed))
    if not isinstance(head.items[0]["content"], str) or head.kind is not Kind.RETAIN:
        return Submission(head.body, _fingerprint(head.mode, stored, head.applied_to(before, joins_in_new_documents)))

    texts = [write.texts[0] for write in run]
    if head.mode is Mode.REPLACE:
        return _replace(run, stored, appended(None, texts))
    after = appended(before, texts)
    text = joined(texts, joins_as_lines(stored))
    if (oversized or appended(before, [text]) != after) and (stored is None or before is not None):
        # Hindsight mishandles an append of over its token limit: old releases lose the earlier text,
        # and new ones store it twice after a failure. A replace with the whole text does neither.
        return Submission(_body(run, stored, after, Mode.REPLACE), _fingerprint(Mode.APPEND, stored, after))
    return Submission(_body(run, stored, text, Mode.APPEND), _fingerprint(Mode.APPEND, stored, after, text))


def has_changed_since(write: Write, stored: RemoteDocument | None) -> bool:
    """Whether the document changed while the write was out of the live queue."""
    changed = stored is not None and write.absent_since is not None and stored.updated_at > write.absent_since
    return changed or write.overtaken is not None


def conflict(write: Write, stored: RemoteDocument | None) -> str | None:
    """Why a write that comes back from being set aside, or from a backup, must not be sent."""
    if not has_changed_since(write, stored) or write.landed:
        return None
    if write.restored:
        return CHANGED_SINCE_BACKUP
    if write.mode is Mode.REPLACE or write.overtaken is Mode.REPLACE:
        return "The document has newer content than this write."
    return None


def _is_plain(write: Write) -> bool:
    return write.kind is Kind.RETAIN and not write.landed and isinstance(write.items[0]["content"], str)


def _merge_key(write: Write) -> object:
    """A value that is equal for writes that may share a run."""
    (item,) = write.items
    moment = parse_timestamp(item["timestamp"])
    return (
        write.caller,
        write.overtaken,
        write.restored,
        write.protections or "",
        moment.date() if isinstance(moment, datetime) else moment,
        item.get("resolve_entities", True),
        {key: words for key, value in (item.get("metadata") or {}).items() if (words := _words_in(value))},
        {key: value for key, value in item.items() if key not in _MERGEABLE and value is not None},
        {key: value for key, value in write.body.items() if key != "items" and value is not None},
    )


def _words_in(value: str) -> list[str]:
    """The words in a value of an item's metadata, without its counters, times and ids.

    Hindsight shows metadata to the model, so a speaker's name there says whose facts they are.
    """
    return _WORD.findall(" ".join(token for token in _TOKEN.findall(value) if not _ID_OR_TIME.search(token)))


def _replace(run: Sequence[Write], stored: RemoteDocument | None, text: str) -> Submission:
    return Submission(_body(run, stored, text, Mode.REPLACE), _fingerprint(Mode.REPLACE, None, text))


def _body(run: Sequence[Write], stored: RemoteDocument | None, text: str, mode: Mode) -> Json:
    newest = run[-1]
    # Content of nothing but control characters is taken and stored blank, while blank content is refused.
    item = newest.items[0] | {"content": "\x01" + text if not text or text.isspace() else text}
    if mode != (item.get("update_mode") or Mode.REPLACE):
        item["update_mode"] = mode.value
    entities = {(e["text"], e.get("type")): e for write in run for e in write.items[0].get("entities") or ()}
    if entities:
        item["entities"] = list(entities.values())
    if stored and (newest.landed or has_changed_since(newest, stored)):
        item |= {"tags": stored.tags, "metadata": stored.metadata}
        return newest.body | {"items": [item], "document_tags": None}
    return newest.body | {"items": [item]}


def _fingerprint(mode: Mode, stored: RemoteDocument | None, after: str, added: str | None = None) -> Fingerprint:
    parts = len(parts_of(after)) if added else 0
    return Fingerprint(
        digest_after=digest(after),
        length=len(after),
        digest_before=(stored.digest if stored else digest("")) if mode is Mode.APPEND else None,
        digest_if_doubled=digest(appended(after, [added])) if added else None,
        parts_after=parts,
        parts_added=len(parts_of(appended(after, [added]))) - parts if added else 0,
    )


def repaired(text: str, run: Sequence[Write], landed: Fingerprint) -> str:
    """The stored text without its padding, or without the second copy of an append.

    Hindsight doubles an append when it retries it, or stops halfway.
    """
    if landed.padding:
        return text.removeprefix(landed.padding)
    if effect_on(text, landed) is not Effect.DOUBLED:
        return text
    own = appended(None, [write.texts[0] for write in run])
    guesses = (text[: landed.length], text[: landed.length - 1] + "]", own)
    otherwise = first_parts(text, landed.parts_after) if is_redacted_and_doubled(text, landed) else text
    return next((guess for guess in guesses if digest(guess) == landed.digest_after), otherwise)


def can_batch(first: Write, submission: Submission, stored: RemoteDocument | None, *, screened: bool) -> bool:
    """Whether a run may go in a batch. After a failed batch, its document's text must show whether the run landed."""
    plain = first.kind is Kind.RETAIN and not first.landed and isinstance(first.items[0]["content"], str)
    unreadable = screened or (stored is not None and stored.text is None)
    return plain and not (submission.fingerprint.digest_before and unreadable)


def common_part(submission: Submission) -> object:
    """The fields that Hindsight takes once for a whole request. Runs can share a batch only if these are equal."""
    envelope = {key: value for key, value in submission.body.items() if key != "items" and value}
    return envelope, submission.body["items"][0].get("strategy")
