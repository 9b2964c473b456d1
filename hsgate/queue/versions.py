"""A replace supersedes the writes before it, but destroys nothing until it has been delivered.

A version of a document is a replace and the appends after it, or the appends before any replace.
Only the newest version is live. If its replace is set aside or removed, the version before it is live again.

A session that has grown by a thousand replaces may fail for something in its sixth turn. To try each version in turn
would take the model all night. So where each version only goes on from the one before, they are searched by halves:
the middle one is live as well, and goes first. If its text is shown to be at fault, all those after it would fail too.
Otherwise it may have failed for its context or its metadata, which says nothing of the others.
"""

import json
from collections.abc import Sequence
from itertools import pairwise
from sqlite3 import Connection, Row
from typing import NamedTuple

from hsgate.queue import bodies, lifecycle, rows
from hsgate.queue.lifecycle import Change, WriteState
from hsgate.queue.model import Kind, Scope

SPARE_BYTES = 1 << 20
"""The room for a document's earlier versions, beyond twice the largest of them."""
_BYTES_PER_ROW = 512
_UNSENT = (WriteState.WAITING, WriteState.NEEDS_REPAIR)
_PENDING = (*_UNSENT, WriteState.SUBMITTED, WriteState.SUPERSEDED)
_IN_ORDER = rows.in_state({*_PENDING, *lifecycle.AWAITING_KEY})


class _Undelivered(NamedTuple):
    seq: int
    caller: str
    state: str
    is_replace: bool
    size: int
    shared: int
    prefix_of: int | None


def move(db: Connection, writes: Sequence[Row], change: Change, now: float) -> None:
    """Change writes' states as `rows.move` does, and then decide again which version is the newest."""
    rows.move(db, writes, change, now)
    changed = [write for write in writes if write["mode"] == "replace" or write["state"] in lifecycle.SET_ASIDE]
    for bank, document in {(write["bank"], write["document"]) for write in changed}:
        update(db, Scope(bank, document), now)


def update(db: Connection, scope: Scope, now: float) -> int:
    """Decide which of a document's writes are live. Returns how many it superseded."""
    writes = _load(db, f"bank = ? AND document = ? AND {_IN_ORDER}", scope.bank, scope.document)
    return sum(_update_series(db, series, now) for series in _series(writes))


def up_to_a_failed_one(db: Connection, seq: int) -> list[Row] | None:
    """The unsent versions between write `seq` and a later, set-aside version whose text extends them.

    None if no set-aside version extends the text of write `seq`.
    """
    between: list[Row] = []
    (write,) = rows.numbered(db, [seq])
    while write["is_prefix"]:
        (write,) = rows.numbered(db, [write["next_version"]])
        if write["state"] == WriteState.SET_ASIDE:
            return between
        if write["state"] not in (WriteState.WAITING, WriteState.SUPERSEDED):
            break
        between.append(write)
    return None


def _load(db: Connection, condition: str, *parameters: object) -> list[_Undelivered]:
    query = f"""SELECT seq, caller, state, mode = 'replace', size, shared, iif(is_prefix, next_version, NULL)
                FROM writes WHERE {condition} ORDER BY seq"""
    return [_Undelivered(*row) for row in db.execute(query, parameters)]


def _series(writes: Sequence[_Undelivered]) -> list[list[_Undelivered]]:
    """Split a document's writes into series, within which a replace may supersede the writes before it.

    Another caller's write ends a series, since it may append to the earlier text and must find that text stored.
    """
    found: list[list[_Undelivered]] = [[]]
    for write in writes:
        if write.state not in _PENDING:
            found.append([])
        elif found[-1] and found[-1][-1].caller != write.caller:
            found.append([write])
        else:
            found[-1].append(write)
    return [series for series in found if series]


