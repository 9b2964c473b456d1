"""Judging by the outcome: whether memories arrive when the schedule means them to, and whether people are served.

What has gone wrong is read from the queue, and why from the timeline.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hsgate.drain.timeline import KEPT_SECONDS, NO_PERIOD, Activity, Period, PeriodKind, Stretch
from hsgate.gpu.people import Harm, Service
from hsgate.gpu.waits import WaitReason
from hsgate.prose import count, duration
from hsgate.status import activities
from hsgate.status.activities import PROGRESS, WORDS
from hsgate.status.sentences import Sentences
from hsgate.status.verdict import RECENT_SECONDS, Problem
from hsgate.times import DAY

_FAR_TOO_LONG = 3 * 3600
_LONGEST_WITH_NO_TIMES = 2 * DAY
_LONGEST_WAIT_OF_A_PERSON = 120
_NO_CHANCE = (WaitReason.OUTSIDE_WINDOW, WaitReason.RELOAD)
_HARMS = {
    Harm.CHAT_FAILED: ("people_failing", "{} to the model failed", "Check the model server and its log."),
    Harm.MEMORY_FAILED: ("people_failing", "{} for memories failed", "Check Hindsight and its log."),
    Harm.CHAT_SLOWED: (
        "people_waiting",
        "{} of Hindsight's ran beside a person's, since it could not wait",
        "Give Hindsight HINDSIGHT_API_LLM_TIMEOUT=1800, so that its calls can wait longer.",
    ),
}


@dataclass(frozen=True, slots=True)
class Lateness:
    windows: Sequence[Period]
    """The windows that the work has outlived, the latest first."""
    cause: Stretch | None


@dataclass(frozen=True, slots=True)
class Judge:
    say: Sentences
    windows: Sequence[Period]
    timeline: Sequence[Stretch]

    def lateness(self, since: float | None) -> Lateness | None:
        """How work that has waited since then is late, if it is."""
        if since is None:
            return None
        stretches = [each for each in self.timeline if each.last > since]
        if outlived := [each for each in self.windows if each.due_by and since <= each.due_by]:
            keys = {each.key for each in outlived}
            return Lateness(outlived, activities.main_cause(each for each in stretches if each.period in keys))
        situation, drain = self.say.situation, self.say.situation.drain
        could_have_gone = [each for each in stretches if drain.idle_seconds or each.period != NO_PERIOD]
        hindered = [each for each in could_have_gone if each.activity not in (*PROGRESS, Activity.OFF, Activity.CHAT)]
        has_times = situation.schedule.next_opening(situation.now) is not None
        longest: float = KEPT_SECONDS if has_times else _LONGEST_WITH_NO_TIMES
        longest = drain.max_age_seconds + _FAR_TOO_LONG if drain.max_age_seconds else longest
        meant = (drain.idle_seconds or 0) + drain.settle_seconds
        if sum(each.seconds for each in hindered) > _FAR_TOO_LONG + meant:
            return Lateness((), activities.main_cause(hindered))
        return Lateness((), activities.main_cause(stretches)) if situation.now - since > longest else None

    def of_writes(self, since: float | None) -> Iterator[Problem]:
        if since is not None and (late := self.lateness(since)):
            activity = late.cause.activity if late.cause else None
            code = "never_drains" if activity in _NO_CHANCE else "overdue"
            code = "missed_window" if late.windows and activity == Activity.OFF else code
            yield self._problem(code, f"Writes have waited since {self.say.moment(since)}", late)

    def of_consolidations(self, since: float | None, *, needs_key: bool) -> Iterator[Problem]:
        if since is not None and (late := self.lateness(since)):
            what = f"Delivered facts have been owed a consolidation since {self.say.moment(since)}"
            if needs_key:
                advice = "It goes on after that client's next request."
                yield Problem.of("unconsolidated", f"{what}. The gate has had no key for it since its start.", advice)
            else:
                yield self._problem("unconsolidated", what, late)

    def of_flush(self, flush: Period) -> Problem:
        stretches = [each for each in self.timeline if each.period == flush.key]
        cause = activities.main_cause(each for each in stretches if each.activity not in PROGRESS)
        what = f"The last flush did not deliver {count(flush.left + flush.set_aside, 'write')}"
        if cause is None:
            return Problem.of("failed_flush", f"{what}.", "See the errors {errors}. Fix the cause, then {flush}.")
        return self._problem("failed_flush", what, Lateness((), cause))

    def of_people(self, service: Service, waiting_since: float) -> Iterator[Problem]:
        now = self.say.situation.now
        for harm, (code, what, advice) in _HARMS.items():
            times, first, last = service.harms.get(harm, (0, 0, 0))
            if times and now < last + RECENT_SECONDS:
                when = f"from {self.say.moment(first)} on" if times > 1 else f"on {self.say.moment(first)}"
                none_since = ", and none has worked since" if code == "people_failing" else ""
                yield Problem.of(code, f"{what.format(count(int(times), 'request'))} {when}{none_since}.", advice)
        if now > waiting_since + _LONGEST_WAIT_OF_A_PERSON:
            text = f"A request has waited {duration(now - waiting_since)} for the queued writes that it needs first."
            yield Problem.of("people_waiting", text, "It goes on when they have been delivered.")

    def _problem(self, code: str, what: str, late: Lateness) -> Problem:
        through = f", through {count(len(late.windows), PeriodKind.WINDOW)}" if late.windows else ""
        if late.cause is None:
            return Problem.of(code, f"{what}{through}. The cause is not known.", "To catch up, {flush}.")
        words, first, last = WORDS[late.cause.activity], *map(self.say.moment, (late.cause.first, late.cause.last))
        when = f"on {first}" if first == last else f"between {first} and {last}"
        return Problem.of(
            code, f"{what}{through}. For {duration(late.cause.seconds)} {when}, {words.cause}.", words.advice
        )
