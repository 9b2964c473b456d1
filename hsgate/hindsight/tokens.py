"""Counting tokens as Hindsight does.

Its two vocabularies take more memory than the rest of the gate together. A long append needs both, so it is
counted in a process of its own. Recall cannot wait for one, and loads the smaller vocabulary here.
"""

import json
import os
import sys
from collections.abc import Callable, Sequence

import toktok
from twisted.internet.defer import Deferred
from twisted.internet.utils import getProcessOutputAndValue

TIMEOUT_SECONDS = 60
CountWithinLimit = Callable[[Sequence[str], bool, int], Deferred[int]]


def count_within_limit(texts: Sequence[str], as_lines: bool, limit: int) -> Deferred[int]:
    """How many of the first `texts` can be joined into an append of at most `limit` tokens."""
    counting: Deferred[tuple[bytes, bytes, int]] = getProcessOutputAndValue(
        sys.executable,
        ["-P", "-m", "hsgate.hindsight.count_tokens"],
        env=os.environ,
        stdinBytes=json.dumps([texts, as_lines, limit]).encode(),
    )
    return counting.addCallback(lambda result: int(result[0]))


def count(texts: Sequence[str]) -> list[int]:
    """Each text's tokens by the smaller vocabulary, with a margin that the larger one seldom exceeds."""
    return [tokens + 1 + tokens // 50 for tokens in toktok.batch_count(list(texts), "cl100k_base", threads=1)]
