"""The context that Hindsight's prompts need, and how to give it to a model.

With SmolLM2's tokenizer, the extraction of a full chunk is 3,032 tokens, and the consolidation of one fact 3,767. A
consolidation quotes the bank's observations, and has reached 9,600.
"""

from dataclasses import dataclass
from enum import StrEnum

SMALLEST_CONTEXT, ADVISED_CONTEXT = 8192, 16_384
MOST_ANSWER_TOKENS = 16_384
"""An answer that is this much longer than its prompt has looped. The model proxy lowers any higher limit to that."""
_EXTRACTION_TOKENS = 4096
_DEFAULT_MAX_TOKENS = 64_000


class ServerKind(StrEnum):
    LLAMA_CPP = "llama.cpp"
    OLLAMA = "Ollama"
    VLLM = "vLLM"
    SGLANG = "SGLang"
    LLAMA_SWAP = "llama-swap"
    LM_STUDIO = "LM Studio"
    OTHER = "the model server"
    """A gateway, or a server that the gate does not know."""


_SETTINGS = {
    ServerKind.LLAMA_CPP: "Start llama-server with -c {}, or with that for each slot if it has -np.",
    ServerKind.OLLAMA: "Give Ollama OLLAMA_CONTEXT_LENGTH={}, and restart it. A Modelfile's num_ctx overrides that.",
    ServerKind.VLLM: "Start vLLM with --max-model-len {}.",
    ServerKind.SGLANG: "Start SGLang with --context-length {}.",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class MemoryModel:
    """A model that Hindsight uses, as its last call has shown it. What is not known is None."""

    server: str
    kind: ServerKind = ServerKind.OTHER
    name: str | None = None
    context: int | None = None
    num_ctx: int | None = None
    """The context that Hindsight asks Ollama for."""
    max_tokens: int | None = None

    def how_to_grow(self) -> str:
        tokens = max(ADVISED_CONTEXT, 2 * (self.context or 0))
        if self.num_ctx:
            return f"Give Hindsight HINDSIGHT_API_LLM_OLLAMA_NUM_CTX={tokens}, and restart it."
        return _SETTINGS.get(self.kind, "Load the model with a context of {} tokens.").format(tokens)

    def how_to_fit_max_tokens(self) -> str | None:
        """The cure, if the server would refuse every extraction for the length of answer that it allows."""
        if self.kind not in (ServerKind.VLLM, ServerKind.SGLANG) or (self.context or 0) < SMALLEST_CONTEXT:
            return None
        room = (self.context or 0) - _EXTRACTION_TOKENS
        if min(self.max_tokens or _DEFAULT_MAX_TOKENS, MOST_ANSWER_TOKENS + _EXTRACTION_TOKENS) <= room:
            return None
        return f"Give Hindsight HINDSIGHT_API_RETAIN_MAX_COMPLETION_TOKENS={room}, and restart it."


@dataclass(frozen=True, slots=True, kw_only=True)
class Cut(MemoryModel):
    """The model's server has dropped a part of one of Hindsight's prompts, and has answered with no error."""

    at: float
