"""What status says of the drain. The page and the command line only show it."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from hsgate import prose
from hsgate.config.settings import Settings
from hsgate.gpu.waits import Wait, WaitReason
from hsgate.queue.model import Json
from hsgate.schedule.policy import Job, Situation, Trigger, Work
from hsgate.status.estimate import Counts, Failing, Start
from hsgate.times import DAY

EXPLANATIONS = {
    WaitReason.EMPTY: "Nothing is waiting.",
    WaitReason.PAUSED: "The drain is paused.",
    WaitReason.OUTAGE: "Hindsight or its model is failing, so the drain is waiting before it tries again.",
    WaitReason.RETRY: "What is left has failed, and will be tried again.",
    WaitReason.STUCK: "What is left is stuck in Hindsight.",
    WaitReason.NEEDS_KEY: "What is left comes after writes whose key Hindsight has refused.",
    WaitReason.COOLDOWN: "Three operations in a row took too long, so the drain has stopped for a while.",
    WaitReason.OUTSIDE_WINDOW: "No window is open.",
    WaitReason.DOES_NOT_FIT: "What is left would not finish before the window closes.",
    WaitReason.SETTLING: "What is left is still being written to.",
    WaitReason.BUSY: "Giving way: the busy signals have not yet shown a quiet GPU for long enough.",
    WaitReason.RECALL: "Giving way: someone is using recall or reflect.",
    WaitReason.PERSON: "Giving way: someone is using the model.",
    WaitReason.RELOAD: "Memory work would make people wait for a reload, so a longer lull is needed.",
    WaitReason.SMALL_CONTEXT: "The model's context is too small for Hindsight's prompts.",
    WaitReason.SPACING: "The drain is between two operations.",
}
_OF_ONE_DOCUMENT = {
    WaitReason.RETRY: "It has failed, and will be tried again.",
    WaitReason.STUCK: "It is stuck in Hindsight.",
    WaitReason.NEEDS_KEY: "It comes after writes whose key Hindsight has refused.",
    WaitReason.SETTLING: "It is still being written to.",
    WaitReason.DOES_NOT_FIT: "It would not finish before the window closes.",
}
_LONGEST_ERROR = 300
_DAYTIME = range(6, 20)
_BECAUSE = {Trigger.MAX_AGE: ", when a document reaches its maximum age", Trigger.IDLE: ", if the GPU stays idle"}


@dataclass(frozen=True, slots=True)
class Sentences:
    situation: Situation
    has_windows: bool
    has_signal_windows: bool

    @classmethod
    def of(cls, situation: Situation, settings: Settings) -> "Sentences":
        return cls(situation, bool(settings.windows), bool(settings.window_signals))

    def moment(self, at: float) -> str:
        return prose.moment(at + self.situation.schedule.skew, self.situation.schedule.zone)

    def is_tonight(self, at: float | None) -> bool:
        if at is None or at > self.situation.now + DAY:
            return False
        schedule = self.situation.schedule
        return datetime.fromtimestamp(at + schedule.skew, schedule.zone).hour not in _DAYTIME

    def explanation(self, wait: Wait | None, *, running: bool) -> str:
        if wait is None:
            paused = " All else stays paused." if self.situation.now < self.situation.paused_until else ""
            return ("An operation is under way." if running else "An operation is about to start.") + paused
        if wait.reason is WaitReason.PAUSED:
            until = f" until {self.moment(wait.until)}" if wait.until else ""
            goes_on = " The running operation goes on." if running else ""
            return f"The drain is paused{until}.{goes_on}"
        if wait.reason is WaitReason.OUTSIDE_WINDOW and (idle := self.situation.drain.idle_seconds):
            return f"The GPU has not yet been idle for {prose.duration(idle)}, and no window is open."
        if wait.reason is WaitReason.OUTSIDE_WINDOW and not self.has_windows:
            return "No windows are set."
        return EXPLANATIONS[wait.reason]

    def of_document(self, wait: Wait | None, start: Start | None, *, submitted: bool) -> str:
        if submitted and wait and wait.reason is WaitReason.RETRY and wait.until:
            until = self.moment(wait.until)
            return f"Its operation did not complete, and Hindsight may still be storing it. It is held until {until}."
        if submitted and not (wait and wait.reason is WaitReason.STUCK):
            return "It has been sent to Hindsight."
        if wait is None or wait.reason is WaitReason.SPACING:
            return "It is due, and waits for its turn."
        why = _OF_ONE_DOCUMENT.get(wait.reason) or self.explanation(wait, running=False)
        if start:
            return f"{why} It may go from {self.moment(start.at)}."
        return f"{why} {self.next(wait, None)}" if wait.reason is WaitReason.OUTSIDE_WINDOW else why

    def briefly(self, wait: Wait | None) -> str:
        """Why a document waits, in a word or two."""
        if wait and wait.reason is WaitReason.OUTSIDE_WINDOW and not self.has_windows:
            return "needs a lull" if self.situation.drain.idle_seconds else "needs a flush"
        return wait.reason.replace("_", " ") if wait else "due"

    def next(self, wait: Wait, start: Start | None) -> str | None:
        if wait.reason is WaitReason.EMPTY:
            return None
        if start:
            may_be_sooner = self.has_signal_windows and wait.reason is WaitReason.OUTSIDE_WINDOW
            sooner = ", or sooner if a signal opens a window" if may_be_sooner else ""
            when = f"{self.moment(start.at)}, in {prose.duration(start.at - self.situation.now)}"
            return f"The drain starts on {when}{_BECAUSE.get(start.trigger, '')}{sooner}."
        if wait.reason is WaitReason.PAUSED and wait.until is None:
            return "Nothing goes until the drain is resumed or flushed."
        if wait.reason is WaitReason.STUCK:
            return "The stuck writes go on when Hindsight finishes them, or they are released."
        if wait.reason is WaitReason.NEEDS_KEY:
            return "The rest goes once those writes have been retried with a new key, or dropped."
        if wait.reason is WaitReason.SMALL_CONTEXT:
            return "Nothing goes until the context has grown, or somebody flushes."
        if wait.reason is WaitReason.BUSY:
            quiet = prose.duration(self.situation.drain.quiet_seconds)
            return f"The drain starts when the GPU has been quiet for {quiet}."
        if wait.reason is WaitReason.PERSON:
            return "The drain starts when they have finished."
        if self.has_signal_windows:
            return "The drain starts when a signal opens a window."
        return (
            "The drain starts when the GPU has been idle for long enough."
            if self.situation.drain.idle_seconds
            else "Nothing goes until somebody flushes."
        )

    def estimate(self, operations: int, seconds: float | None, done_at: float | None) -> str | None:
        if not operations:
            return None
        if seconds is None:
            return "How long the backlog takes is known after the first operation."
        done = f", and should be done by {self.moment(done_at)}" if done_at else ""
        needed = f"{prose.duration(max(seconds, 1))} in {prose.count(operations, 'operation')}"
        return f"The backlog needs about {needed}{done}."

    def queue(self, counts: Counts) -> str:
        queued = f"{prose.count(counts.writes, 'write')} to {prose.count(counts.documents, 'document')}"
        said = [f"{queued} {prose.verb(counts.writes, 'is', 'are')} waiting, {prose.size(counts.size)} in all."]
        if counts.oldest_at:
            said.append(f"The oldest came {prose.duration(self.situation.now - counts.oldest_at)} ago.")
        if counts.consolidations:
            said.append(f"The gate has yet to consolidate {prose.count(counts.consolidations, 'bank')}.")
        return " ".join(said if counts.writes else said[1:])


def running(job: Job, now: float, *, follow_on: bool) -> str:
    what = "The work that follows the delivery" if follow_on else f"The {job.work.kind.label}"
    where = prose.place(job.work.bank, [job.work.document] if job.work.document else [])
    batch = " and its batch" if job.work.others else ""
    return f"{what} of {where}{batch} has been running for {prose.duration(now - job.started)}."


def no_facts(found: Json) -> str | None:
    names = ", ".join(prose.place(each["bank"], [each["document"]]) for each in found["latest"][:3])
    return f"{prose.count(found['count'], 'document')} gave no facts. The latest: {names}." if names else None


def work_done(totals: Json) -> str:
    if not (writes := totals["writes"]):
        return "Nothing has been delivered yet."
    said = f"{prose.count(writes, 'write')} {prose.verb(writes, 'has', 'have')} been delivered"
    if totals["superseded"]:
        said += f", in place of {prose.count(totals['superseded'], 'earlier one')},"
    said += f" in {prose.count(totals['operations'], 'operation')}."
    timed = totals["operations"] - totals["untimed_operations"]
    if not (timed and totals["seconds"]):
        return said
    which = f"The last {prose.count(timed, 'operation')}" if totals["untimed_operations"] else "That"
    return f"{said} {which} took {prose.duration(totals['seconds'])}."


def failure(failing: Failing) -> str:
    where = prose.place(failing.first.bank, [failing.first.document])
    return f"For {where}, Hindsight said: {(failing.error or '')[:_LONGEST_ERROR]}"


def why_flush_cannot_send(works: Sequence[Work], set_aside: int, say: Sentences) -> str | None:
    """Why a flush can send nothing, or None if it can. `works` are some of those in its scope."""
    if not works and set_aside:
        return f"Nothing is waiting here but {prose.count(set_aside, 'set-aside write')}, which only a retry sends."
    if not works:
        return "Nothing is waiting."
    if not all(
        work.stuck or work.needs_key or (work.submitted and work.not_before > say.situation.now) for work in works
    ):
        return None
    work = works[0]
    if work.stuck or work.needs_key:
        return _OF_ONE_DOCUMENT[WaitReason.STUCK if work.stuck else WaitReason.NEEDS_KEY]
    return (
        f"It has failed, and Hindsight may still be storing it, so it cannot go before {say.moment(work.not_before)}."
    )


def drop_question(chosen: Json, *, write: int | None, waiting: bool) -> str:
    if not chosen["writes"]:
        return "There is nothing to drop."
    what = f"write {write}" if write else prose.count(chosen["writes"], "write" if waiting else "set-aside write")
    where = ", ".join(prose.place(bank, [document]) for bank, document in chosen["first_documents"])
    if chosen["documents"] > len(chosen["first_documents"]):
        banks = chosen["bank"] if chosen["banks"] == 1 else prose.count(chosen["banks"], "bank")
        where = f"{prose.count(chosen['documents'], 'document')} in {banks}, beginning with {where}"
    said = ["The gate holds the only copy."]
    if chosen["superseded"]:
        said.append(f"This also drops {prose.count(chosen['superseded'], 'earlier write')} that later ones replaced.")
    if chosen["revives"]:
        said.append("The version before it will be sent in its place.")
    if chosen["later"]:
        said.append(f"{prose.count(chosen['later'], 'later append')} will still be sent.")
    return " ".join([*said, f"Drop {what} ({prose.size(chosen['bytes'])}) to {where}?"])


def done(
    verb: str, why_left: str, *, changed: int, left: int, moved_on: int, superseded: int, out_of_order: int
) -> str:
    """What a retry or a drop has done. `dead_letters.Done` explains the counts."""
    parts = []
    if changed or not (left or moved_on or superseded):
        parts.append(f"{verb}: {prose.count(changed, 'write')}.")
    if out_of_order:
        parts.append(
            f"{prose.count(out_of_order, 'append')} will go to the end of the document, out of order: "
            "after later text that has been delivered meanwhile."
        )
    if superseded:
        parts.append(
            f"{prose.count(superseded, 'write')} will not be sent, because a newer replace of the same document "
            f"is queued. {prose.verb(superseded, 'It goes', 'They go')} only if that replace fails."
        )
    if left:
        parts.append(f"{prose.count(left, 'write')} {prose.verb(left, 'was', 'were')} left, because {why_left}.")
    if moved_on:
        parts.append(
            f"{prose.count(moved_on, 'write')} had been sent, retried, replaced or removed since you were asked, and "
            f"{prose.verb(moved_on, 'was', 'were')} not touched."
        )
    return " ".join(parts)


def released(done: Sequence[Json], asked_for: int) -> str:
    """What a release has done. Work that was left for the same reason shares a sentence."""
    by_outcome: dict[tuple[str, str | None], list[str]] = {}
    for work in done:
        by_outcome.setdefault((work["outcome"], work["left"]), []).append(f"the {work['text']}")
    said = []
    for (outcome, why_left), names in by_outcome.items():
        verb = "Left" if why_left else "Released" if outcome == "released" else "Hindsight has meanwhile finished"
        said.append(f"{verb} {'; '.join(names)}. {why_left or ''}".strip())
    if gone := asked_for - len(done):
        said.append(f"{prose.count(gone, 'piece')} of work {prose.verb(gone, 'is', 'are')} no longer stuck.")
    return " ".join(said) or "Nothing is stuck."
