"""One recall's search of a bank's index: the turns that bear on the query, and what was said about them later."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice, zip_longest
from statistics import fmean

from hsgate.recall import meaning, relevance
from hsgate.recall.candidates import CandidateTurns
from hsgate.recall.follow_ups import FollowUps
from hsgate.recall.meaning import Embedder
from hsgate.recall.passages import BEST_MATCHES, Match, Quote
from hsgate.recall.query import THEN
from hsgate.recall.quotes import Quotes
from hsgate.recall.transcripts import Speaker, speaker_of
from hsgate.recall.words import is_statement, only_asks, sentences_of, words_of

_PER_SIMILARITY = 6
"""What similarity in meaning adds to the rank of a turn that matches by its words."""
_FOLLOWED_UP = 2
"""How many of the best matches get later statements on their subject."""
_CHARS_PER_TOKEN, _LEAST_CHARS_SHOWN = 4, 20
_FEWEST_ASSESSED, _MOST_ASSESSED, _CHARS_TO_CHOOSE_FROM = 20, 1000, 6000


class Search:
    """Finds the queued turns that answer one query. `Recall` makes one for each read of the queue, in a thread."""

    def __init__(self, quotes: Quotes, embedder: Embedder | None) -> None:
        self._quotes, self._index, self._query, self._embedder = quotes, quotes.index, quotes.asked.query, embedder
        self._follow_ups = FollowUps(quotes, embedder)

    def matches(self, max_tokens: int) -> list[Match]:
        """The best by words and the best by meaning, in turns, each with what was said about it next."""
        near = self._near()
        by_meaning, by_words = self._by_meaning(near), self._by_words(near, max_tokens)
        by_chance = {rowid for rowid, match in by_words.items() if by_meaning and self._is_by_chance(match, near)}
        in_turns = chain.from_iterable(zip_longest([each for each in by_words if each not in by_chance], by_meaning))
        found, room = [], _CHARS_PER_TOKEN * max_tokens
        for rowid in dict.fromkeys([*(each for each in in_turns if each is not None), *by_words]):
            match = replace(by_words.get(rowid) or by_meaning[rowid], is_close=rowid in by_meaning)
            found.append(replace(match, follow_ups=self._follow_ups.said_next(match.lead)) if room > 0 else match)
            room -= len(match.lead.turn.text)
        best, rest = found[:BEST_MATCHES], found[BEST_MATCHES:]
        answers = [match for match in best[:_FOLLOWED_UP] if self._may_be_the_answer(match, near)]
        later = [each for match in answers for each in self._follow_ups.matches_after(match)]
        return [*best, *later, *rest]

    def _by_words(self, near: dict[str, float], max_tokens: int) -> dict[int, Match]:
        """The turns that reach the query's floor, best first, out of the likeliest that might be shown."""
        if not (query := self._query).weights:
            return {}
        terms, least = relevance.terms_to_look_up(query)
        candidates, bonus = CandidateTurns(self._index, query, terms, self._quotes.asked.zone), self._bonus_for(near)
        small_talk = relevance.small_talk(query, candidates.counts, self._index.turns)
        ranked: list[tuple[float, Match]] = []
        for quote in _enough_for(max_tokens, self._quotes.of_rows(candidates.likeliest(least, bonus), None)):
            title = self._index.segment_of(quote.rowid).title
            is_in_period = query.period is not None and query.period.holds(quote.turn.time)
            found = relevance.assess(query, quote.turn, quote.words, title, is_in_period=is_in_period)
            if not found or small_talk.issuperset(found.shared) or not (quotes := self._shown_for(quote, found)):
                continue
            rarities = [candidates.rarity.get(term, 1) for term in found.shared]
            rank = found.score * found.wording * fmean(rarities, [query.weights[term] for term in found.shared])
            rank += candidates.value_of_neighbours(quote.rowid, found.shared) + bonus.get(quote.rowid, 0)
            ranked.append((round(rank, 4), Match(quotes, found.best, found.score, found.wording, found.shared)))
        ranked.sort(key=lambda entry: (entry[0], entry[1].lead.order), reverse=True)
        distinct: dict[object, Match] = {}
        for _, match in ranked:  # One turn is enough to stand for its repeats, or for a document's title.
            own_terms = f" {query.forms.terms_in(match.lead.words)} {THEN} "
            is_by_title = not any(f" {term} " in own_terms for term in match.terms)
            distinct.setdefault(match.lead.document if is_by_title else match.lead.turn[:2], match)
        return {match.lead.rowid: match for match in distinct.values()}

    def _shown_for(self, quote: Quote, found: relevance.Assessment) -> list[Quote]:
        """The turns to show for one that matches. A question is shown only with a person's answer."""
        speaker = speaker_of(quote.turn.label)
        told_before = self._terms_told_before(quote) if speaker.is_a_machine else []
        if not relevance.is_worth_showing(self._query, quote.turn, found, told_before):
            return []
        if not (found.only_asks and found.said) or THEN in found.shared:
            return [] if relevance.only_repeats(self._query, quote.words) else [quote]
        after = quote.turn.text.partition(found.best)[2]
        if speaker is Speaker.UNKNOWN and not all(map(only_asks, sentences_of(after))):
            return [quote]
        answer = next(self._quotes.after(quote), None)
        if (
            answer
            and not speaker_of(answer.turn.label).is_a_machine
            and not relevance.only_repeats(self._query, answer.words)
        ):
            return [quote, answer]
        return [quote] if speaker is Speaker.NAMED and not relevance.only_repeats(self._query, quote.words) else []

    def _terms_told_before(self, quote: Quote) -> list[str]:
        before = (
            self._quotes.get(quote.rowid - 1) if quote.rowid - 1 in self._index.segment_of(quote.rowid).rowids else None
        )
        if before is None or speaker_of(before.turn.label).is_a_machine:
            return []
        told = relevance.sentences_with(self._query.weights, self._query, before.turn.text, before.words)
        return [
            term for term in self._query.weights for text, terms in told if f" {term} " in terms and is_statement(text)
        ]

    def _near(self) -> dict[str, float]:
        """The statements that may be close to the query in meaning, nearest first, each with its similarity."""
        embedder, vectors = self._embedder, self._index.vectors
        if not (embedder and vectors and meaning.can_search(self._query, embedder)):
            return {}
        base = embedder.baseline
        found = vectors.nearest(embedder.embed(self._query.gist), base + meaning.PERSONAL * (1 - base))
        return {text: (cosine - base) / (1 - base) for text, cosine in found}

    def _bonus_for(self, near: dict[str, float]) -> dict[int, float]:
        nearest = reversed(list(islice(near.items(), meaning.MOST_RANKED)))
        return {
            rowid: _PER_SIMILARITY * (it - meaning.PERSONAL) for text, it in nearest for rowid in self._rows_with(text)
        }

    def _by_meaning(self, near: dict[str, float]) -> dict[int, Match]:
        found: dict[int, Match] = {}
        query, best = self._query, 0.0
        for text, similarity in near.items():
            if len(found) == meaning.MOST_MATCHES or not meaning.may_be_close(similarity, best):
                break
            is_repeat = query.forms.terms_in(" ".join(words_of(text))) in query.repeats
            if is_repeat or not meaning.is_close(query, text, similarity):
                continue
            if quote := next(self._quotes.of_rows(sorted(self._rows_with(text), reverse=True), None), None):
                found.setdefault(quote.rowid, Match([quote], text, 0))
                best = best or similarity
        return found

    def _rows_with(self, statement: str) -> list[int]:
        return [rowid for rowid, _ in self._index.vectors.places_of(statement)] if self._index.vectors else []

    def _is_by_chance(self, match: Match, near: dict[str, float]) -> bool:
        """Whether a turn shares just one term with the query, and is known to mean something else."""
        is_embedded = self._index.vectors is not None and match.sentence in self._index.vectors
        return len(match.terms) == 1 and THEN not in match.terms and is_embedded and match.sentence not in near

    def _may_be_the_answer(self, match: Match, near: dict[str, float]) -> bool:
        is_strong = relevance.is_strong(self._query, match.score) or near.get(match.sentence, 0) >= meaning.IMPERSONAL
        return is_strong and not speaker_of(match.lead.turn.label).is_a_machine


def _enough_for(max_tokens: int, quotes: Iterable[Quote]) -> Iterator[Quote]:
    """The first turns, up to as many as fill the budget and some more to choose from."""
    room = _CHARS_PER_TOKEN * max_tokens + _CHARS_TO_CHOOSE_FROM
    for number, quote in enumerate(islice(quotes, _MOST_ASSESSED)):
        if room <= 0 and number >= _FEWEST_ASSESSED:
            return
        room -= len(quote.turn.text) + _LEAST_CHARS_SHOWN
        yield quote
