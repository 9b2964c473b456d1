"""Documents as they will be once the queue has drained, in Hindsight's shapes."""

from collections.abc import Sequence
from datetime import datetime
from itertools import groupby

from hsgate.core.filters import row_of
from hsgate.core.outcome import Effect, effect_on
from hsgate.core.schema import parse_timestamp
from hsgate.core.text import appended, as_conversation, digest
from hsgate.core.times import iso
from hsgate.core.writes import Json, Kind, Mode, Run, Write, tags_of

_RETAIN_PARAMS = ("context", "metadata", "entities", "observation_scopes", "strategy")


def document_after(stored: Json | None, writes: Sequence[Write], run: Run | None) -> Json | None:
    """`stored` with a caller's queued writes applied. Those of `run` may be in it already."""
    if run and run.revoked:
        stored, writes = None, [write for write in writes if write.operation != run.operation]
    if not writes:
        return stored

    text = stored.get("original_text") if stored else None
    unapplied = [write for write in writes if not write.landed]
    if run and effect_on(text, run.fingerprint) in (Effect.LANDED, Effect.DOUBLED):
        unapplied = [write for write in unapplied if write.operation != run.operation]
    text = _applied(text, unapplied)

    newest = writes[-1]
    first_item = newest.items[0]
    labelled = newest.body
    if newest.mode is Mode.APPEND and newest.kind is Kind.SAME_ID_BATCH and as_conversation([text]):
        labelled = labelled | {"items": [first_item]}  # Items that join into a conversation become the first.
    params = {key: first_item[key] for key in _RETAIN_PARAMS if first_item.get(key)}
    moment = parse_timestamp(first_item["timestamp"])
    params["event_date"] = moment.isoformat() if isinstance(moment, datetime) else None
    unwritten = {
        "id": newest.document,
        "bank_id": newest.bank,
        "created_at": iso(writes[0].accepted_at),
        "memory_unit_count": 0,
        "nodes_by_fact_type": {"world": 0, "experience": 0, "observation": 0},
        "attachments": None,
    }
    return (stored or unwritten) | {
        "original_text": text,
        "content_hash": digest(text),
        "updated_at": iso(newest.accepted_at),
        "tags": tags_of(labelled),
        "document_metadata": params.get("metadata"),
        "retain_params": params,
        "observation_scopes": params.get("observation_scopes"),
    }


def row_after(stored: Json | None, writes: Sequence[Write], run: Run | None, *, appends: bool) -> Json | None:
    """The same for a listing's row, which has no text. After `appends` to one, the hash is not known."""
    document = document_after(stored and stored | {"original_text": None}, writes, run)
    row = document and row_of(document)
    if row and stored and appends:
        return row | {"content_hash": None, "text_length": (stored["text_length"] or 0) + 1 + row["text_length"]}
    return row


def _applied(text: str | None, writes: Sequence[Write]) -> str:
    for simple, group in groupby(writes, lambda write: write.mode is Mode.APPEND and write.kind is Kind.RETAIN):
        if simple:
            text = appended(text, [write.texts[0] for write in group])
        else:
            for write in group:
                text = write.applied_to(text)
    return text or ""
