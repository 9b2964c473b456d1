"""A full-text index of one caller's queued text in one bank, so that no score depends on anyone else's text.

It is in memory, so no word outlives its write on disk. Text is indexed in segments of a few thousand characters,
each known by its digest, so a document that is sent again with more at its end costs only what is new.
"""

import hashlib
import json
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby, islice
from math import log
from statistics import fmean

from hsgate.recall import passages, relevance, transcripts
from hsgate.recall.query import Query
from hsgate.recall.queued import Source
from hsgate.recall.relevance import Sentence
from hsgate.recall.transcripts import PART_CHARS, Line, Part

_LONGEST_TITLE = 1000
_TABLE = """PRAGMA auto_vacuum = FULL; PRAGMA temp_store = MEMORY;
            CREATE VIRTUAL TABLE passages USING fts5(terms, text UNINDEXED, tokenize = ascii, columnsize = 0)"""
_ROWS_PER_SEGMENT = 1 << 16  # A passage's rowid is its segment's number times this, plus its own.


@dataclass(slots=True)
class Segment:
    digest: bytes
    number: int
    document: str
    sources: list[Source] = field(default_factory=list)
    """The source of each of its parts."""
    first_parts: list[int] = field(default_factory=list)
    """For each of its passages, the part that it begins in."""
    size: int = 0
    """The bytes that count against what is searchable. Parts that give no passage have none."""


@dataclass(frozen=True, slots=True)
class Hit:
    document: str
    source: Source
    text: str = field(repr=False)
    score: float


class FullTextIndex:
    def __init__(self) -> None:
        self._db = sqlite3.connect(":memory:", check_same_thread=False, isolation_level=None)
        self._db.executescript(_TABLE)
        self._segments: dict[int, Segment] = {}
        self._numbers = count()
        self._passages = 0

    def add(
        self, document: str, texts: Sequence[tuple[Source, str]], reusable: dict[bytes, list[Segment]], most: int
    ) -> Iterator[Segment]:
        """Index the last `most` characters of each text. A segment that is `reusable` is taken from there."""
        parts = ((source, part) for source, text in texts for part in transcripts.parts_of(text, most))
        for group in _in_segments(parts):
            title = _title(document, group[0][0])
            digest = hashlib.sha256("\0".join([title, *(part.text for _, part in group)]).encode()).digest()
            if reusable.get(digest):
                segment = reusable[digest].pop()
            else:
                segment = self._insert(Segment(digest, next(self._numbers), document), title, [p for _, p in group])
            segment.sources = [source for source, _ in group]
            yield segment

    def remove(self, segment: Segment) -> None:
        first = segment.number * _ROWS_PER_SEGMENT
        self._db.execute("DELETE FROM passages WHERE rowid BETWEEN ? AND ?", (first, first + _ROWS_PER_SEGMENT - 1))
        self._passages -= len(segment.first_parts)
        del self._segments[segment.number]

    def search(self, query: Query, allows: Callable[[str, Source], bool], most: int) -> list[Hit]:
        """The passages that reach the query's floor, best first, out of the `most` likeliest."""
        if not query.weights:
            return []
        words, least = relevance.words_to_look_up(query)
        holders = self._holders(words)
        small_talk = relevance.small_talk(query, {word: len(ids) for word, ids in holders.items()}, self._passages)
        # Among passages, a word that many of them hold counts for less.
        rarity = {word: log(1 + self._passages / len(rowids)) for word, rowids in holders.items()}
        values = {word: query.weights[word] * rarity[word] for word in holders}
        likeliest = (
            rowid for rowid in _candidates(holders, query.weights, least, values) if allows(*self._origin(rowid))
        )
        ranked: dict[str, tuple[float, Hit]] = {}
        shown_for_title = set()
        for rowid in islice(likeliest, most):
            terms, text = self._db.execute("SELECT terms, text FROM passages WHERE rowid = ?", (rowid,)).fetchone()
            (title, *sentences), (document, source) = _decoded(terms), self._origin(rowid)
            found = relevance.assess(query, title, sentences)
            if not found or small_talk.issuperset(found.shared) or text in ranked:
                continue
            if found.only_in_title:  # One passage is enough to stand for its document.
                if document in shown_for_title:
                    continue
                shown_for_title.add(document)
            mean_rarity = fmean([rarity.get(w, 1) for w in found.shared], [query.weights[w] for w in found.shared])
            ranked[text] = (found.score * found.wording * mean_rarity, Hit(document, source, text, found.score))
        return [hit for _, hit in sorted(ranked.values(), key=lambda entry: -entry[0])]

    def of_document(self, document: str) -> Iterator[Hit]:
        for segment in [each for each in self._segments.values() if each.document == document]:
            for number, part in enumerate(segment.first_parts):
                rowid = segment.number * _ROWS_PER_SEGMENT + number
                (text,) = self._db.execute("SELECT text FROM passages WHERE rowid = ?", (rowid,)).fetchone()
                yield Hit(document, segment.sources[part], text, 0)

    def _holders(self, words: Sequence[str]) -> dict[str, list[int]]:
        """For each word that any passage holds, the rowids of those that do."""
        # Each word is quoted and has only letters, marks, digits and spaces, so nothing in a query is an operator.
        found = self._db.execute(
            """SELECT value, (SELECT json_group_array(rowid) FROM passages WHERE terms MATCH '"' || value || '"')
               FROM json_each(?)""",
            (json.dumps(words),),
        )
        return {word: json.loads(rowids) for word, rowids in found if rowids != "[]"}

    def _origin(self, rowid: int) -> tuple[str, Source]:
        number, passage = divmod(rowid, _ROWS_PER_SEGMENT)
        segment = self._segments[number]
        return segment.document, segment.sources[segment.first_parts[passage]]

    def _insert(self, segment: Segment, title: str, parts: Sequence[Part]) -> Segment:
        heading = Sentence("", " ".join(each.terms for each in relevance.sentences([Line("", title)])))
        lines = ((number, line) for number, part in enumerate(parts) for line in transcripts.lines_of(part))
        found = []
        for number, (first_part, passage) in enumerate(passages.pack(lines)):
            text, terms = passages.text_of(passage), _encoded([heading, *relevance.sentences(passage)])
            found.append((segment.number * _ROWS_PER_SEGMENT + number, terms, text))
            segment.first_parts.append(first_part)
            segment.size += len(text.encode())
        if found:
            segment.size = max(segment.size + len(title), sum(len(part.text.encode()) for part in parts))
        with self._db:
            self._db.execute("BEGIN")
            self._db.executemany("INSERT INTO passages (rowid, terms, text) VALUES (?, ?, ?)", found)
        self._passages += len(found)
        self._segments[segment.number] = segment
        return segment


