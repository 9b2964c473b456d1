"""The callers whose keys Hindsight has accepted. A caller's id is a digest, and not the key."""

from sqlite3 import Connection


def load(db: Connection) -> set[str]:
    return {row[0] for row in db.execute("SELECT caller FROM accepted_keys")}


def put(db: Connection, caller: str, accepted: bool) -> None:
    change = (
        "INSERT OR IGNORE INTO accepted_keys VALUES (?)" if accepted else "DELETE FROM accepted_keys WHERE caller = ?"
    )
    db.execute(change, (caller,))
