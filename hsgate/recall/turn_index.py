"""The turns of one caller's queued text in one bank, with their words in FTS5 and their statements as vectors.

It is in memory, so no word outlives its write on disk. Text is indexed in segments of a few thousand characters,
each known by its digest, so a document that is sent again with more at its end costs only what is new.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count, groupby
from typing import TYPE_CHECKING

from cachetools import LRUCache

from hsgate.recall import transcripts
from hsgate.recall.passages import Source
from hsgate.recall.transcripts import PART_CHARS, Part, Turn, speaker_of
from hsgate.recall.words import fold, is_statement, sentences_of, words_by_sentence, words_of

if TYPE_CHECKING:
    from hsgate.recall.vectors import Place, Vector, Vectors

_LONGEST_TITLE = 1000
_WORDS_REMEMBERED = 5000
_LEAST_BYTES_OF_A_TURN = 60  # What a row costs, however short it is.
_TABLES = """PRAGMA auto_vacuum = FULL; PRAGMA temp_store = MEMORY;
             CREATE VIRTUAL TABLE turns
                 USING fts5(words, also_found_by, label UNINDEXED, text UNINDEXED, tokenize = ascii, columnsize = 0);
             CREATE VIRTUAL TABLE vocabulary USING fts5vocab(turns, row)"""
ROWS_PER_SEGMENT = 1 << 16
"""A turn's rowid is its segment's number times this, plus its own number in the segment."""


@dataclass(slots=True, eq=False)
class Segment:
    digest: bytes
    number: int
    document: str
    title: str = field(repr=False)
    """The words of the document's id, context and entities. The segment's first turn is found by them too."""
    sources: list[Source] = field(default_factory=list)
    """The source of each of its parts."""
    parts: list[int] = field(default_factory=list)
    """For each of its turns, the part that holds it."""
    times: dict[int, datetime] = field(default_factory=dict)
    """The times of the turns that have their own."""
    size: int = 0
    """The bytes that count against what is searchable. Parts that give no turn have none."""
    statements: int = 0
    embedded: "dict[Place, str]" = field(default_factory=dict, repr=False)

    @property
    def rowids(self) -> range:
        return range(first := self.number * ROWS_PER_SEGMENT, first + len(self.parts))

    def source_of(self, rowid: int) -> Source:
        return self.sources[self.parts[rowid % ROWS_PER_SEGMENT]]

    def time_of(self, rowid: int) -> datetime | None:
        return self.times.get(rowid) or self.source_of(rowid).time


class TurnIndex:
    """`BankIndex` adds and removes its segments, and `Search` reads it. No score depends on anyone else's text."""

    def __init__(self) -> None:
        self._db = sqlite3.connect(":memory:", check_same_thread=False, isolation_level=None)
        self._db.executescript(_TABLES)
        self._numbers = count()
        self._awaiting_vectors: list[Segment] = []
        self._words_by_prefix: LRUCache[str, list[str]] = LRUCache(_WORDS_REMEMBERED, lambda words: len(words) + 10)
        """Kept until the next change, since FTS5 reads all of a word's rows to list it."""
        self.segments: dict[int, Segment] = {}
        self.turns = self.statements = 0
        self.vectors: Vectors | None = None

    def add(
        self, document: str, texts: Sequence[tuple[Source, str]], reusable: dict[bytes, list[Segment]], most: int
    ) -> Iterator[Segment]:
        """Index the last `most` characters of each text. A segment that is `reusable` is taken from there."""
        tails = [(source, transcripts.parts_of(text, most)) for source, text in texts]
        del texts  # Indexing takes many steps, and needs only the end of a large text.
        parts = ((source, part) for source, tail in tails for part in tail)
        for group in _in_segments(parts):
            title, own = _title(document, group[0][0]), [part for _, part in group]
            content = [document, title, *(f"{part.speaker}\0{part.text}" for part in own)]
            digest = hashlib.sha256("\0".join(content).encode()).digest()
            if reusable.get(digest):
                segment = reusable[digest].pop()
            else:
                segment = self._insert(Segment(digest, next(self._numbers), document, title), own)
            segment.sources = [source for source, _ in group]
            yield segment

    def remove(self, segment: Segment) -> None:
        self._db.execute(
            "DELETE FROM turns WHERE rowid >= ? AND rowid < ?", (segment.rowids.start, segment.rowids.stop)
        )
        self._drop_vectors(segment)
        self.turns -= len(segment.parts)
        self.statements -= segment.statements
        self._words_by_prefix.clear()
        del self.segments[segment.number]

    # Reading.

    def segment_of(self, rowid: int) -> Segment:
        return self.segments[rowid // ROWS_PER_SEGMENT]

    def turn(self, rowid: int) -> tuple[Turn, str]:
        """A turn, and its words: first those of its label, and then those of each sentence."""
        label, text, words = self._db.execute(
            "SELECT label, text, words FROM turns WHERE rowid = ?", (rowid,)
        ).fetchone()
        return Turn(label, text, self.segment_of(rowid).time_of(rowid)), words

    def words_from(self, prefix: str) -> list[str]:
        if (words := self._words_by_prefix.get(prefix)) is None:
            query = "SELECT term FROM vocabulary WHERE term >= ?1 AND term < ?1 || char(0x10ffff)"
            words = [word for (word,) in self._db.execute(query, (prefix,))]
            if len(words) <= _WORDS_REMEMBERED // 10:
                self._words_by_prefix[prefix] = words
        return words

    def count_holders(self, phrases: Iterable[str]) -> int:
        return int(self._db.execute("SELECT count(*) FROM turns(?)", (_any_of(phrases),)).fetchone()[0])

    def holders(self, phrases: Iterable[str]) -> set[int]:
        """The turns that hold any of the phrases."""
        (rowids,) = self._db.execute("SELECT json_group_array(rowid) FROM turns(?)", (_any_of(phrases),)).fetchone()
        return set(json.loads(rowids))

    def holders_of_all(self, alternatives: Iterable[Iterable[str]]) -> Iterator[int]:
        """The turns that hold a phrase from each of the alternatives, last indexed first."""
        match = " AND ".join(f"({_any_of(phrases)})" for phrases in alternatives)
        return (rowid for (rowid,) in self._db.execute("SELECT rowid FROM turns(?) ORDER BY rowid DESC", (match,)))

    # Vectors.

    def statements_to_embed(self, newest_first: Iterable[Segment], room: int, most: int) -> list[str]:
        """The next statements that need a vector. The segments beyond the newest `room` statements lose theirs."""
        texts: dict[str, None] = {}
        self._awaiting_vectors = []
        for segment in newest_first:
            if room <= 0:
                self._drop_vectors(segment)
            elif len(segment.embedded) < segment.statements and len(texts) < most:
                texts |= dict.fromkeys(reversed(self._link_vectors(segment, self._statements_of(segment))))
                self._awaiting_vectors.append(segment)
            room -= segment.statements
        return list(texts)[:most]

    def add_vectors(self, vectors: "Mapping[str, Vector]") -> None:
        from hsgate.recall.vectors import Vectors  # Without a model, numpy is never loaded.

        known = self.vectors = Vectors() if self.vectors is None else self.vectors
        for segment in (each for each in self._awaiting_vectors if each.number in self.segments):
            statements = self._statements_of(segment)
            for text in vectors.keys() & statements.values():
                if text not in known:
                    known.add(text, vectors[text])
            self._link_vectors(segment, statements)

    def _link_vectors(self, segment: Segment, statements: "Mapping[Place, str]") -> list[str]:
        """Give a segment's statements the vectors that there are. Returns the statements that have none."""
        for place, text in statements.items():
            if self.vectors is not None and text in self.vectors and place not in segment.embedded:
                self.vectors.link(text, place)
                segment.embedded[place] = text
        return [text for place, text in statements.items() if place not in segment.embedded]

    def _drop_vectors(self, segment: Segment) -> None:
        while segment.embedded and self.vectors is not None:
            place, text = segment.embedded.popitem()
            self.vectors.unlink(text, place)

    def _statements_of(self, segment: Segment) -> "dict[Place, str]":
        return _statements_in((rowid, self.turn(rowid)[0]) for rowid in segment.rowids)

    def _insert(self, segment: Segment, parts: Sequence[Part]) -> Segment:
        found = [(number, turn) for number, part in enumerate(parts) for turn in transcripts.turns_of(part)]
        segment.parts = [number for number, _ in found]
        turns = list(zip(segment.rowids, (turn for _, turn in found), strict=True))
        rows = [(rowid, *_words(turn, segment.title * (rowid == turns[0][0])), *turn[:2]) for rowid, turn in turns]
        with self._db:
            self._db.execute("BEGIN")
            self._db.executemany(
                "INSERT INTO turns (rowid, words, also_found_by, label, text) VALUES (?, ?, ?, ?, ?)", rows
            )
        if turns:
            shown = sum(max(len(str(turn).encode()), _LEAST_BYTES_OF_A_TURN) for _, turn in turns) + len(segment.title)
            segment.size = max(shown, sum(len(part.text.encode()) for part in parts))
        statements = _statements_in(turns)
        segment.times, segment.statements = {rowid: turn.time for rowid, turn in turns if turn.time}, len(statements)
        self._link_vectors(segment, statements)  # A segment that has only grown keeps the vectors that it had.
        self.turns, self.statements = self.turns + len(turns), self.statements + len(statements)
        self._words_by_prefix.clear()
        self.segments[segment.number] = segment
        return segment


def _words(turn: Turn, title: str) -> tuple[str, str]:
    """A turn's words, and the others by which it is found: the title's, and its own without their accents."""
    words = words_by_sentence(turn.label, turn.text)
    every = f"{title} {words}"
    return words, title if every.isascii() else " ".join([title, *(set(fold(every).split()) - set(every.split()))])


def _any_of(phrases: Iterable[str]) -> str:
    """An FTS5 query. A phrase has only letters, marks, digits and spaces, so nothing in it is an operator."""
    return " OR ".join(f'"{phrase}"' for phrase in phrases)


def _statements_in(turns: Iterable[tuple[int, Turn]]) -> "dict[Place, str]":
    """What people have stated. Only that is embedded."""
    return {
        (rowid, number): sentence
        for rowid, turn in turns
        if not speaker_of(turn.label).is_a_machine
        for number, sentence in enumerate(sentences_of(turn.text))
        if is_statement(sentence)
    }


def _title(document: str, source: Source) -> str:
    texts = (document, source.context or "", " ".join(source.entities))
    return " ".join(word for text in texts for word in words_of(text[:_LONGEST_TITLE]))


def _in_segments(parts: Iterable[tuple[Source, Part]]) -> Iterator[list[tuple[Source, Part]]]:
    """Parts grouped into segments. Short writes with one context share one. A batch's items do not."""

    def apart(entry: tuple[Source, Part]) -> object:
        source = entry[0]
        return source.context, source.entities, source.strategy, source.number

    for _, alike in groupby(parts, apart):
        group, size = [], 0
        for entry in alike:
            group.append(entry)
            size += len(entry[1].text)
            if size >= PART_CHARS * 3 // 4:
                yield group
                group, size = [], 0
        if group:
            yield group
