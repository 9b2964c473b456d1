"""Keeping one bank's index in step with the queue, in short steps.

A search first brings the index up to date, so retains pay nothing for it. With an embedding model, that is also done
in the background. Writes are indexed in blocks. A block depends only on the numbers of its own writes, so a change to
the queue redoes the blocks that it touches and no others.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from math import inf
from sqlite3 import Connection
from typing import NamedTuple

from hsgate.bank.tags import Tags
from hsgate.recall import queued
from hsgate.recall.queued import Queued
from hsgate.recall.turn_index import Segment, TurnIndex

SEARCHABLE_BYTES = 8_000_000
"""How much of each bank's newest text is searchable."""
_WRITES_PER_BLOCK = 32
_LARGE_WRITE = 16_000
"""The bytes above which a write is a block by itself."""
_SEGMENTS_PER_STEP = 24
_SLACK = 1.5

Block = tuple[int, ...]
"""The numbers of the writes that are indexed together."""
Work = Iterator[int]
"""An update in pieces. Each piece yields its cost, in segments, so that a step can stop when it has spent enough."""


class IndexGoal(NamedTuple):
    """What an index is brought up to date with."""

    changes: int = -1
    """The count of all transactions but retains'."""
    newest_write: int = 0
    room: int = 0
    room_for_vectors: int = 0


@dataclass(slots=True)
class _Document:
    newest: Queued
    continues: bool
    """Whether its writes are appended to text that has been delivered, if there is any."""
    blocks: dict[Block, list[Segment]] = field(default_factory=dict)


