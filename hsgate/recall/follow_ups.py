"""What was said about a statement later, which may correct it. No word is taken to mean "sorry"."""

import re
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import islice

from hsgate.recall import meaning, queued, relevance
from hsgate.recall.candidates import CandidateTurns
from hsgate.recall.meaning import Embedder
from hsgate.recall.passages import Match, Order, Quote, order_of
from hsgate.recall.query import Query
from hsgate.recall.quotes import Quotes
from hsgate.recall.transcripts import name_of, speaker_of
from hsgate.recall.words import is_statement, words_of

_SECONDS_BETWEEN_NOTES = 600
_GENERATED_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_MOST_LATER, _MOST_CONSIDERED = 2, 12
_MOST_SUBJECT_TERMS = 6
_FEW_TURNS = 5


@dataclass(frozen=True, slots=True)
class Fact:
    """One of Hindsight's results."""

    number: int
    text: str = field(repr=False)
    time: datetime | None
    document: str | None


class FollowUps:
    """`Search` asks this about the turns that it has found, and `Recall` about Hindsight's best result."""

    def __init__(self, quotes: Quotes, embedder: Embedder | None) -> None:
        self._quotes, self._index, self._query, self._embedder = quotes, quotes.index, quotes.asked.query, embedder

    def matches_beside(self, fact: Fact) -> list[Match]:
        """The queued statements that bear on one of Hindsight's results."""
        found = self._statements_about(fact.text, order_of(fact.time, -1, -1))
        if fact.document and self._quotes.bank.continues(fact.document):  # Its first queued turn is what was said next.
            of_people = (
                it for it in self._quotes.of_document(fact.document) if not speaker_of(it.turn.label).is_a_machine
            )
            found += [
                (quote, quote.turn.text)
                for quote in islice(of_people, 1)
                if not relevance.only_repeats(self._query, quote.words)
            ]
        stated = Query.of(fact.text) if found else self._query
        return [
            replace(
                self._match(quote, said), beside=fact.number, restates=relevance.score(stated, said) >= stated.total / 2
            )
            for quote, said in found
        ]

    def matches_after(self, match: Match) -> list[Match]:
        """The later statements on the subject of a match. They rank as it does."""
        found = self._statements_about(match.sentence, match.lead.order)
        return [replace(self._match(quote, said), score=match.score, is_close=match.is_close) for quote, said in found]

    def _match(self, quote: Quote, said: str) -> Match:
        return Match([quote], said, relevance.score(self._query, said), follow_ups=self.said_next(quote))

    def said_next(self, quote: Quote) -> list[list[Quote]]:
        """The same person's following turn. If just one turn parts the two, they make one passage with it."""
        name, between = name_of(quote.turn.label), list[Quote]()
        if speaker_of(name).is_a_machine:
            return []
        for other in self._quotes.after(quote):
            if name_of(other.turn.label) == name:
                is_whole = len(between) <= 1
                return (
                    []
                    if relevance.only_repeats(self._query, other.words)
                    else [[quote, *between, other] if is_whole else [other]]
                )
            between.append(other)
        return [[note]] if not (name or between) and (note := self._next_note(quote)) else []

    def _next_note(self, note: Quote) -> Quote | None:
        """Notes that are sent one by one with no document id are a conversation too."""
        if _GENERATED_ID.fullmatch(note.document):
            document = queued.document_written_next(self._quotes.queue, note.source.seq, _SECONDS_BETWEEN_NOTES)
            if document and _GENERATED_ID.fullmatch(document):
                return next((each for each in self._quotes.of_document(document, most=1) if not each.turn.label), None)
        return None

    def _statements_about(self, told: str, after: Order) -> list[tuple[Quote, str]]:
        """People's later statements on the subject of what was told, newest first, each with its turn.

        A statement shares the subject if it has one of its words, and is close to it in meaning. Where the meaning is
        not known, the word must also be in the query, and in few turns.
        """
        subject = Query.of(told)
        asked = {subject.forms[word] for word in words_of(told) if self._query.forms[word] in self._query.weights}
        by_weight = sorted(subject.weights, key=subject.weights.__getitem__, reverse=True)
        terms = list(dict.fromkeys([*by_weight[:_MOST_SUBJECT_TERMS], *filter(asked.__contains__, by_weight)]))
        candidates, found = CandidateTurns(self._index, subject, terms, self._quotes.asked.zone), []
        few = {
            term for term, count in candidates.counts.items() if count <= _FEW_TURNS and asked.issuperset(term.split())
        }
        likeness = meaning.Likeness(told, subject, self._embedder, self._index.vectors)
        rowids = (each for each in candidates.with_rare_terms(0, {}) if self._quotes.order_of(each) > after)
        later = self._quotes.of_rows(rowids, 20 * _MOST_CONSIDERED)
        for quote in islice((it for it in later if not speaker_of(it.turn.label).is_a_machine), _MOST_CONSIDERED):
            for said, own in relevance.sentences_with(terms, subject, quote.turn.text, quote.words):
                shared = {term for term in terms if f" {term} " in own}
                if is_statement(said) and said != told and not relevance.only_repeats(self._query, quote.words):
                    weight = max(subject.weights[term] for term in shared)
                    if likeness.is_about_it(said, weight, is_asked=bool(shared & asked), if_unknown=bool(shared & few)):
                        found.append((quote, said))
                        break
        return sorted(found, key=lambda pair: pair[0].order, reverse=True)[:_MOST_LATER]
