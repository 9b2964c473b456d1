"""The runs that the oldest documents would be sent as. It reads a bounded part of the queue, whatever the backlog."""

from dataclasses import replace
from sqlite3 import Connection, Row

from hsgate.queue import merge, rows
from hsgate.queue.model import Kind, Mode, Write
from hsgate.schedule.policy import Work
from hsgate.status.estimate import BYTES_PER_TOKEN, Sample, SampledDocument

_MOST_DOCUMENTS, _MOST_WRITES = 256, 512
_LARGEST_READ = 20_000


def sample(db: Connection, max_append_tokens: int) -> Sample:
    documents, writes, size = [], 0, 0
    for bank, name in db.execute("SELECT bank, document FROM documents ORDER BY position LIMIT ?", (_MOST_DOCUMENTS,)):
        found = db.execute(
            f"SELECT * FROM writes WHERE bank = ? AND document = ? AND {rows.LIVE} ORDER BY seq LIMIT ?",
            (bank, name, _MOST_WRITES - writes),
        ).fetchall()
        if not found:
            break
        documents.append(SampledDocument((bank, found[0]["caller"]), _runs(db, found, max_append_tokens)))
        writes, size = writes + len(found), size + sum(row["size"] for row in found)
    return Sample(documents, writes, size)


def _runs(db: Connection, found: list[Row], max_append_tokens: int) -> list[Work]:
    """The runs that a document's writes would form. A large write is not read, and is taken to go by itself."""
    runs: list[Work] = []
    head: Write | None = None
    for row in found:
        write = rows.load_write(db, row) if len(found) > 1 and row["size"] <= _LARGEST_READ else None
        if head and write and _joins(head, write, runs[-1], max_append_tokens):
            runs[-1] = replace(runs[-1], size=runs[-1].size + len(write.texts[0]))
        else:
            runs.append(Work(Kind(row["kind"]), row["bank"], row["document"], size=row["size"]))
            head = write
    return runs


def _joins(head: Write, write: Write, run: Work, max_append_tokens: int) -> bool:
    has_room = head.mode is Mode.REPLACE or run.size < max_append_tokens * BYTES_PER_TOKEN
    return has_room and len(merge.first_run([head, write], None)) == 2
