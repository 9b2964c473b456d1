"""Queued text as turns, each labelled with who said it.

Clients send prose, lines of `Name: text`, JSON, JSON Lines, and turns between `[role: user]` and `[user:end]`. Text is
never parsed whole: a record is parsed only if it is small, and a larger one is searched for the records inside it. So
no step takes long, and a text can be cut between any two records and read in parts.

A turn that is too long for a passage counts as several, cut between sentences. Text with no speaker is cut likewise.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum, auto
from typing import Any, NamedTuple

import regex

TOOL_CALL, TOOL_OUTPUT = "tool call", "tool output"
PART_CHARS = 4000
LONGEST_TURN, _PIECE_BYTES = 600, 400
LARGEST_RECORD = 256_000
MOST_RECORDS = 100_000
"""Roughly the most records that are read of one text. Each costs as much as a few hundred characters of prose."""
_MOST_UNREADABLE_RECORDS = 64  # Each may cost a parse of `LARGEST_RECORD`.
_LONGEST_LABEL = 200
_LONGEST_LIST_OF_NUMBERS = 64  # A longer one is a vector, which is encoded data.

_STARTS_AS_JSON = re.compile(r'\s*(?:\[\s*(?:[\[{"]|-?\d[\d.]*(?:e-?\d+)?\s*[,\]])|\{\s*")')
_RECORD_IN_JSON = re.compile(r'\{\s*"')
_RECORD_IN_TEXT = re.compile(r'^(?:\[*\{"|\[role: (?P<role>[\w ]{1,40})\]$)', re.MULTILINE)
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')
_LETTERS = re.compile(r"[^\W\d_e]")
_JSON_PUNCTUATION = '[]{},:" \t\r\n'
_BASE64 = r"[A-Za-z0-9+/=_-]"
_ENCODED_CELL, _CELL_CHARS = re.compile(f"{_BASE64}+"), 512
_NOT_TEXT = re.compile(rf"(?<!{_BASE64}){_BASE64}{{200,}}|⟦hs-att:\w+⟧|[\ud800-\udfff]")

_SPEAKER_KEYS = ("role", "speaker", "author", "sender", "from")
_KIND_KEYS = ("role", "type", "part_kind", "from")
_SAID_KEYS = frozenset({"content", "text", "message", "parts", "value"})
_SPEAKERS_AS_TYPES = frozenset({"user", "assistant", "system", "human", "ai"})
_PLAIN_TYPES = frozenset({"text", "input_text", "output_text", "message"})
_ID_KEY = re.compile(r"(?:^|[_-])(?i:u?u?ids?)$|[a-z](?:Ids?|IDs?|Uuid)$")
# As Anthropic, OpenAI, Gemini, Bedrock, LangChain, Pydantic AI, Vercel's SDK and the coding agents name them.
_OUTPUT_NAME = re.compile(r"(?:tool|function|call).*(?:result|output|return|response)s?$", re.IGNORECASE)
_CALL_NAME = re.compile(r"(?:tool|function|shell|search)[_-]?(?:use|call|invocation)s?$|^tool-", re.IGNORECASE)
_TOOL_ROLES = {"tool": TOOL_OUTPUT, "function": TOOL_OUTPUT, "ipython": TOOL_OUTPUT, "action": TOOL_CALL}
_USERS, _ASSISTANTS = ("user", "human"), ("assistant", "ai", "model", "bot", "system")
_SPOKEN_LINE = regex.compile(
    r"^(?:\[(?P<stamp>[\d][^\]\n]{3,39})\] )?\*{0,2}"
    r"(?P<name>user|assistant|human|[\p{Lu}\p{Lo}][\p{L}\p{M}\d.'-]{0,29}(?: \p{Lu}[\p{L}\p{M}.'-]{0,29}){0,2})"
    r"(?:\*{0,2}:\*{0,2} +|\uff1a)(?=\S)",
    regex.MULTILINE,
)
_BREAK = re.compile(r".*(?:[.!?]\s|[。！？\n])|.*\s", re.DOTALL)  # noqa: RUF001
_TIME_KEY = re.compile(r"^(?:time_?(?:stamp)?|ts|created_?(?:at)?)$", re.IGNORECASE)
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d\S*|1\d{9}(?:\d{3}|\.\d+)?")
_DECODER = json.JSONDecoder()


class Speaker(Enum):
    USER = auto()
    ASSISTANT = auto()
    TOOL = auto()
    NAMED = auto()
    UNKNOWN = auto()

    @property
    def is_a_machine(self) -> bool:
        return self in (Speaker.ASSISTANT, Speaker.TOOL)


class Turn(NamedTuple):
    label: str
    text: str
    time: datetime | None = None
    """When it was said, if the transcript says so."""

    def __str__(self) -> str:
        """The turn as it is shown. A machine's label stands on each line, so that none can pass for a person's."""
        lines = self.text.split("\n") if speaker_of(self.label).is_a_machine else [self.text]
        return "\n".join(f"{self.label}: {line}" for line in lines) if self.label else self.text


@dataclass(frozen=True, slots=True)
class Part:
    """Some whole records of a text, and what stands between them."""

    text: str
    is_json: bool
    """Whether the text that it was cut from starts as JSON."""
    speaker: str = ""
    """Who is speaking where it begins, in a plain transcript."""


def parts_of(text: str, most: int) -> Iterator[Part]:
    """The last `most` characters that are not encoded data. A text that has only grown is cut at the same places."""
    is_json = bool(_STARTS_AS_JSON.match(text))
    whole_cells = range(0, len(text) - _CELL_CHARS + 1, _CELL_CHARS)
    if encoded := {at for at in whole_cells if _ENCODED_CELL.fullmatch(text, at, at + _CELL_CHARS)}:
        text = "".join(text[at : at + _CELL_CHARS] for at in range(0, len(text), _CELL_CHARS) if at not in encoded)
    most = most * MOST_RECORDS // max(text.count("{", -most), MOST_RECORDS)
    start = max(len(text) - most, 0) // PART_CHARS * PART_CHARS
    return _parts(text[start:], is_json)


def _parts(text: str, is_json: bool) -> Iterator[Part]:
    start, speaker = 0, ""
    for end, _ in _records(text, start, is_json):
        if end // PART_CHARS > start // PART_CHARS or end == len(text):
            yield Part(text[start:end], is_json, speaker)
            speaker = "" if is_json else _last_speaker(text[start:end], speaker)
            start = end


def turns_of(part: Part) -> Iterator[Turn]:
    """A part's turns, none of which is too long for a passage."""
    unlabelled: list[str] = []
    for turn in whole_turns(part):
        if not turn.label:
            unlabelled.append(turn.text)
            continue
        yield from _in_pieces(Turn("", "\n".join(unlabelled)))
        yield from _in_pieces(turn)
        unlabelled = []
    yield from _in_pieces(Turn("", "\n".join(unlabelled)))


