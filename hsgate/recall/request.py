"""What a recall's request asks of the queue, and how Hindsight's results measure up to its query."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

from hsgate.bank import tags
from hsgate.hindsight.bank_settings import BankSettings
from hsgate.queue.model import Json
from hsgate.recall import relevance
from hsgate.recall.follow_ups import Fact
from hsgate.recall.periods import DateRange, local
from hsgate.recall.query import Query
from hsgate.recall.quotes import Asked
from hsgate.recall.ranking import BEST_RESULTS


@dataclass(frozen=True, slots=True, repr=False)
class RecallRequest:
    """A request that passages can answer."""

    text: str
    allows: tags.TagFilter
    settings: BankSettings
    max_tokens: int
    fact_type: str
    now: datetime
    window: DateRange | None

    @staticmethod
    def of(body: Json, settings: BankSettings, now: float) -> "RecallRequest | None":
        """None if Hindsight will refuse the request, or if no passage could be shown for it."""
        text, types, zone = body.get("query"), body.get("types") or ["world"], ZoneInfo(settings.zone)
        allows, max_tokens = tags.filter_of(body, settings.label_tags), str(body.get("max_tokens", 4096))
        floors = body.get("min_scores") or {}  # A passage has none of the scores that they are for.
        well_formed = isinstance(types, list) and isinstance(floors, dict) and re.fullmatch(r"[0-9]{1,18}", max_tokens)
        if not (isinstance(text, str) and allows and well_formed) or any(floors.values()):
            return None
        if not (settings.protections.of_bank.shows_text or settings.protections.by_strategy):
            return None
        window = body.get("temporal_window")
        start, end = (_time(window.get(each), zone) if isinstance(window, dict) else None for each in ("start", "end"))
        period = DateRange(start, end + timedelta(microseconds=end.year < 9999)) if start and end else None
        asked_at = _time(body.get("query_timestamp"), zone) or datetime.fromtimestamp(now, zone)
        if not 1000 < asked_at.year < 9000:  # Then no period can run off the calendar.
            asked_at = datetime.fromtimestamp(now, zone)
        return RecallRequest(text, allows, settings, int(max_tokens), str(types[0]), asked_at, period)

    def read_query(self) -> Asked:
        """Read the query's words and its period. That may load a language's lists, so it belongs in a thread."""
        query = Query.of(self.text).asked_at(self.now, self.window)
        return Asked(query, self.allows, self.settings.protections, ZoneInfo(self.settings.zone))


def scores_of(results: Sequence[Json], asked: Asked) -> list[float]:
    def is_in_period(result: Json) -> bool:
        times = (_time(result.get(name), asked.zone) for name in ("mentioned_at", "occurred_start"))
        return asked.query.period is not None and any(map(asked.query.period.holds, times))

    return [relevance.score(asked.query, each["text"], is_in_period=is_in_period(each)) for each in results]


def best_fact(results: Sequence[Json], asked: Asked) -> Fact | None:
    """The one of Hindsight's first results that answers the query best, if any shares enough of its words."""
    scores = scores_of(results[:BEST_RESULTS], asked)
    best = max(scores, default=0)
    if not best or best < relevance.floor(asked.query) / 2:
        return None
    result = results[number := scores.index(best)]
    text = result["text"].partition(" | ")[0]  # Hindsight adds when, who and why to a fact.
    return Fact(number, text, _time(result.get("mentioned_at"), asked.zone), result.get("document_id"))


def _time(value: object, zone: tzinfo) -> datetime | None:
    try:
        return local(datetime.fromisoformat(value), zone) if isinstance(value, str) else None
    except ValueError:
        return None
