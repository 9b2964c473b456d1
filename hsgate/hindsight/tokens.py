"""Counting tokens as Hindsight does, in a process of its own.

The vocabularies take more memory than the rest of the gate together, and are needed only for a
long append, so they are loaded for that moment and no longer.
"""

import json
import os
import sys
from collections.abc import Callable, Sequence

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