def name_of(label: str) -> str:
    return label.partition(" (")[0].lower()


def speaker_of(label: str) -> Speaker:
    name = name_of(label)
    if name in _USERS or name in _ASSISTANTS:
        return Speaker.USER if name in _USERS else Speaker.ASSISTANT
    return Speaker.TOOL if _is_tool(name) else Speaker.NAMED if name else Speaker.UNKNOWN


def whole_turns(part: Part) -> Iterator[Turn]:
    speaker = part.speaker
    for _, record in _records(part.text, 0, part.is_json):
        if not isinstance(record, str):
            found: Iterable[Turn] = _turns_of_record(record)
        else:
            found = [Turn("", _text_of(_between_records(record) if part.is_json else record))]
        for label, text, time in found:
            if label := " ".join(_text_of(label).split())[:_LONGEST_LABEL]:
                lines = (_without_label(line.strip(), label) for line in text.splitlines())
                yield Turn(label, "\n".join(filter(None, lines)), time)
            else:
                yield from _plain_turns(text, speaker)
        speaker = _last_speaker(record, speaker) if isinstance(record, str) and not part.is_json else ""


def _without_label(line: str, label: str) -> str:
    """A line of a record, without a "User: " that only repeats the record's own label."""
    return line[len(label) + 2 :].lstrip() if line[: len(label) + 2] == f"{label.capitalize()}: " else line


def _plain_turns(text: str, speaker: str) -> Iterator[Turn]:
    """The turns of plain text. A label that comes only once, such as "Note:", holds to the end of its paragraph."""
    lasting = _lasting_speakers(text, speaker)
    label, time, lines = speaker, None, list[str]()
    for line in map(str.strip, text.splitlines()):
        spoken = _SPOKEN_LINE.match(line) if ":" in line or "\uff1a" in line else None
        if spoken or (label and not line and name_of(label) not in lasting):
            yield Turn(label, "\n".join(lines), time)
            label, time, lines = "", None, []
        if spoken:
            label, time, line = _label_in(spoken), _time_of(spoken["stamp"]), line[spoken.end() :]
        lines += [line] if line else []
    yield Turn(label, "\n".join(lines), time)


