"""How a prompt is cut into slices for llama.cpp, and where the first slice begins.

llama.cpp notices an abort only between two batches, and by default a batch is most of a prompt. So a background prompt
is sent as growing prefixes, each of which adds one short slice to what the server has cached.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count
from statistics import median

_SLICE_SECONDS = 0.05
_TIMES_THE_OVERHEAD = 3  # So that at least two thirds of a slice is work.
_PROBE_EVERY, _PROBES_KEPT = 32, 5
_SHORTEST_INSTRUCTIONS = 256  # Less than this may be only the template's own beginning.
_MOST_PROMPTS = 16
_KEPT_BY_A_STEP = 0.55


class SliceSizer:
    """Sizes slices by time. The longer a request takes whatever its size, the longer they are."""

    def __init__(self) -> None:
        self._size = 1.0
        self._slices = 0
        self._last = (0, 0.0)
        self._overheads: deque[float] = deque(maxlen=_PROBES_KEPT)
        self.seconds_a_token = 0.0

    def next_size(self) -> int:
        """The next slice's tokens. Now and then, one of two or more and then one of one show the overhead."""
        turn = self._slices % _PROBE_EVERY
        return 1 if turn == 1 else max(int(self._size), 2 if turn == 0 else 1)

    def note(self, tokens: int, seconds: float) -> None:
        (tokens_before, seconds_before), self._last = self._last, (tokens, seconds)
        is_probe, self._slices = self._slices % _PROBE_EVERY == 1, self._slices + 1
        if is_probe and tokens == 1 < tokens_before:
            each = (seconds_before - seconds) / (tokens_before - 1)
            self._overheads.append(min(max(seconds - each, 0), seconds))
        elif tokens >= int(self._size) and seconds > 0:
            target = max(_SLICE_SECONDS, _TIMES_THE_OVERHEAD * median(self._overheads or [0]))
            self._size = max(min(tokens * target / seconds, 2 * self._size), 1)
            self.seconds_a_token = seconds / tokens


@dataclass(eq=False)
class CachedPrompt:
    """What one of the server's slots holds for a background call, or has saved from one."""

    tokens: list[int] = field(default_factory=list, repr=False)
    generated: int = 0
    draft_texts: list[str] = field(default_factory=list, repr=False)
    """The text of each event of an answer that was aborted. The slot holds those tokens after `tokens`."""
    instructions: int = 0
    """How many tokens it has shared with an earlier prompt."""
    is_finished: bool = False

    def steps_back_to(self, length: int) -> list[int]:
        """The prefixes by which to shorten it.

        Cut by half or more at once, it would be saved whole to the server's memory, and push people's prompts out.
        """
        steps, held = [], len(self.tokens) + self.generated
        while held * _KEPT_BY_A_STEP > length:
            steps.append(held := min(int(held * _KEPT_BY_A_STEP), len(self.tokens)))
        return steps


class CachedPrompts:
    """The prompts that no running call is using. Two slots share nothing, so each serves one call at a time."""

    def __init__(self) -> None:
        self._idle: deque[CachedPrompt] = deque(maxlen=_MOST_PROMPTS)

    def take(self, tokens: list[int]) -> tuple[CachedPrompt, int]:
        """The one that has most in common with a prompt, and how many tokens that is."""
        shared = {each: _common_length(each.tokens, tokens) for each in reversed(self._idle)}
        related = [each for each in shared if shared[each] >= min(_SHORTEST_INSTRUCTIONS, len(each.tokens))]
        if (best := max(related, key=shared.__getitem__, default=None)) is None:
            return CachedPrompt(), 0
        self._idle.remove(best)
        return best, shared[best]

    def put(self, prompt: CachedPrompt) -> None:
        if prompt.tokens:
            self._idle.append(prompt)

    def note_other_use(self, *, are_kept: bool) -> None:
        """Note that the server may have saved or lost them. Shortening one that it has lost would evaluate it again."""
        for each in self._idle:
            if each.is_finished and each.instructions:
                each.tokens, each.generated = each.tokens[: each.instructions], 0
        if not are_kept:
            self._idle.clear()

    def finished(self) -> list[CachedPrompt]:
        """Those of which only the instructions are of any further use."""
        return [each for each in self._idle if each.is_finished and each.instructions]


@dataclass
class Assumption:
    """Something that is taken to hold of the server, until it has failed twice in a row."""

    failures: int = 0

    def note(self, *, held: bool) -> None:
        self.failures = 0 if held else self.failures + 1

    def allow_another_try(self) -> None:
        self.failures = min(self.failures, 1)

    def __bool__(self) -> bool:
        return self.failures < 2


def tokens_to_evaluate_again(event_sizes: Sequence[int], token_sizes: Sequence[int]) -> int:
    """How many of a draft's last tokens the server will not find in its cache when the draft is sent back.

    A model may generate a text as other tokens than the tokenizer makes of it. The cache is of use only up to the first
    event that does not end where a token does. Sizes are in bytes, and are counted from the end of the text.
    """
    event_starts, token_starts = (set(accumulate(reversed(sizes))) for sizes in (event_sizes[1:], token_sizes))
    if not (inside_a_token := event_starts - token_starts):
        return 0
    return 1 + sum(start < max(inside_a_token) for start in token_starts)


def _common_length(one: list[int], other: list[int]) -> int:
    differences = (index for index, mine, theirs in zip(count(), one, other) if mine != theirs)
    return next(differences, min(len(one), len(other)))
