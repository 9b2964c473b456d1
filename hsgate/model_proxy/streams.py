"""Asking for an answer as a stream, and putting the stream together again.

A model server notices that its client has gone only when it next writes. So a call that may have to be aborted is sent
as a stream, while Hindsight is given the one object that it asked for.
"""

import json
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from hsgate.queue.model import Json

_IN_PIECES = {"content", "reasoning_content", "reasoning", "thinking", "refusal", "arguments"}


class Form(Enum):
    OPENAI = auto()
    OLLAMA = auto()


@dataclass(frozen=True, slots=True)
class Tokens:
    evaluated: int = 0
    cached: int = 0
    generated: int = 0


def as_stream(uri: bytes, body: bytes, *, with_progress: bool) -> tuple[Form, bytes] | None:
    """A request made into a streamed one, or None if it must go as it is. `with_progress` is for llama.cpp."""
    path, request = uri.partition(b"?")[0], _object_in(body)
    if path.endswith(b"/chat/completions") and request and not request.get("stream"):
        progress = {"return_progress": True} if with_progress else {}
        streamed = request | {"stream": True, "stream_options": {"include_usage": True}} | progress
        return Form.OPENAI, json.dumps(streamed).encode()
    if path.endswith(b"/api/chat") and request.get("stream") is False:
        return Form.OLLAMA, json.dumps(request | {"stream": True}).encode()
    return None


@dataclass
class Assembly:
    form: Form
    is_reading_prompt: bool = False
    """Whether the last event told of progress in the prompt, which the server keeps if the call is aborted."""
    _whole: Json = field(default_factory=dict, repr=False)
    _choices: dict[int, Json] = field(default_factory=dict, repr=False)
    _error: Any = field(default=None, repr=False)
    _unfinished_line: bytearray = field(default_factory=bytearray, repr=False)

    def feed(self, data: bytes) -> None:
        *ends, start = data.split(b"\n")
        for end in ends:
            self._read_line(bytes(self._unfinished_line) + end)
            self._unfinished_line.clear()
        self._unfinished_line += start

    def result(self) -> tuple[int, Json] | None:
        """The status and the body that the server would have given. None if the stream was cut short."""
        self.feed(b"\n")
        if self._error is not None:
            code = self._error.get("code") if isinstance(self._error, dict) else None
            return code if isinstance(code, int) and 400 <= code < 600 else 500, {"error": self._error}
        if self.form is Form.OLLAMA:
            return (200, self._whole) if self._whole.get("done") else None
        choices = [_finished(self._choices[index]) for index in sorted(self._choices)]
        if not choices or not all(choice["finish_reason"] for choice in choices):
            return None
        return 200, self._whole | {"object": "chat.completion", "choices": choices}

    def _read_line(self, line: bytes) -> None:
        name, _, value = line.partition(b":")
        if self.form is Form.OLLAMA:
            event = _object_in(line)
        elif name == b"error":  # Older builds of llama.cpp.
            event = {"error": _object_in(value)}
        else:
            event = _object_in(value) if name == b"data" else {}
        if not event:
            return
        self._error = event.get("error", self._error)
        self.is_reading_prompt = event.pop("prompt_progress", None) is not None
        for piece in event.pop("choices", None) or ():
            _add_to_choice(self._choices.setdefault(piece.get("index", 0), {}), piece)
        _merge(self._whole, event)


def tokens_of(answer: bytes) -> Tokens:
    """An answer's tokens, as the server has counted them. Ollama does not say how many were cached."""
    said = _object_in(answer)
    if "eval_count" in said:
        return Tokens(said.get("prompt_eval_count") or 0, 0, said["eval_count"] or 0)
    usage, timings = said.get("usage") or {}, said.get("timings") or {}
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or timings.get("cache_n") or 0
    return Tokens((usage.get("prompt_tokens") or 0) - cached, cached, usage.get("completion_tokens") or 0)


def _add_to_choice(choice: Json, piece: Json) -> None:
    delta, message = piece.pop("delta", None) or {}, choice.setdefault("message", {})
    for part in delta.pop("tool_calls", None) or ():
        calls = message.setdefault("tool_calls", [])
        same = [call for call in calls if call.get("index") == part.get("index")]
        # Ollama has given every call the index 0, each with an id of its own.
        if same and part.get("id") in (None, "", same[-1].get("id")):
            _merge(same[-1], part)
        else:
            calls.append(part)
    _merge(message, delta)
    _merge(choice, piece)


def _finished(choice: Json) -> Json:
    message = {"role": "assistant", "content": None} | choice["message"]
    for call in message.get("tool_calls", ()):
        call.pop("index", None)
    if message["content"] is None and "tool_calls" not in message:
        message["content"] = ""
    return {"index": 0, "finish_reason": None} | choice | {"message": message}


def _merge(whole: Json, piece: Json) -> None:
    for key, value in piece.items():
        before = whole.get(key)
        if isinstance(value, dict) and isinstance(before, dict):
            _merge(before, value)
        elif (
            isinstance(value, list | str) and type(before) is type(value) and (key in _IN_PIECES or key == "tool_calls")
        ):
            whole[key] += value
        elif before is None or value not in (None, ""):
            whole[key] = value


def _object_in(text: bytes) -> Json:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