def _label_in(spoken: regex.Match[str]) -> str:
    name = spoken["name"].lower() if spoken["name"] in ("User", "Assistant") else spoken["name"]
    return f"{name} ({spoken['stamp']})" if spoken["stamp"] else name


def _lasting_speakers(text: str, speaker: str) -> set[str]:
    names = Counter(spoken["name"].lower() for spoken in _SPOKEN_LINE.finditer(text))
    return {name_of(speaker), *_USERS, *_ASSISTANTS, *(name for name, count in names.items() if count > 1)}


def _last_speaker(text: str, speaker: str) -> str:
    """Who is speaking at the end of a plain text, which `speaker` began."""
    last = next(map(_label_in, reversed(list(_SPOKEN_LINE.finditer(text)))), speaker)
    return last if last and name_of(last) in _lasting_speakers(text, speaker) else ""


def _in_pieces(turn: Turn) -> Iterator[Turn]:
    """A turn, or a long one in pieces, each cut after a sentence if there is one, or else after a word."""
    text, start = turn.text.strip(), 0
    bytes_a_character = 1 if text.isascii() else len(text.encode()) / len(text)  # Tokens go by bytes.
    most = int(_PIECE_BYTES / bytes_a_character)
    while len(text) - start > (LONGEST_TURN / bytes_a_character if turn.label else most):
        found = _BREAK.match(text, start + most // 3, start + most)
        end = found.end() if found else start + most
        if piece := text[start:end].strip():
            yield turn._replace(text=piece)
        start = end
    if rest := text[start:].strip():
        yield turn._replace(text=rest)


def _time_of(value: Any) -> datetime | None:
    if not isinstance(value, str | int | float) or not _TIMESTAMP.fullmatch(text := str(value)):
        return None
    if text[4] != "-":  # It is in seconds or milliseconds since the epoch.
        return datetime.fromtimestamp(int(text[:10]), UTC)
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        return None


def _records(text: str, at: int, is_json: bool) -> Iterator[tuple[int, Any]]:
    """Each record, and each stretch of other text, with the offset of its end."""
    opening, search_from, unreadable = _RECORD_IN_JSON if is_json else _RECORD_IN_TEXT, at, 0
    while at < len(text):
        stop = _end_of_stretch(text, at)
        found = opening.search(text, search_from, stop) if unreadable < _MOST_UNREADABLE_RECORDS else None
        if found is None:
            yield stop, text[at:stop]
            at = search_from = stop
        elif parsed := _record_at(text, found):
            if found.start() > at:
                yield found.start(), text[at : found.start()]
            yield parsed
            at = search_from = parsed[0]
        else:
            search_from, unreadable = found.end(), unreadable + 1


def _end_of_stretch(text: str, at: int) -> int:
    """The end of a stretch of text: past the next multiple of `PART_CHARS`, at a near line's end or a word's."""
    least = (at // PART_CHARS + 1) * PART_CHARS
    for mark in ("\n", ". ", "。", ",", " "):
        if (found := text.find(mark, least, least + PART_CHARS // 4)) >= 0:
            return found + len(mark)
    return min(least, len(text))


def _record_at(text: str, opening: re.Match[str]) -> tuple[int, Any] | None:
    start = opening.start()
    if opening.lastgroup == "role":
        closing = f"\n[{opening['role']}:end]"
        end = text.find(closing, opening.end(), start + LARGEST_RECORD)
        turn = {"role": opening["role"], "content": text[opening.end() : max(end, 0)]}
        return (end + len(closing), turn) if end >= 0 else None
    for size in (PART_CHARS, LARGEST_RECORD):  # Most records are short, and each try copies what it may parse.
        try:
            record, length = _DECODER.raw_decode(text[start : start + size])
        except (ValueError, RecursionError):
            continue
        return start + length, record
    return None


def _between_records(text: str) -> str:
    """The text between records: nothing for brackets and commas, or a piece of a record that is too large to parse."""
    if len(text) > PART_CHARS // 4 and not _LETTERS.search(text):
        return ""
    return _ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), text).strip(_JSON_PUNCTUATION)


def _turns_of_record(record: Any) -> Iterator[Turn]:
    """A record's turns, in its own order. It keeps a stack, since a record may nest too deeply to recurse."""
    stack: list[tuple[str, str, Any, datetime | None]] = [("", "", record, None)]
    while stack:
        label, key, value, time = stack.pop()
        if isinstance(value, dict):
            times = (_time_of(each) for name, each in value.items() if _TIME_KEY.search(name) and not _is_tool(label))
            time = next(filter(None, times), time)
            stack += [(*member, time) for member in reversed(_members(label, key, value))]
        elif isinstance(value, list) and not _is_flat(value):
            stack += [(label, key, element, time) for element in reversed(value)]
        elif text := _text_of(value):
            yield Turn(label, f"{_text_of(key)}: {text}" if key else text, time)


def _members(outer: str, key: str, record: dict[str, Any]) -> list[tuple[str, str, Any]]:
    """What a record holds, each with its label and its key. Its short fields share a line."""
    label, understood = _label_of(record, outer)
    if label != outer:  # The label says more than the key under which the record stands.
        key = ""
    fields = {name: value for name, value in record.items() if name not in understood and not _ID_KEY.search(name)}
    short, members = {}, []
    for name, value in fields.items():
        tool = None if _is_tool(label) else _tool_label(name)
        if tool or (name in _SAID_KEYS and (label or not _is_flat(value) or len(fields) == 1)):
            members.append((tool or label, "" if tool else key, value))
        elif not _is_flat(value):
            members.append((label, name, value))
        elif text := _text_of(value):
            short[name] = text
    if label and members:  # A passage begins with its date, so a turn's time is not shown again.
        short = {
            name: text for name, text in short.items() if not (_TIME_KEY.search(name) and _TIMESTAMP.fullmatch(text))
        }
    line = ", ".join(f"{name}: {text}" for name, text in short.items())
    said = bool(members) and members[0][0] == label and isinstance(members[0][2], str)
    if label and line and said and len(label) + len(line) < _LONGEST_LABEL // 2:  # Such as a message's subject.
        return [(f"{label} ({line})", *members[0][1:]), *members[1:]]
    return [(label, key, line), *members]


def _label_of(record: dict[str, Any], outer: str) -> tuple[str, set[str]]:
    """Who said what the record holds, and the fields that only say so. All that is inside a tool's is the tool's."""
    named = {key: value for key in (*_KIND_KEYS, *_SPEAKER_KEYS) if isinstance(value := record.get(key), str)}
    kind = named.get("type", "")
    understood = {"type"} if kind in _PLAIN_TYPES or kind in record else set()
    if _is_tool(outer):
        return outer, understood
    for key in _KIND_KEYS:
        name = named.get(key, "")
        is_role = key != "type" or name == "tool"
        if tool := _tool_label(name) or (_TOOL_ROLES.get(name.lower()) if is_role else None):
            return tool, {key, "role", *understood}
    if record.get("tool_call_id") or record.get("tool_use_id"):
        return TOOL_OUTPUT, {"role", *understood}
    for key in _SPEAKER_KEYS:
        if named.get(key) and not _SAID_KEYS.isdisjoint(record) and len(named[key]) < _LONGEST_LABEL // 2:
            return named[key], {key, *understood}
    if kind in _SPEAKERS_AS_TYPES:
        return kind, {"type"}
    return outer, understood


def _tool_label(name: str) -> str | None:
    if len(name) > _LONGEST_LABEL:
        return None
    if _OUTPUT_NAME.search(name):
        return TOOL_OUTPUT
    return TOOL_CALL if _CALL_NAME.search(name) else None


def _is_tool(label: str) -> bool:
    return label in (TOOL_CALL, TOOL_OUTPUT)


def _is_flat(value: Any) -> bool:
    if isinstance(value, list):
        return not any(isinstance(element, list | dict) for element in value)
    return not isinstance(value, dict)


def _text_of(value: Any) -> str:
    if isinstance(value, str):
        return _NOT_TEXT.sub("", value)
    if not isinstance(value, list):
        return "" if value is None else json.dumps(value)
    if len(value) > _LONGEST_LIST_OF_NUMBERS and not any(isinstance(element, str) for element in value):
        return ""
    return ", ".join(filter(None, map(_text_of, value)))
