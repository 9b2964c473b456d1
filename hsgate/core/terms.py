"""Text and queries as FTS5 takes them. Its tokenizer splits at spaces, so scripts with none are cut into pairs."""

import re
import unicodedata

_UNSPACED = re.compile(  # Thai, Lao, Myanmar, Khmer, kana, Han and Hangul, whose words carry their particles.
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff"
    "\uff66-\uff9f\U00020000-\U0003ffff]+"
)
_LONGEST_QUERY = 8000
_MOST_TERMS = 400
_STOP_WORDS = frozenset(
    """a about above after again against all am an and any are as at be because been before being below between both but
    by can could d did do does doing down during each few for from further had has have having he her here hers herself
    him himself his how i if in into is it its itself just ll m me more most my myself no nor not now of off on once
    only or other our ours ourselves out over own re s same she should so some such t than that the their theirs them
    themselves then there these they this those through to too under until up ve very was we were what when where which
    while who whom why will with would you your yours yourself yourselves""".split()  # noqa: SIM905
)


def indexed(text: str) -> str:
    """A run's last character also stands alone, so that every character begins some term."""
    return text if text.isascii() else _UNSPACED.sub(lambda run: f" {' '.join(_pairs(run[0]))} {run[0][-1]} ", text)


def terms_of(query: str) -> list[str]:
    words = "".join(char if unicodedata.category(char)[0] in "LNM" else " " for char in query[:_LONGEST_QUERY].lower())
    cut = _UNSPACED.sub(lambda run: f" {' '.join(_pairs(run[0])) or run[0]} ", words)
    return list(dict.fromkeys(term for term in cut.split() if term not in _STOP_WORDS))[:_MOST_TERMS]


def match_any(terms: list[str]) -> str:
    """Each term is quoted and holds only letters, marks and digits, so nothing in a query is an operator."""
    return " OR ".join(f'"{term}"' + "*" * (len(term) == 1 and bool(_UNSPACED.match(term))) for term in terms)


def _pairs(run: str) -> list[str]:
    return [run[start : start + 2] for start in range(len(run) - 1)]
