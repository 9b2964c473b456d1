"""Whether two callers mean the same bank by one name.

Two keys may be one tenant's old and new key, or two tenants who each have a bank of that name. Hindsight does not name
the tenant, but it says when a bank was made. That time is noted for each caller while its key works, so that it can
still be compared after the key has been revoked.
"""

from sqlite3 import Connection


def same_bank(bank: str, caller: str, other: str) -> str:
    """An SQL expression for whether two callers have the same bank. It is null where that is not known."""
    return f"""iif({caller} = {other}, 1, (
        SELECT one.created_at = two.created_at FROM bank_identities one JOIN bank_identities two USING (bank)
        WHERE one.bank = {bank} AND one.caller = {caller} AND two.caller = {other}))"""


def may_be_same_bank(bank: str, caller: str, other: str) -> str:
    return f"coalesce({same_bank(bank, caller, other)}, 1)"


def is_same_bank(db: Connection, bank: str, caller: str, other: str | None) -> bool | None:
    answer = db.execute(f"SELECT {same_bank('?1', '?2', '?3')}", (bank, caller, other)).fetchone()[0]
    return None if answer is None else bool(answer)


def created_at(db: Connection, bank: str, caller: str) -> str | None:
    row = db.execute("SELECT created_at FROM bank_identities WHERE bank = ? AND caller = ?", (bank, caller)).fetchone()
    return str(row[0]) if row else None


def note(db: Connection, bank: str, caller: str, created: str) -> None:
    db.execute("INSERT OR REPLACE INTO bank_identities VALUES (?, ?, ?)", (bank, caller, created))


def forget(db: Connection, bank: str, caller: str) -> None:
    """Forget a deleted bank, for all who shared it. The next of that name will have another time."""
    db.execute("DELETE FROM bank_identities WHERE bank = ? AND created_at = ?", (bank, created_at(db, bank, caller)))