class BankIndex:
    """One caller's documents in one bank, as segments of a `TurnIndex`. `Indexer` lends it to one thread at a time."""

    def __init__(self, bank: str, caller: str) -> None:
        self._bank, self._caller = bank, caller
        self.turns = TurnIndex()
        self.is_current = False
        """Whether it matches the queue. If not, it may lack writes, and hold some that have gone."""
        self._documents: dict[str, _Document] = {}
        self._queue: Connection
        self._work: Work | None = None
        self._state = IndexGoal()
        self._oldest = 0
        """The oldest write that is indexed, if earlier ones were left out for lack of room."""
        self._newest = 0
        self.size = 0
        self.room = self._cut_to = SEARCHABLE_BYTES
        """`_cut_to` is the room as it was when the writes that are larger than it were indexed."""

    @property
    def is_full(self) -> bool:
        return self.size >= self.room

    def step(self, queue: Connection, state: IndexGoal) -> None:
        """Do some of the update. `is_current` then says whether it is done."""
        self._queue, self.is_current = queue, False
        is_own_update = self._work is None or self._state == state
        self._work = self._work or self._update(state)
        if any(spent >= _SEGMENTS_PER_STEP for spent in accumulate(self._work)):
            return
        self._work, self.is_current = None, True
        if not is_own_update:  # An update that began earlier may have missed a change.
            self.step(queue, state)

    def statements_to_embed(self, most: int) -> list[str]:
        blocks = (pair for document in self._documents.values() for pair in document.blocks.items())
        newest_first = (each for _, own in sorted(blocks, key=lambda pair: -pair[0][-1]) for each in reversed(own))
        return self.turns.statements_to_embed(newest_first, self._state.room_for_vectors, most)

    def segments_of(self, document: str) -> list[Segment]:
        blocks = self._documents[document].blocks if document in self._documents else {}
        return [segment for block in sorted(blocks) for segment in blocks[block]]

    def segments_after(self, segment: Segment) -> list[Segment]:
        own = self.segments_of(segment.document)
        return own[own.index(segment) + 1 :] if segment in own else []

    def continues(self, document: str) -> bool:
        return document in self._documents and self._documents[document].continues

    def tags_of(self, queue: Connection, document: str) -> Tags | None:
        """The tags that a document will have after delivery, or None if it has left the queue."""
        if self.is_current and not (newest := self._documents[document].newest).is_batch:
            return Tags(newest.seq, json.loads(newest.tags))
        return queued.tags_by_document(queue, self._bank, self._caller, [document]).get(document)

    def _update(self, state: IndexGoal) -> Work:
        before, self._state, self.room = self._state, state, state.room
        if not 1 / _SLACK < self.room / self._cut_to < _SLACK:
            recut_above, self._cut_to, self._oldest = min(self.room, self._cut_to), self.room, 0
            yield from self._read_from(0, every_document=True, recut_above=recut_above)
        elif state.changes != before.changes:
            yield from self._read_from(self._oldest, every_document=True)
        elif state != before:  # Only retains have come, and they touch only their own documents.
            yield from self._read_from(max(self._oldest, _start_of_block(self._newest)), every_document=False)
        if self._oldest and not self.is_full:  # There is room for older text again.
            self._oldest = 0
            yield from self._read_from(0, every_document=True)

    def _read_from(self, start: int, *, every_document: bool, recut_above: float = inf) -> Work:
        writes, self._newest = queued.writes_since(self._queue, self._bank, self._caller, start)
        by_document: dict[str, list[Queued]] = defaultdict(list)
        for write in writes:
            by_document[write.document].append(write)
        wanted = {block: name for name, own in by_document.items() for block in _blocks(own)}

        sizes = {write.seq: write.size for write in writes}
        reusable: dict[bytes, list[Segment]] = defaultdict(list)
        touched = list(self._documents if every_document else by_document.keys() & self._documents.keys())
        for name in touched:
            replaced = any(write.replaces for write in by_document[name])
            for block in list(self._documents[name].blocks):
                is_gone = wanted.get(block) != name and (every_document or replaced or block[-1] >= start)
                if is_gone or sizes.get(block[0], 0) > recut_above:
                    for segment in self._take(name, block):
                        reusable[segment.digest].append(segment)

        room = self.room
        for block in sorted(wanted, key=max, reverse=True):
            name = wanted[block]
            if room <= 0:
                break
            document = self._documents.setdefault(name, _Document(by_document[name][-1], _continues(by_document[name])))
            if block not in document.blocks:
                if sizes[block[0]] > _LARGE_WRITE:  # Its loading is charged first, so that it waits for its turn.
                    yield sizes[block[0]] // _LARGE_WRITE
                yield from self._add(name, block, reusable)
            room -= sum(segment.size for segment in document.blocks[block])

        for name in touched:
            if not self._documents[name].blocks:
                del self._documents[name]
            elif by_document[name]:
                self._documents[name].newest = by_document[name][-1]
                self._documents[name].continues &= _continues(by_document[name])
        for segment in [*self._take_oldest(), *(each for alike in reusable.values() for each in alike)]:
            self.turns.remove(segment)
            yield 1

    def _add(self, name: str, block: Block, reusable: dict[bytes, list[Segment]]) -> Work:
        segments = self._documents[name].blocks[block] = []
        most = self.size + 2 * self._cut_to  # Labels can make a text's passages far longer than the text.
        for segment in self.turns.add(name, queued.texts(self._queue, block), reusable, self._cut_to):
            segments.append(segment)
            self.size += segment.size
            yield 1
            if self.size > most:
                return

    def _take(self, name: str, block: Block) -> list[Segment]:
        segments = self._documents[name].blocks.pop(block)
        self.size -= sum(segment.size for segment in segments)
        return segments

    def _take_oldest(self) -> list[Segment]:
        """The blocks for which there is no room."""
        if not self.is_full:
            return []
        blocks = [(block[-1], block, name) for name, document in self._documents.items() for block in document.blocks]
        taken, room, oldest = [], self.room, self._newest
        for _, block, name in sorted(blocks, reverse=True):
            if room > 0:
                room -= sum(segment.size for segment in self._documents[name].blocks[block])
                oldest = min(oldest, block[0])
                continue
            taken += self._take(name, block)
            if not self._documents[name].blocks:
                del self._documents[name]
        self._oldest = max(_start_of_block(oldest), 1)  # Never 0, which would say that nothing was left out.
        return taken


def _start_of_block(seq: int) -> int:
    return seq // _WRITES_PER_BLOCK * _WRITES_PER_BLOCK


def _blocks(writes: Sequence[Queued]) -> list[Block]:
    def block_of(write: Queued) -> tuple[int, int]:
        return _start_of_block(write.seq), write.seq if write.size > _LARGE_WRITE else 0

    return [tuple(write.seq for write in block) for _, block in groupby(writes, block_of)]


def _continues(writes: Sequence[Queued]) -> bool:
    return not any(write.replaces for write in writes)