def _candidates(
    holders: Mapping[str, list[int]], weights: Mapping[str, float], least: float, values: Mapping[str, float]
) -> list[int]:
    """The passages whose words weigh at least `least`, by the value of those words."""
    weight_of: dict[int, float] = defaultdict(float)
    value_of: dict[int, float] = defaultdict(float)
    for word, rowids in holders.items():
        weight, value = weights[word], values[word]
        for rowid in rowids:
            weight_of[rowid] += weight
            value_of[rowid] += value
    enough = [rowid for rowid, weight in weight_of.items() if weight >= least]
    return sorted(enough, key=lambda rowid: (value_of[rowid], rowid), reverse=True)


def _title(document: str, source: Source) -> str:
    """What a passage is found by besides its text."""
    return "\n".join(each[:_LONGEST_TITLE] for each in (document, source.context or "", " ".join(source.entities)))


def _in_segments(parts: Iterable[tuple[Source, Part]]) -> Iterator[list[tuple[Source, Part]]]:
    """Parts grouped into segments. Short writes of one day and one context share one. A batch's items do not."""

    def apart(entry: tuple[Source, Part]) -> object:
        source = entry[0]
        return (source.date or "")[:10], source.context, source.entities, source.strategy, source.number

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


def _encoded(sentences: Iterable[Sentence]) -> str:
    """Sentences as one text to index. FTS5 passes over the marks between the terms."""
    return "\n".join(f"{label}\t{terms}\t{'?' if is_question else ''}" for label, terms, is_question in sentences)


def _decoded(terms: str) -> list[Sentence]:
    fields = (line.split("\t") for line in terms.split("\n"))
    return [Sentence(label, said, bool(mark)) for label, said, mark in fields]
