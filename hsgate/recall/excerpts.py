"""The part of a passage that is worth showing: the sentences that bear on the query, with who said them once."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from hsgate.recall.query import Query
from hsgate.recall.transcripts import Line, Speaker, speaker_of
from hsgate.recall.words import is_personal, is_question, spaced_sentences_of

_SHARE_OF_THE_BEST = 0.5
_RARE_WORD = 2.5
_OPENING_CHARS = 200
_HAS_THREE_WORDS = re.compile(r"\S+\s+\S+\s+\S|[^\x00-\u2e7f]{4}")  # Or four characters of a script with no spaces.
_CLAUSE_BEFORE_A_QUESTION = re.compile(r"(?:\S+\s+){2,}\S+\s?[,;:—-]\s")
_REFERS_BACK = re.compile(r"(?:It|Its|He|His|She|Her|They|Their|That|This|These|Those)\b")


class Said(NamedTuple):
    """A sentence as it was written, with the space after it."""

    line: int
    label: str
    text: str

    @property
    def only_asks(self) -> bool:
        """Whether it is a question with no statement before it, unlike "I am vegan, so what can I cook?"."""
        return is_question(self.text) and not _CLAUSE_BEFORE_A_QUESTION.match(self.text)

    @property
    def is_a_persons_statement(self) -> bool:
        is_by_a_person = speaker_of(self.label) not in (Speaker.ASSISTANT, Speaker.TOOL)
        return is_by_a_person and not self.only_asks and _HAS_THREE_WORDS.match(self.text) is not None


def said_in(lines: Iterable[Line]) -> list[Said]:
    return [Said(at, label, each) for at, (label, text) in enumerate(lines) for each in spaced_sentences_of(text)]


def by_words(query: Query, passage: Sequence[Said], shared: Sequence[Sequence[str]]) -> list[Said]:
    """The excerpt for the words that each sentence shares with the query. It is empty if none is worth showing."""
    weights = [sum(query.weights[word] for word in words) for words in shared]
    least = _SHARE_OF_THE_BEST * max(weights)
    told = {word for said, words in zip(passage, shared, strict=True) if said.is_a_persons_statement for word in words}
    is_keyword = len(query.weights) == 1 and not is_personal(query.gist)
    chosen: set[int] = set()
    for at, (said, words, weight) in enumerate(zip(passage, shared, weights, strict=True)):
        speaker = speaker_of(said.label)
        if not weight or (weight < least and speaker is not Speaker.NAMED):
            continue
        if said.only_asks:
            chosen |= {at, *answer} if (answer := _answer_to(at, passage)) else set()
        elif speaker not in (Speaker.ASSISTANT, Speaker.TOOL):
            chosen.add(at)
        elif (len(words) > 1 or weight >= _RARE_WORD or is_keyword) and set(words) - told:
            chosen.add(at)  # A machine says much, and often only repeats what it was told.
    return around(chosen, passage)


def opening(passage: Sequence[Said]) -> list[Said]:
    """The excerpt for a passage that was found by its title alone."""
    lengths = [len(said.text) for said in passage]
    return [said for at, said in enumerate(passage) if sum(lengths[:at]) < _OPENING_CHARS]


def around(chosen: Iterable[int], passage: Sequence[Said]) -> list[Said]:
    """Those sentences, with what they cannot be understood without."""
    shown: set[int] = set()
    for at in chosen:
        said, following = passage[at], passage[at + 1 : at + 2]
        line = [number for number, other in enumerate(passage) if abs(other.line - said.line) <= 1]
        speaker = speaker_of(said.label)
        # Other people's dialogue leans on the turns beside it. A heading in a note is nothing without its next line.
        shown.update(line if speaker is Speaker.NAMED else [at])
        is_heading = speaker is Speaker.UNKNOWN and (said.text.startswith("#") or said.text.endswith(":"))
        if following and following[0].label == said.label and (is_heading or _REFERS_BACK.match(following[0].text)):
            shown.add(at + 1)
    return [passage[at] for at in sorted(shown)]


def text_of(sentences: Sequence[Said]) -> str:
    """Sentences as lines. A tool's label stands on each, so that none of its words can pass for a person's."""
    lines, last_label = [], ""
    for (_, label), own in groupby(sentences, lambda said: said[:2]):
        text = "".join(said.text for said in own).strip()
        is_labelled = label and (label != last_label or speaker_of(label) is not Speaker.USER)
        lines.append(f"{label}: {text}" if is_labelled else text)
        last_label = label
    return "\n".join(lines)


def _answer_to(question: int, passage: Sequence[Said]) -> list[int]:
    """What a person said next, unless the question was the asker's own."""
    asked, rest = passage[question], passage[question + 1 :]
    if speaker_of(asked.label) is Speaker.USER:
        return []
    for at, said in enumerate(rest, question + 1):
        is_reply = said.label != asked.label or not said.label
        if is_reply and not said.only_asks:
            return [] if speaker_of(said.label) in (Speaker.ASSISTANT, Speaker.TOOL) else [at]
    return []
