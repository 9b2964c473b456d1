"""An index of one caller's queued text in one bank, by words and by meaning. No score depends on anyone else's text.

It is in memory, so no word outlives its write on disk. Text is indexed in segments of a few thousand characters,
each known by its digest, so a document that is sent again with more at its end costs only what is new.
"""

import hashlib
import json
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count, groupby, islice, zip_longest
from math import log
from statistics import fmean
from typing import TYPE_CHECKING

from pydantic_core import from_json, to_json

from hsgate.recall import excerpts, meaning, passages, relevance, transcripts
from hsgate.recall.excerpts import Said
from hsgate.recall.meaning import Embedder
from hsgate.recall.query import Query
from hsgate.recall.queued import Source
from hsgate.recall.relevance import Sentence
from hsgate.recall.statements import Statements
from hsgate.recall.transcripts import PART_CHARS, Line, Part
from hsgate.recall.words import terms_of

if TYPE_CHECKING:
    from hsgate.recall.vectors import Place

_LONGEST_TITLE = 1000
_TABLE = """PRAGMA auto_vacuum = FULL; PRAGMA temp_store = MEMORY;
            CREATE VIRTUAL TABLE passages USING fts5(terms, said UNINDEXED, tokenize = ascii, columnsize = 0)"""
_ROWS_PER_SEGMENT = 1 << 16  # A passage's rowid is its segment's number times this, plus its own.

Allows = Callable[[str, Source], bool]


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


@dataclass(frozen=True, slots=True, eq=False)
class Hit:
    document: str
    source: Source
    sentences: Sequence[Said] = field(repr=False)
    whole: str = field(repr=False)
    """The passage of which those are an excerpt."""
    score: float
    shared_words: int = 0
    is_close: bool = False
    """Whether it is close to the query in meaning."""

    @property
    def text(self) -> str:
        return excerpts.text_of(self.sentences)


class FullTextIndex:
    def __init__(self) -> None:
        self._db = sqlite3.connect(":memory:", check_same_thread=False, isolation_level=None)
        self._db.executescript(_TABLE)
        self._segments: dict[int, Segment] = {}
        self._numbers = count()
        self._passages = 0
        self.statements = Statements(lambda segment: _statements_in(self._passages_of(segment)))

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
        self.statements.remove(segment.number)
        del self._segments[segment.number]

    def search(self, query: Query, allows: Allows, most: int, embedder: Embedder | None) -> list[Hit]:
        """The best by words and the best by meaning, in turns. A passage that is both is shown for its words."""
        near = self.statements.near(query, embedder) if embedder else {}
        by_meaning, by_words = self._by_meaning(query, allows, near), self._by_words(query, allows, most)
        by_chance = [hit for hit in by_words if by_meaning and self._is_by_chance(hit, near)]
        in_turns = chain.from_iterable(zip_longest([hit for hit in by_words if hit not in by_chance], by_meaning))
        of_whole = {hit.whole: hit for hit in by_words}
        hits: dict[str, Hit] = {}
        for hit in filter(None, chain(in_turns, by_chance)):
            same = of_whole.get(hit.whole)
            shown = same if same and set(hit.sentences) <= set(same.sentences) else hit
            hits[shown.text] = replace(shown, is_close=hit.is_close or hits.get(shown.text, shown).is_close)
        return list(hits.values())

    def of_document(self, document: str) -> Iterator[Hit]:
        for segment in [each for each in self._segments.values() if each.document == document]:
            for rowid, said in self._passages_of(segment.number):
                yield Hit(*self._origin(rowid), said, excerpts.text_of(said), 0)

    def _by_words(self, query: Query, allows: Allows, most: int) -> list[Hit]:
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
            terms, stored = self._db.execute("SELECT terms, said FROM passages WHERE rowid = ?", (rowid,)).fetchone()
            (title, *sentences), (document, source) = _decoded(terms), self._origin(rowid)
            found = relevance.assess(query, title, sentences)
            if not found or small_talk.issuperset(found.shared):
                continue
            said = _said_in(stored)
            if any(found.by_sentence):
                excerpt = excerpts.by_words(query, said, found.by_sentence)
            else:  # One passage is enough to stand for a document that is found by its title.
                excerpt = [] if document in shown_for_title else excerpts.opening(said)
                shown_for_title.add(document)
            if excerpt and (text := excerpts.text_of(excerpt)) not in ranked:
                mean_rarity = fmean([rarity.get(w, 1) for w in found.shared], [query.weights[w] for w in found.shared])
                hit = Hit(document, source, excerpt, excerpts.text_of(said), found.score, len(found.shared))
                ranked[text] = (found.score * found.wording * mean_rarity, hit)
        return [hit for _, hit in sorted(ranked.values(), key=lambda entry: -entry[0])]

    def _by_meaning(self, query: Query, allows: Allows, near: Mapping[str, float]) -> list[Hit]:
        hits: list[Hit] = []
        best = 0.0
        for text, similarity in near.items():
            if not meaning.is_close(query, text, similarity, best) or " ".join(terms_of(text)) in query.repeats:
                continue
            places = reversed(self.statements.places_of(text))
            if place := next((each for each in places if allows(*self._origin(each[0]))), None):
                (stored,) = self._db.execute("SELECT said FROM passages WHERE rowid = ?", place[:1]).fetchone()
                said, best = _said_in(stored), best or similarity
                excerpt = excerpts.around(place[1:], said)
                hits.append(Hit(*self._origin(place[0]), excerpt, excerpts.text_of(said), 0, is_close=True))
            if len(hits) == meaning.MOST_MATCHES:
                break
        return hits

    def _is_by_chance(self, hit: Hit, near: Mapping[str, float]) -> bool:
        """Whether it shares just one word with the query, and is known to mean something else."""
        embedded = [text for said in hit.sentences if self.statements.has_vector(text := said.text.strip())]
        return hit.shared_words == 1 and bool(embedded) and near.keys().isdisjoint(embedded)

    def _passages_of(self, segment: int) -> list[tuple[int, list[Said]]]:
        first = segment * _ROWS_PER_SEGMENT
        query = "SELECT rowid, said FROM passages WHERE rowid BETWEEN ? AND ?"
        return [
            (rowid, _said_in(said)) for rowid, said in self._db.execute(query, (first, first + _ROWS_PER_SEGMENT - 1))
        ]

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
        found, written = [], []
        for rowid, (first_part, passage) in enumerate(passages.pack(lines), segment.number * _ROWS_PER_SEGMENT):
            written.append((rowid, said := excerpts.said_in(passage)))
            terms = _encoded([heading, *(relevance.sentence(each.label, each.text) for each in said)])
            found.append((rowid, terms, to_json(said)))
            segment.first_parts.append(first_part)
            segment.size += len(passages.text_of(passage).encode())
        self.statements.add(segment.number, _statements_in(written))
        if found:
            segment.size = max(segment.size + len(title), sum(len(part.text.encode()) for part in parts))
        with self._db:
            self._db.execute("BEGIN")
            self._db.executemany("INSERT INTO passages (rowid, terms, said) VALUES (?, ?, ?)", found)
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


def _said_in(stored: bytes) -> list[Said]:
    return [Said(*each) for each in from_json(stored)]


def _statements_in(found: Iterable[tuple[int, Sequence[Said]]]) -> "dict[Place, str]":
    return {
        (rowid, at): each.text.strip()
        for rowid, said in found
        for at, each in enumerate(said)
        if each.is_a_persons_statement
    }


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
