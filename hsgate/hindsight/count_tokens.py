"""The child process of `tokens.count_within_limit`."""

import json
import signal
import sys
from bisect import bisect_left
from collections.abc import Sequence

import toktok

from hsgate.queue.merge import joined

_ENCODINGS = ("o200k_base", "cl100k_base")  # Hindsight 1.2 counts with the first, and 0.8 with the second.


def count_within_limit(texts: Sequence[str], as_lines: bool, limit: int) -> int:
    def too_long(count: int) -> bool:
        text = joined(texts[:count], as_lines)
        return any(toktok.batch_count([text], encoding, threads=1)[0] > limit for encoding in _ENCODINGS)

    return bisect_left(range(1, len(texts) + 1), True, key=too_long)


if __name__ == "__main__":
    signal.alarm(120)  # The gate has stopped waiting by then.
    print(count_within_limit(*json.load(sys.stdin)))
