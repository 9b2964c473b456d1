"""A replace supersedes the writes before it, but destroys nothing until it has been delivered.

A version of a document is a replace and the appends after it, or the appends before any replace.
Only the newest version is live. If its replace is set aside or removed, the version before it is live again.
"""

from collections.abc import Sequence
from sqlite3 import Connection, Row

from hsgate.core.lifecycle import Change, WriteState
from hsgate.store import rows

EARLIER_VERSIONS_KEPT = 2
_SUPERSEDED = rows.in_state([WriteState.SUPERSEDED])
_TO_BE_DELIVERED = rows.in_state(
    [WriteState.WAITING, WriteState.NEEDS_REPAIR, WriteState.SUBMITTED, WriteState.SUPERSEDED]
)


def move(db: Connection, writes: Sequence[Row], change: Change, now: float) -> None:
    """As `rows.move`, for a change that may make another version the newest."""
    rows.move(db, writes, change, now)
    for key in {(write["bank"], write["document"], write["caller"]) for write in writes if write["mode"] == "replace"}:
        update(db, *key, now)


def update(db: Connection, bank: str, document: str, caller: str, now: float, *, just_added: bool = False) -> int:
    """Returns the number of writes that it superseded."""
    own = "FROM writes WHERE bank = ? AND document = ? AND caller = ?"

    def select(condition: str, *values: object) -> list[Row]:
        return db.execute(f"SELECT * {own} AND {condition} ORDER BY seq", (bank, document, caller, *values)).fetchall()

    count, newest = db.execute(
        f"SELECT count(*), coalesce(max(seq * (mode = 'replace')), 0) {own} AND {_TO_BE_DELIVERED}",
        (bank, document, caller),
    ).fetchone()
    if count == 0 or (count == 1 and newest and just_added):
        return 0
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
