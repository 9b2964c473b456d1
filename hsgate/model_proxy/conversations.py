"""A person's last request to the model with its answer, and the request that brings both back into the cache."""

from dataclasses import dataclass, field

from hsgate.model_proxy.client import ModelRequest
from hsgate.model_proxy.streams import Assembly, Form
from hsgate.queue.model import Json, object_in

LARGEST_CONVERSATION = 16 << 20
"""The most bytes of a request and its answer together."""
_PATHS = (b"/chat/completions", b"/messages", b"/api/chat", b"/responses")
_NEXT_TURN = {"role": "user", "content": "."}


def is_a_conversation(uri: bytes) -> bool:
    return uri.partition(b"?")[0].endswith(_PATHS)


@dataclass(eq=False)
class Conversation:
    request: ModelRequest
    answer: bytearray = field(default_factory=bytearray, repr=False)
    """The answer's bytes as they were relayed. They are read only if the conversation is sent again."""

    def add_to_answer(self, data: bytes) -> None:
        if len(self.request.body) + len(self.answer) < LARGEST_CONVERSATION:
            self.answer += data

    def for_one_token(self, fields: Json) -> ModelRequest:
        """The conversation as the next turn will begin it. A template renders an answer so only if a turn follows."""
        path = self.request.uri.partition(b"?")[0]
        again = {name: value for name, value in fields.items() if name != "stream_options"} | {"stream": False}
        if path.endswith(b"/responses"):
            return self.request.with_json(again | {"max_output_tokens": 1, "store": False})
        if isinstance(messages := fields.get("messages"), list) and (text := _text_of(path, bytes(self.answer))):
            again["messages"] = [*messages, {"role": "assistant", "content": text}, _NEXT_TURN]
        if path.endswith(b"/api/chat"):
            options = options if isinstance(options := fields.get("options"), dict) else {}
            return self.request.with_json(again | {"options": options | {"num_predict": 1}})
        limits = {"max_tokens"} | (fields.keys() & {"max_completion_tokens", "n_predict"})
        return self.request.with_json(again | dict.fromkeys(limits, 1))


def _text_of(path: bytes, answer: bytes) -> str:
    """An answer's text. It is empty if the answer calls a tool, since no person's turn may follow that."""
    whole, is_anthropics = object_in(answer), path.endswith(b"/messages")
    if path.endswith(b"/api/chat"):
        parts = [object_in(line).get("message") or {} for line in answer.splitlines()]
    else:
        if not whole:
            assembly = Assembly(Form.ANTHROPIC if is_anthropics else Form.OPENAI)
            assembly.feed(answer)
            whole = assembly.cut_at_its_limit()
        choices = whole.get("choices") or ()
        parts = (whole.get("content") or []) if is_anthropics else [each.get("message") or {} for each in choices][:1]
    if any(part.get("tool_calls") or part.get("type") == "tool_use" for part in parts):
        return ""
    return "".join(part.get("text" if is_anthropics else "content") or "" for part in parts)
