"""Guards against a replace that is built on a read that failed.

Some clients read a document, add a turn and replace it, and take a failed read for an empty
document. Sent directly, that replace would fail as the read did. Queued, it would wipe the document.
"""

from twisted.internet.interfaces import IReactorTime

from hsgate.core.callers import Caller

GUARD_SECONDS = 15


class FailedReads:
    def __init__(self, clock: IReactorTime) -> None:
        self._clock = clock
        self._failed_at: dict[tuple[str, str, str], float] = {}  # Oldest first.

    def note(self, caller: Caller, bank: str, document: str, *, failed: bool) -> None:
        now = self._clock.seconds()
        self._failed_at.pop((caller.id, bank, document), None)
        while self._failed_at and now - self._failed_at[oldest := next(iter(self._failed_at))] > GUARD_SECONDS:
            del self._failed_at[oldest]
        if failed:
            self._failed_at[caller.id, bank, document] = now

    def just_failed(self, caller: Caller, bank: str, document: str) -> bool:
        failed_at = self._failed_at.get((caller.id, bank, document))
        return failed_at is not None and self._clock.seconds() - failed_at <= GUARD_SECONDS
