"""What holds work now and when it will go, for the whole queue or for one document.

The scheduler's policy gives the first reason that it finds. A person needs the one that matters: while Hindsight is
down, it is no help to hear that no window is open. And no time is given that depends on an outage or a chat ending.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hsgate import prose
from hsgate.config.settings import Settings
from hsgate.gpu.activity import BusySignals
from hsgate.gpu.readings import Reading
from hsgate.gpu.waits import Wait, WaitReason
from hsgate.schedule.policy import Situation, Trigger, Work
from hsgate.status import estimate
from hsgate.status.estimate import Start

_EXPLANATIONS = {
    WaitReason.EMPTY: "Nothing is waiting.",
    WaitReason.OUTAGE: "The last try failed, so the drain is waiting before it tries again.",
    WaitReason.RETRY: "What is left has failed, and will be tried again.",
    WaitReason.STUCK: "What is left is stuck in Hindsight.",
    WaitReason.NEEDS_KEY: "What is left comes after writes whose key Hindsight has refused.",
    WaitReason.COOLDOWN: "Three operations in a row took too long, so the drain has stopped for a while.",
    WaitReason.DOES_NOT_FIT: "What is left would not finish before the window closes.",
    WaitReason.SETTLING: "What is left is still being written to.",
    WaitReason.RELOAD: "Memory work would make people wait for a reload, so a longer lull is needed.",
    WaitReason.SMALL_CONTEXT: "The model's context is too small for Hindsight's prompts.",
    WaitReason.SPACING: "The drain is between two operations.",
}
_UNTIL = {
    WaitReason.PAUSED: "the drain is resumed or flushed",
    WaitReason.OUTAGE: "it is back",
    WaitReason.STUCK: "Hindsight finishes the stuck writes, or they are released",
    WaitReason.NEEDS_KEY: "those writes have been retried with a new key, or dropped",
    WaitReason.SMALL_CONTEXT: "the context has grown, or somebody flushes",
}
_GPU_IN_USE = (WaitReason.PERSON, WaitReason.RELOAD, WaitReason.RECALL, WaitReason.BUSY)
_UNHINDERED = (WaitReason.EMPTY, WaitReason.PAUSED, WaitReason.STUCK, WaitReason.NEEDS_KEY)
_BECAUSE = {Trigger.MAX_AGE: ", when a document reaches its maximum age", Trigger.IDLE: ", if the GPU stays idle"}


@dataclass(frozen=True, slots=True)
class Outlook:
    """Puts a wait into sentences: why the work waits, and when it will go. The report and the lists use it."""

    situation: Situation
    settings: Settings
    busy_readings: Sequence[Reading]
    what_is_down: str | None
    """Hindsight or the model server, if the gate has seen that it is down."""

    def moment(self, at: float) -> str:
        return prose.moment(at + self.situation.schedule.skew, self.situation.schedule.zone)

    def what_matters(self, wait: Wait | None) -> Wait | None:
        """The wait to report in place of the policy's."""
        gpu, reason = self.situation.gpu, wait.reason if wait else None
        if self.what_is_down and reason not in _UNHINDERED:
            return Wait(WaitReason.OUTAGE)
        needs_a_lull = reason is WaitReason.OUTSIDE_WINDOW and self.situation.drain.idle_seconds
        needs_quiet_signals = reason is WaitReason.BUSY and not self._busy_signals
        if (needs_a_lull or needs_quiet_signals) and gpu.people.running and not gpu.extracts_elsewhere:
            return Wait(WaitReason.PERSON)
        return Wait(WaitReason.BUSY) if needs_a_lull and self._busy_signals else wait

    def is_giving_way(self, wait: Wait | None) -> bool:
        """Whether the work waits for somebody who is using the GPU at this moment."""
        gpu = self.situation.gpu
        is_in_use = {WaitReason.BUSY: self._busy_signals, WaitReason.RECALL: gpu.recalls.running}
        is_in_use |= dict.fromkeys((WaitReason.PERSON, WaitReason.RELOAD), gpu.people.running or gpu.is_awaited)
        return bool(wait and is_in_use.get(wait.reason))

    def start_of(self, works: Sequence[Work], wait: Wait | None) -> Start | None:
        if self.what_is_down or self.is_giving_way(wait):
            return None
        signals = BusySignals.of(self.busy_readings) if self.settings.busy else None
        return estimate.next_start(works, self.situation, signals)

    def start_of_document(self, work: Work, wait: Wait | None) -> Start | None:
        return replace(self, situation=replace(self.situation, pending_consolidations=())).start_of([work], wait)

    def why(self, wait: Wait) -> str:
        if wait.reason is WaitReason.PAUSED:
            return f"The drain is paused{f' until {self.moment(wait.until)}' if wait.until else ''}."
        if wait.reason is WaitReason.OUTAGE and self.what_is_down:
            return f"{self.what_is_down} is down."
        if wait.reason is WaitReason.OUTSIDE_WINDOW:
            idle, has_windows = self.situation.drain.idle_seconds, bool(self.settings.windows)
            if not idle:
                return "No window is open." if has_windows else "The config sets no time for the drain."
            return f"The GPU has not yet been idle for {prose.duration(idle)}{', and no window is open' * has_windows}."
        if not self.is_giving_way(wait):
            return _EXPLANATIONS.get(wait.reason, "The GPU has not yet been quiet for long enough.")
        if wait.reason is WaitReason.BUSY:
            return " ".join(each.sentence(for_window=False) for each in self._busy_signals)
        return f"Someone is using {'recall or reflect' if wait.reason is WaitReason.RECALL else 'the model'}."

    def when(self, wait: Wait, start: Start | None) -> str | None:
        if wait.reason in (WaitReason.EMPTY, WaitReason.SPACING):
            return None
        has_signals = bool(self.settings.window_signals)
        if start:
            sooner = ", or sooner if a signal opens a window" * (
                has_signals and wait.reason is WaitReason.OUTSIDE_WINDOW
            )
            at = f"{self.moment(start.at)}, in {prose.duration(start.at - self.situation.now)}"
            verb = "tries again" if wait.reason in (WaitReason.OUTAGE, WaitReason.RETRY) else "starts"
            return f"The drain {verb} on {at}{_BECAUSE.get(start.trigger, '')}{sooner}."
        if wait.reason in _UNTIL and not (wait.reason is WaitReason.PAUSED and wait.until):
            return f"Nothing goes until {_UNTIL[wait.reason]}."
        if self.what_is_down:
            return f"Nothing goes while {self.what_is_down.replace('The', 'the')} is down."
        if wait.reason in _GPU_IN_USE or self.situation.drain.idle_seconds:
            return "The work goes when the GPU has been free for long enough."
        return (
            "The drain starts when a signal opens a window." if has_signals else "Nothing goes until somebody flushes."
        )

    def of_document(self, work: Work, wait: Wait | None) -> str:
        if work.submitted and wait and wait.reason is WaitReason.RETRY and wait.until:
            until = self.moment(wait.until)
            return f"Its operation did not complete, and Hindsight may still be storing it. It is held until {until}."
        if work.submitted and not work.stuck:
            return "It has been sent to Hindsight."
        if wait is None or wait.reason is WaitReason.SPACING:
            return "It is due, and waits for its turn."
        why, start = self.why(wait).replace("What is left", "It"), self.start_of_document(work, wait)
        return f"{why} It may go from {self.moment(start.at)}." if start else f"{why} {self.when(wait, None)}"

    def briefly(self, wait: Wait | None) -> str:
        """Why a document waits, in a word or two."""
        if wait and wait.reason is WaitReason.OUTSIDE_WINDOW and not self.settings.windows:
            return "needs a lull" if self.situation.drain.idle_seconds else "needs a flush"
        return wait.reason.replace("_", " ") if wait else "due"

    def why_flush_cannot_send(self, works: Sequence[Work], set_aside: int) -> str | None:
        """Why a flush can send nothing, or None if it can. `works` are some of those in its scope."""
        if not works and set_aside:
            return f"Nothing is waiting here but {prose.count(set_aside, 'set-aside write')}, which only a retry sends."
        if not works:
            return "Nothing is waiting."
        now, first = self.situation.now, works[0]
        if not all(work.stuck or work.needs_key or (work.submitted and work.not_before > now) for work in works):
            return None
        if first.stuck or first.needs_key:
            return _EXPLANATIONS[WaitReason.STUCK if first.stuck else WaitReason.NEEDS_KEY].replace(
                "What is left", "It"
            )
        until = self.moment(first.not_before)
        return f"It has failed, and Hindsight may still be storing it, so it cannot go before {until}."

    @property
    def _busy_signals(self) -> list[Reading]:
        return [each for each in self.busy_readings if each.busy]
