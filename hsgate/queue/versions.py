"""A replace supersedes the writes before it, but destroys nothing until it has been delivered.

A version of a document is a replace and the appends after it, or the appends before any replace.
Only the newest version is live. If its replace is set aside or removed, the version before it is live again.
"""

from collections.abc import Sequence
from sqlite3 import Connection, Row

from hsgate.queue import rows
from hsgate.queue.lifecycle import Change, WriteState
from hsgate.queue.model import Scope

EARLIER_VERSIONS_KEPT = 2
_SUPERSEDED = rows.in_state([WriteState.SUPERSEDED])
_TO_BE_DELIVERED = rows.in_state(
    [WriteState.WAITING, WriteState.NEEDS_REPAIR, WriteState.SUBMITTED, WriteState.SUPERSEDED]
)


def move(db: Connection, writes: Sequence[Row], change: Change, now: float) -> None:
    """As `rows.move`, for a change that may make another version the newest."""
    rows.move(db, writes, change, now)
    for write in writes:
        if write["mode"] == "replace":
            update(db, Scope(write["bank"], write["document"]), write["caller"], write["seq"], now)


def update(db: Connection, scope: Scope, caller: str, near: int, now: float) -> int:
    """For the caller's writes around the one numbered `near`. Returns how many it superseded.

    They end at another caller's write, which may add to them and must find them there.
    """
    count, after, before = db.execute(
        f"""SELECT count(*), coalesce(max(iif(caller != ?3 AND seq < ?4, seq, NULL)), 0),
                   coalesce(min(iif(caller != ?3 AND seq > ?4, seq, NULL)), 1e19)
            FROM writes WHERE bank = ?1 AND document = ?2 AND seq != ?4 AND {_TO_BE_DELIVERED}""",
        (scope.bank, scope.document, caller, near),
    ).fetchone()
    if count == 0:
        return 0

    def select(condition: str, *values: object) -> list[Row]:
        return rows.select(
            db, scope, f"caller = ? AND seq > ? AND seq < ? AND {condition}", caller, after, before, *values
        )

    newest = max((write["seq"] for write in select(f"mode = 'replace' AND {_TO_BE_DELIVERED}")), default=0)
    older = select(f"seq < ? AND {rows.allowing(Change.SUPERSEDE)}", newest)
    if any(write["urgent"] for write in older):
        db.execute("UPDATE writes SET urgent = 1 WHERE seq = ?", (newest,))
    rows.move(db, select(f"seq >= ? AND {_SUPERSEDED}", newest), Change.REVIVE, now)
    rows.move(db, older, Change.SUPERSEDE, now)

    kept = select(f"mode = 'replace' AND {_SUPERSEDED}")[-EARLIER_VERSIONS_KEPT:] if older else []
    if len(kept) == EARLIER_VERSIONS_KEPT and (oldest := select(f"seq < ? AND {_SUPERSEDED}", kept[0]["seq"])):
        _absorb(db, kept[0], oldest, now)
    return len(older)


def _absorb(db: Connection, heir: Row, writes: list[Row], now: float) -> None:
    """Delete writes, and let their receipts end as the replace after them does."""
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
