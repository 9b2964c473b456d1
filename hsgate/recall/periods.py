"""The period that a query asks about, as Hindsight reads it: whole days, and weeks that begin on a Monday."""

import re
import threading
from datetime import datetime, timedelta, tzinfo
from typing import NamedTuple

from hsgate.recall.lexicon import Lexicon
from hsgate.recall.words import words_of

_LOCK = threading.Lock()  # dateparser's caches are not safe for threads.
_LONGEST_TEXT = 200  # dateparser takes seconds for a few thousand characters of numbers.
_DATE_IN_NUMBERS = re.compile(r"\d{4}-\d\d-\d\d|\d+([./])\d+\1\d+")
_ABBREVIATION = re.compile(r"[a-z]{1,3}|[а-я]{1,3}|\d+")  # noqa: RUF001
"""Words that make no date by themselves, although dateparser reads "we" and "sat" as days, and 8080 as a year."""
_DAYS_AGO = {
    r"the day before yesterday|позавчера": (2, 2),
    r"heute (?:morgen|früh)|esta mañana": (0, 0),
    r"gestern (?:morgen|früh)|ayer por la mañana": (1, 1),
    r"last night": (1, 0),
    r"couple (?:of )?days ago|пару дней назад": (3, 1),
    r"few days ago|несколько дней назад": (5, 2),
    r"couple (?:of )?weeks ago|пару недель назад": (21, 7),
    r"few weeks ago|несколько недель назад": (35, 14),
}
_LAST_WEEK = r"semana pasada|settimana scorsa|semaine dernière|прошлой неделе"
_LAST_WEEKEND = r"last weekend|letztes wochenende|fin de semana pasado|week-?end dernier|прошлых выходных"
"""With `_DAYS_AGO` and `_LAST_WEEK`, the phrases that dateparser misses or misreads."""


class DateRange(NamedTuple):
    start: datetime
    end: datetime
    phrase: str = ""
    """The words of the query that name it."""

    def holds(self, moment: datetime | None) -> bool:
        return moment is not None and self.start <= moment < self.end


def local(moment: datetime, zone: tzinfo) -> datetime:
    """A time with the offset that says which day it was. That is the bank's, unless it has its own that is not UTC."""
    if moment.tzinfo is None:
        return moment.replace(tzinfo=zone)
    try:
        return moment if moment.utcoffset() else moment.astimezone(zone)
    except OverflowError:  # It is on the first or last day that there is.
        return moment


def period_in(text: str, now: datetime, lexicon: Lexicon) -> DateRange | None:
    """The first period that a text names, of those that have begun."""
    today = now.replace(hour=0, minute=0, second=0, microsecond=0)

    def days_ago(first: int, last: int, phrase: str) -> DateRange:
        return DateRange(today - timedelta(first), today - timedelta(last - 1), phrase)

    weekday = now.weekday()
    phrases = {_LAST_WEEKEND: (weekday + 2, weekday + 1), _LAST_WEEK: (weekday + 7, weekday + 1)} | _DAYS_AGO
    for pattern, (first, last) in phrases.items():
        if found := re.search(rf"\b(?:{pattern})\b", text, re.IGNORECASE):
            return days_ago(first, last, found[0])
    for phrase, moment, unit in _dates_in(text[:_LONGEST_TEXT], now.replace(tzinfo=None), lexicon):
        if (period := _whole(unit, moment.replace(tzinfo=now.tzinfo), phrase)).start <= now:
            return period
    return None


def _dates_in(text: str, now: datetime, lexicon: Lexicon) -> list[tuple[str, datetime, str | None]]:
    """Each phrase that names a date, with that date and its unit."""
    from dateparser.date import DateDataParser  # Here and not at start-up, for its time and memory.
    from dateparser.search import search_dates

    languages = ["en" if lexicon.may_be_english else {"sh": "sr"}.get(lexicon.language, lexicon.language)]
    # dateparser prepares its dictionaries for each distinct setting, so the minutes are left out.
    settings = {"RELATIVE_BASE": now.replace(minute=0, second=0, microsecond=0), "PREFER_DATES_FROM": "past"}
    with _LOCK:
        try:
            found = search_dates(text, languages=languages, settings=settings) or []
            parser = DateDataParser(languages, settings=settings)
            return [(it, moment, parser.get_date_data(it).period) for it, moment in found if _is_a_date(it)]
        except Exception:  # dateparser has internal errors on odd input. Hindsight, too, then goes on with no period.
            return []


def _is_a_date(phrase: str) -> bool:
    words = words_of(phrase)
    is_day_and_month = any(word[0].isdigit() and len(word) != 4 for word in words) and any(
        map(str.istitle, phrase.split())
    )
    return is_day_and_month or bool(_DATE_IN_NUMBERS.search(phrase)) or not all(map(_ABBREVIATION.fullmatch, words))


def _whole(unit: str | None, moment: datetime, phrase: str) -> DateRange:
    """The day, week, month or year that holds a moment."""
    day = moment.replace(hour=0, minute=0, second=0, microsecond=0)
    try:
        match unit:
            case "week":
                return DateRange(start := day - timedelta(day.weekday()), start + timedelta(7), phrase)
            case "month":
                return DateRange(start := day.replace(day=1), (start + timedelta(31)).replace(day=1), phrase)
            case "year":
                return DateRange(start := day.replace(month=1, day=1), (start + timedelta(366)).replace(day=1), phrase)
        return DateRange(day, day + timedelta(1), phrase)
    except OverflowError:
        return DateRange(day, day, phrase)