def _update_series(db: Connection, series: list[_Undelivered], now: float) -> int:
    newest = max((index for index, write in enumerate(series) if write.is_replace), default=0)
    earlier, live = series[:newest], series[newest:]
    if (longer := live[0].prefix_of) and rows.numbered(db, [longer], rows.in_state([WriteState.SET_ASIDE])):
        live = [*_middle_version(earlier, live[0]), *live]
    revived = [write.seq for write in live if write.state == WriteState.SUPERSEDED]
    superseded = [write.seq for write in earlier if write.state in _UNSENT and write != live[0]]

    for seq in [write.seq for write in live if write.shared]:
        bodies.make_whole(db, *rows.numbered(db, [seq]))
    if not (revived or superseded):
        return 0
    older = rows.numbered(db, superseded)
    if any(write["urgent"] for write in older):
        db.execute("UPDATE writes SET urgent = 1 WHERE seq = ?", (series[newest].seq,))
    rows.move(db, rows.numbered(db, revived), Change.REVIVE, now)
    rows.move(db, older, Change.SUPERSEDE, now)

    _shorten(db, older, series)
    changed = {
        write.seq: write for write in _load(db, "seq IN (SELECT value FROM json_each(?))", json.dumps(superseded))
    }
    kept = [changed.get(write.seq, write) for write in earlier if write != live[0]]
    kept = [write for write in kept if write.state == WriteState.SUPERSEDED]
    if count := _too_old_to_keep(kept):
        *oldest, heir = rows.numbered(db, [write.seq for write in kept[: count + 1]])
        _absorb(db, heir, oldest, now)
    return len(older)


def _shorten(db: Connection, superseded: Sequence[Row], series: Sequence[_Undelivered]) -> None:
    following = dict(pairwise(write.seq for write in series if write.is_replace))
    for write in superseded:
        if write["seq"] in following and not write["shared"]:
            (next_version,) = rows.numbered(db, [following[write["seq"]]])
            if write["kind"] == next_version["kind"] == Kind.RETAIN:
                bodies.shorten(db, write, next_version)


def _middle_version(earlier: Sequence[_Undelivered], newest: _Undelivered) -> list[_Undelivered]:
    """The middle version in the chain of growing replaces that ends at `newest`, or nothing if there is no chain."""
    chain = [newest]
    for write in reversed(earlier):
        if write.prefix_of != chain[-1].seq:
            break
        chain.append(write)
    return [chain[len(chain) // 2]] if len(chain) > 1 else []


def _too_old_to_keep(superseded: Sequence[_Undelivered]) -> int:
    """How many of the oldest superseded writes must go, for the rest to fit in about twice the largest version."""
    starts = [index for index, write in enumerate(superseded) if index == 0 or write.is_replace]
    versions = [superseded[start:end] for start, end in pairwise([*starts, len(superseded)])]
    largest = max((sum(write.size + _BYTES_PER_ROW for write in version) for version in versions), default=0)
    room = 2 * largest + SPARE_BYTES
    for start, version in zip(reversed(starts), reversed(versions), strict=True):
        room -= sum(write.size - write.shared + _BYTES_PER_ROW for write in version)
        if room < 0:
            return start + len(version)
    return 0


def _absorb(db: Connection, heir: Row, writes: list[Row], now: float) -> None:
    """Delete superseded writes. Their receipts will end as the receipt of `heir`, the replace that supersedes them."""
    # The group's number is handed down, so that the thousandth replace does not touch a thousand receipts.
    group = writes[0]["supersede_group"] or writes[0]["seq"]
    db.executemany(
        "UPDATE receipts SET supersede_group = ?1 WHERE seq = ?2 OR supersede_group = nullif(?3, ?1)",
        [(group, None, heir["supersede_group"]), *((group, row["seq"], row["supersede_group"]) for row in writes)],
    )
    db.execute(
        """UPDATE writes SET supersede_group = ?, absorbed = absorbed + ?, absorbed_size = absorbed_size + ?
           WHERE seq = ?""",
        (group, *rows.totals(writes), heir["seq"]),
    )
    rows.move(db, writes, Change.ABSORB, now)
