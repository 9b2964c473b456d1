"""Small JSON values: the pause, flushes, forecasts, savings and what Hindsight last said of itself."""

import json
from sqlite3 import Connection
from typing import Any


def get(db: Connection, name: str, default: Any = None) -> Any:
    row = db.execute("SELECT value FROM meta WHERE name = ?", (name,)).fetchone()
    return json.loads(row[0]) if row else default


def put(db: Connection, name: str, value: object) -> None:
    db.execute("INSERT OR REPLACE INTO meta VALUES (?, ?)", (name, json.dumps(value)))
