"""The runs that the oldest documents would be sent as. It reads a bounded part of the queue, whatever the backlog."""

from dataclasses import dataclass
from sqlite3 import Connection, Row

from hsgate.queue import merge, rows
from hsgate.queue.model import Kind, Mode, Write
from hsgate.status.estimate import BYTES_PER_TOKEN, PlannedDocument, PlannedRun

_MOST_DOCUMENTS, _MOST_WRITES = 256, 512
_LARGEST_READ = 20_000


@dataclass(frozen=True, slots=True)
class Sample:
    documents: list[PlannedDocument]
    writes: int
    size: int


def sample(db: Connection, max_append_tokens: int) -> Sample:
    documents, writes, size = [], 0, 0
    for bank, name in db.execute("SELECT bank, document FROM documents ORDER BY position LIMIT ?", (_MOST_DOCUMENTS,)):
        found = db.execute(
            f"SELECT * FROM writes WHERE bank = ? AND document = ? AND {rows.LIVE} ORDER BY seq LIMIT ?",
            (bank, name, _MOST_WRITES - writes),
        ).fetchall()
        if not found:
            break
        documents.append(PlannedDocument((bank, found[0]["caller"]), _runs(db, found, max_append_tokens)))
        writes, size = writes + len(found), size + sum(row["size"] for row in found)
    return Sample(documents, writes, size)


def _runs(db: Connection, found: list[Row], max_append_tokens: int) -> list[PlannedRun]:
    """A large write is not read, and is taken to go by itself."""
    runs: list[PlannedRun] = []
    head: Write | None = None
    for row in found:
        write = rows.load_write(db, row) if len(found) > 1 and row["size"] <= _LARGEST_READ else None
        merges = head and write and len(merge.first_run([head, write], None)) == 2
        if (
            head
            and write
            and merges
            and (head.mode is Mode.REPLACE or runs[-1].size < max_append_tokens * BYTES_PER_TOKEN)
        ):
            runs[-1] = PlannedRun(runs[-1].kind, runs[-1].size + len(write.texts[0]))
        else:
            runs.append(PlannedRun(Kind(row["kind"]), row["size"]))
            head = write
    return runs
