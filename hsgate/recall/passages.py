"""A passage: whole, adjacent turns of queued text after their date, which a recall shows as it would a fact."""

import base64
import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import pairwise
from math import inf

from hsgate.queue.model import Json
from hsgate.recall.transcripts import Turn

CountTokens = Callable[[Sequence[str]], list[int]]
Order = tuple[float, int, int]
"""A key that is greater for what was said later."""
_TOKENS_OF_A_DATE = 6
BEST_MATCHES = 3
"""How many of the best matches get their follow-ups before any other match gets a place."""
_SHORTEST_EXCERPT = 16
_MOST_CHARS_PER_TOKEN = 6
_ID = re.compile(r"queued-[0-9a-f]{16}-([\w-]+)", re.ASCII)
_FIELDS_OF_A_FACT = ("entities", "occurred_start", "occurred_end", "chunk_id", "source_fact_ids", "scores")


@dataclass(frozen=True, slots=True)
class Source:
    """One item of a write, without its text."""

    seq: int
    number: int
    time: datetime | None
    context: str | None = field(repr=False)
    entities: tuple[str, ...] = field(repr=False)
    metadata: dict[str, str] | None = field(repr=False)
    strategy: str | None = None


@dataclass(frozen=True, slots=True, repr=False)
class Quote:
    """A turn that a search may show, with where it comes from."""

    rowid: int
    turn: Turn
    words: str
    document: str
    source: Source
    tags: Sequence[str]

    @property
    def id(self) -> str:
        """The id of a passage that this turn leads. It spells out the document, so that an error can name that."""
        digest = hashlib.sha256(str(self.turn).encode()).hexdigest()[:16]
        return f"queued-{digest}-{base64.urlsafe_b64encode(self.document.encode()).decode().rstrip('=')}"

    @property
    def order(self) -> Order:
        return order_of(self.turn.time, self.source.seq, self.rowid)

    @property
    def date(self) -> str:
        return self.turn.time.date().isoformat() if self.turn.time else ""

    def goes_with(self, other: "Quote") -> bool:
        """Whether one passage can speak for both."""
        return (self.document, self.date, self.tags) == (other.document, other.date, other.tags)


@dataclass(frozen=True, slots=True, repr=False)
class Match:
    quotes: Sequence[Quote]
    """The turn that matches, and its answer if it asks."""
    sentence: str
    """The sentence that matches best."""
    score: float
    wording: float = 1
    terms: Sequence[str] = ()
    is_close: bool = False
    """Whether it is close to the query in meaning, whatever its words."""
    follow_ups: Sequence[Sequence[Quote]] = ()
    """What was said about it later, as runs of adjacent turns."""
    beside: int | None = None
    """The number of the result of Hindsight's on which it bears."""
    restates: bool = False
    """Whether it has most of that result's words, as a new version of it would."""

    @property
    def lead(self) -> Quote:
        return self.quotes[0]


@dataclass(frozen=True, slots=True)
class Passage:
    text: str = field(repr=False)
    lead: Quote

    @staticmethod
    def of(quotes: Sequence[Quote], lead: Quote) -> "Passage":
        return Passage(" ".join(filter(None, [lead.date, "\n".join(str(quote.turn) for quote in quotes)])), lead)

    def as_result(self, type_field: str, fact_type: str) -> Json:
        return dict.fromkeys(_FIELDS_OF_A_FACT) | {
            "id": self.lead.id,
            "text": self.text,
            type_field: fact_type,
            "context": self.lead.source.context,
            "mentioned_at": self.lead.turn.time and self.lead.turn.time.isoformat(),
            "document_id": self.lead.document,
            "metadata": self.lead.source.metadata or {},
            "tags": list(self.lead.tags),
            "queued": True,
        }


def order_of(time: datetime | None, seq: int, rowid: int) -> Order:
    return time.timestamp() if time else -inf, seq, rowid


def document_of(passage_id: str) -> str | None:
    """The document in a passage's id, or None if it is not such an id."""
    if not (found := _ID.fullmatch(passage_id)):
        return None
    try:
        return base64.urlsafe_b64decode(found[1] + "==").decode()
    except ValueError:
        return None


