"""Asking for an answer as a stream, and putting the stream together again.

Some servers notice that their client has gone only when they next write. So a call that may have to be aborted is sent
to those as a stream, while its client is given the one object that it asked for.
"""

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from hsgate.queue.model import Json, object_in

_REASONING = ("reasoning_content", "reasoning", "thinking")
_IN_PIECES = {*_REASONING, "content", "refusal", "arguments", "text", "partial_json"}
_REACHED_ITS_LIMIT = re.compile(rb'"(finish|done|stop)_reason":\s*"(length|max_tokens)"')


class Form(Enum):
    OPENAI = auto()
    ANTHROPIC = auto()


@dataclass(frozen=True, slots=True)
class Tokens:
    prompt: int
    evaluated: int
    cached: int
    """It and `evaluated` are both 0 if the server does not say how much of the prompt it had cached."""
    generated: int
    thinking: int
    """The part of those generated that went into reasoning. Unless the server counts it, it is told by length."""
    reached_limit: bool


def as_stream(uri: bytes, request: Json, *, with_progress: bool) -> tuple[Form, Json] | None:
    """A request made into a streamed one, or None if it must go as it is. `with_progress` is for llama.cpp."""
    path = uri.partition(b"?")[0]
    if not request or request.get("stream"):
        return None
    if path.endswith(b"/chat/completions"):
        progress = {"return_progress": True} if with_progress else {}
        return Form.OPENAI, request | {"stream": True, "stream_options": {"include_usage": True}} | progress
    return (Form.ANTHROPIC, request | {"stream": True}) if path.endswith(b"/messages") else None


@dataclass
class Assembly:
    """Builds a whole answer from the events of a stream. `ModelClient` feeds it the bytes as they come."""

    form: Form
    most_events: int | None = None
    """The limit on events, each of which carries a token or more."""
    events: int = 0
    has_begun: bool = False
    is_reading_prompt: bool = False
    """Whether the last event told of progress in the prompt, which the server keeps if the call is aborted."""
    cached_tokens: int | None = None
    """How much of the prompt the server had cached, if it has said."""
    texts: list[str] = field(default_factory=list, repr=False)
    """The text that each event has added to the answer, or to the thinking before it."""
    _whole: Json = field(default_factory=dict, repr=False)
    _parts: dict[int, Json] = field(default_factory=dict, repr=False)
    """OpenAI's choices, or Anthropic's blocks of content."""
    _error: Any = field(default=None, repr=False)
    _has_ended: bool = False
    _unfinished_line: bytearray = field(default_factory=bytearray, repr=False)

    @property
    def has_looped(self) -> bool:
        return self.most_events is not None and self.events >= self.most_events

    @property
    def message(self) -> Json:
        """The first choice's message so far."""
        message: Json = self._parts.get(0, {}).get("message", {})
        return message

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
        parts = [self._parts[index] for index in sorted(self._parts)]
        if self.form is Form.ANTHROPIC:
            return (200, self._whole | {"content": list(map(_finished_block, parts))}) if self._has_ended else None
        if not parts or not (self._has_ended or all(choice.get("finish_reason") for choice in parts)):
            return None
        return 200, self._whole | {"object": "chat.completion", "choices": list(map(_finished, parts))}

    def cut_at_its_limit(self) -> Json:
        """The answer so far, ended as the server ends one that reaches `max_tokens`."""
        self._has_ended, self._error = True, None
        self._unfinished_line.clear()
        usage = self._whole.get("usage") or {}
        if self.form is Form.ANTHROPIC:
            self._whole |= {"stop_reason": "max_tokens", "usage": usage | {"output_tokens": self.events}}
        else:
            prompt = usage.get("prompt_tokens") or 0
            counts = {"prompt_tokens": prompt, "completion_tokens": self.events, "total_tokens": prompt + self.events}
            self._whole["usage"] = usage | counts
            self._parts = self._parts or {0: {"message": {}}}
            for choice in self._parts.values():
                choice["finish_reason"] = "length"
        return (self.result() or (200, {}))[1]

    def _read_line(self, line: bytes) -> None:
        name, _, value = line.partition(b":")
        event = object_in(value) if name in (b"data", b"error") else {}
        self._has_ended |= value.strip() == b"[DONE]" or event.get("type") == "message_stop"
        if not event:
            return
        if event.get("error") or name == b"error" or event.get("object") == "error":  # Servers have three forms.
            self._error = event.get("error") or event
        progress = event.pop("prompt_progress", None)
        self.is_reading_prompt = progress is not None
        self.cached_tokens = progress.get("cache") if progress else self.cached_tokens
        self.events += not self.is_reading_prompt
        if self.form is Form.ANTHROPIC:
            self._add_anthropic(event)
            return
        for piece in event.pop("choices", None) or ():
            delta = piece.get("delta") or {}
            if isinstance(text := delta.get("content") or delta.get("reasoning_content"), str):
                self.texts.append(text)
            _add_to_choice(self._parts.setdefault(piece.get("index", 0), {}), piece)
        _merge(self._whole, event)

    def _add_anthropic(self, event: Json) -> None:
        delta = event.get("delta") or {}
        if "index" in event:
            added = event.get("content_block") or {key: value for key, value in delta.items() if key != "type"}
            _merge(self._parts.setdefault(event["index"], {}), added)
        else:
            _merge(self._whole, event.get("message") or delta | {"usage": event.get("usage") or {}})


def tokens_of(answer: bytes) -> Tokens:
    """An answer's tokens, as the server has counted them. Ollama never says how many were cached, and vLLM seldom."""
    said = object_in(answer)
    usage, timings = said.get("usage") or {}, said.get("timings") or {}
    if "eval_count" in said:
        prompt, cached, generated = said.get("prompt_eval_count") or 0, None, said["eval_count"]
    elif "output_tokens" in usage:
        cached, generated = usage.get("cache_read_input_tokens"), usage["output_tokens"]
        prompt = (usage.get("input_tokens") or 0) + (cached or 0)
    else:
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", timings.get("cache_n"))
        prompt, generated = usage.get("prompt_tokens") or 0, usage.get("completion_tokens")
    thinking = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
    return Tokens(
        prompt=prompt,
        evaluated=0 if cached is None else prompt - cached,
        cached=cached or 0,
        generated=generated or 0,
        thinking=thinking or round((generated or 0) * _thinking(said)),
        reached_limit=bool(_REACHED_ITS_LIMIT.search(answer)),
    )


def _thinking(answer: Json) -> float:
    """The share of an answer's text that is reasoning."""
    messages = [choice.get("message") for choice in answer.get("choices") or ()] or answer.get("content")
    parts = [part for part in messages or [answer.get("message")] if isinstance(part, dict)]
    reasoning = sum(max(len(str(part.get(name) or "")) for name in _REASONING) for part in parts)
    rest = "".join(str(part.get(name) or "") for part in parts for name in ("content", "text", "input", "tool_calls"))
    return (reasoning + max(rest.find("</think>"), 0)) / (reasoning + len(rest) or 1)


def _finished_block(block: Json) -> Json:
    if "partial_json" in block:
        block["input"] = object_in(block.pop("partial_json").encode())
    return block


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
