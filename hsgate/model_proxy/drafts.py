"""A draft is the part of an answer that was generated before an abort. The call goes on from it."""

import json
from dataclasses import dataclass, field

from hsgate.queue.model import Json

_LIMITS = ("max_tokens", "max_completion_tokens", "n_predict")
# A server's own grammar would start again after the draft, and the others change what an answer holds.
_NOT_RESUMABLE = ("tools", "functions", "grammar", "json_schema", "stream", "logprobs", "n_probs")
_SHORTEST_ECHO = 32


@dataclass(frozen=True, slots=True)
class Draft:
    content: str = field(default="", repr=False)
    reasoning: str = field(default="", repr=False)
    seconds: float = 0
    """The model's time that it holds."""

    def __len__(self) -> int:
        return len(self.content) + len(self.reasoning)

    def followed_by(self, message: Json, seconds: float = 0) -> "Draft":
        content, reasoning = (message.get(name) or "" for name in ("content", "reasoning_content"))
        return Draft(self.content + content, self.reasoning + reasoning, self.seconds + seconds)

    @property
    def as_message(self) -> Json:
        reasoning = {"reasoning_content": self.reasoning} if self.reasoning else {}
        return {"role": "assistant", "content": self.content} | reasoning

    def is_left_open_in(self, prompt: str) -> bool:
        """Whether a prompt, as the server has rendered it, has all of the draft, and ends where that does."""
        return prompt.endswith(self.content or self.reasoning) and self.reasoning.strip() in prompt


def is_resumable(request: Json) -> bool:
    is_one_answer = request.get("n") in (None, 1) and request["messages"][-1].get("role") != "assistant"
    return is_one_answer and not any(request.get(name) for name in _NOT_RESUMABLE)


def with_draft(request: Json, draft: Draft, tokens: int = 0) -> Json:
    """The request that goes on from a draft of so many tokens."""
    limits = {name: request[name] for name in _LIMITS if isinstance(request.get(name), int) and request[name] > 0}
    lowered = {name: max(limit - tokens, 1) for name, limit in limits.items()}
    return request | lowered | {"messages": [*request["messages"], draft.as_message]}


def completed(request: Json, draft: Draft, rest: Json) -> Json | None:
    """The whole answer, from a draft and the answer that went on from it. None if they do not make a valid one."""
    (choice,) = rest["choices"]
    whole = draft.followed_by(choice["message"])
    if len(draft.content) >= _SHORTEST_ECHO and whole.content.startswith(2 * draft.content):
        return None
    if choice["finish_reason"] != "length" and not _has_its_format(whole.content, request.get("response_format")):
        return None
    return rest | {"choices": [choice | {"message": choice["message"] | whole.as_message}]}


def as_one_call(answer: Json, prompt_tokens: int, cached_tokens: int) -> Json:
    """An answer with the counts of its whole call. The server's own are for the last of several requests."""
    if not (total := (answer.get("usage") or {}).get("total_tokens")):
        return answer
    if not answer["usage"].get("prompt_tokens"):  # An answer that the gate has cut does not count its prompt.
        total += prompt_tokens
    usage = answer["usage"] | {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": total - prompt_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
    return {name: value for name, value in answer.items() if name != "timings"} | {"usage": usage}


def _has_its_format(content: str, response_format: object) -> bool:
    if not isinstance(response_format, dict) or response_format.get("type") not in ("json_object", "json_schema"):
        return True
    # These take a tenth of a second to import, and most gates never resume an answer.
    from jsonschema import SchemaError, ValidationError, validate
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    schema = (response_format.get("json_schema") or response_format).get("schema") or {}
    try:
        validate(json.loads(content), schema, registry=Registry())  # An empty registry fetches no `$ref`.
    except (ValueError, RecursionError, SchemaError, ValidationError, Unresolvable):
        return False
    return True