def assemble(matches: Sequence[Match], room: int, count: CountTokens) -> list[tuple[Passage, Match]]:
    """The passages for as many matches as fit in `room` tokens, each with the match that it is shown for.

    No turn is shown twice. A match's follow-ups come straight after it, and of equal matches the newest is first.
    """
    runs = [(match, run) for match in matches[:BEST_MATCHES] for run in (match.quotes, *match.follow_ups)]
    runs += [(match, match.quotes) for match in matches[BEST_MATCHES:]]
    runs += [(match, run) for match in matches[BEST_MATCHES:] for run in match.follow_ups]
    chosen: dict[int, Quote] = {}
    following: dict[int, int] = {}
    left = room
    for match, run in runs:
        if run is not match.quotes and match.lead.rowid not in chosen:
            continue
        new = [quote for quote in run if quote.rowid not in chosen]
        if left < sum(len(quote.turn.text) for quote in new) // _MOST_CHARS_PER_TOKEN:
            continue
        joins = len(new) < len(run) or any(_adjoins(quote, chosen) for quote in new)
        dates = (not joins) + sum(not a.goes_with(b) for a, b in pairwise(run))
        if (size := sum(count([str(quote.turn) for quote in new])) + dates * _TOKENS_OF_A_DATE) <= left:
            chosen |= {quote.rowid: quote for quote in new}
            following |= {a.rowid: b.rowid for a, b in pairwise(run)}
            left -= size
    if matches and matches[0].lead.rowid not in chosen:
        return [(_cut_to(room, matches[0], count), matches[0])]

    passage_with = _in_passages(chosen, following)
    found: dict[int, tuple[Passage, Match]] = {}
    for match in _newest_first_among_equals([each for each in matches if each.lead.rowid in chosen]):
        for quote in (quote for run in (match.quotes, *match.follow_ups) for quote in run if quote.rowid in chosen):
            if (quotes := passage_with[quote.rowid])[0].rowid not in found:
                found[quotes[0].rowid] = Passage.of(quotes, quote), match
    return list(found.values())


def _adjoins(quote: Quote, chosen: dict[int, Quote]) -> bool:
    return any(rowid in chosen and chosen[rowid].goes_with(quote) for rowid in (quote.rowid - 1, quote.rowid + 1))


def _in_passages(chosen: dict[int, Quote], following: dict[int, int]) -> dict[int, list[Quote]]:
    """For each chosen turn, the run of adjacent turns that it is in."""
    links = {rowid: following.get(rowid, rowid + 1) for rowid in chosen}
    links = {a: b for a, b in links.items() if b in chosen and chosen[a].goes_with(chosen[b])}
    found: dict[int, list[Quote]] = {}
    for rowid in chosen.keys() - links.values():
        run = [chosen[rowid]]
        while run[-1].rowid in links:
            run.append(chosen[links[run[-1].rowid]])
        found |= dict.fromkeys((quote.rowid for quote in run), run)
    return found


def _newest_first_among_equals(matches: Sequence[Match]) -> Iterable[Match]:
    """The matches, with those that hold the same terms equally well in each other's places."""

    def quality(match: Match) -> object:
        return (match.score, match.wording, tuple(match.terms), match.is_close) if match.terms else id(match)

    equals: dict[object, list[Match]] = {}
    for match in sorted(matches, key=lambda match: match.lead.order):
        equals.setdefault(quality(match), []).append(match)
    return [equals[quality(match)].pop() for match in matches]


def _cut_to(room: int, match: Match, count: CountTokens) -> Passage:
    """A turn that is too long for the whole budget, from the sentence that matches best."""
    lead = match.lead
    text = lead.turn.text[lead.turn.text.find(match.sentence) :]
    while True:
        passage = Passage.of([replace(lead, turn=lead.turn._replace(text=text))], lead)
        if count([passage.text])[0] <= room or len(text) <= _SHORTEST_EXCERPT:
            return passage
        text = text[: len(text) * 4 // 5]
