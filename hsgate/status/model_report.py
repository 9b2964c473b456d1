"""What status says of the model proxy."""

from collections.abc import Iterator

from hsgate import prose
from hsgate.gpu.usage import PERSON, HoldReason, Measure, ModelUsage
from hsgate.hindsight.jobs import ModelJob
from hsgate.queue.model import Json
from hsgate.status.verdict import Problem
from hsgate.times import DAY

_NAMES = {ModelJob.RETAIN: "extraction", ModelJob.CONSOLIDATION: "consolidation", ModelJob.REFRESH: "refresh"}
_WAITING_FOR = {
    HoldReason.PERSON: "a person's request to end",
    HoldReason.QUIET: "people to have been quiet for long enough",
    HoldReason.BUSY: "the busy signals to show a quiet GPU",
    HoldReason.RECALL: "recalls to stop",
    HoldReason.OUTSIDE_WINDOW: "a window",
    HoldReason.PAUSED: "the pause to end",
    HoldReason.TURN: "an earlier call",
}
_SEE_CHECK = "`hsgate check` prints the lines to set on Hindsight."


def fields(usage: ModelUsage) -> Json:
    return {
        "running": usage.running,
        "people": usage.people.running,
        "waiting": dict(usage.waiting),
        "jobs": {job: {measure: usage.totals[job][measure] for measure in Measure} for job in ModelJob},
        "person": {measure: usage.totals[PERSON][measure] for measure in (Measure.CALLS, Measure.SECONDS)},
    }


def problems(usage: ModelUsage, now: float) -> Iterator[Problem]:
    for job, came_as_a_persons in usage.missing.items():
        calls, advice = f"Hindsight's {_NAMES[job]} calls", f"Set {job.base_url_variable}. {_SEE_CHECK}"
        if came_as_a_persons:
            yield Problem.of("model_as_person", f"{calls} seem to come as a person's, so they do not give way.", advice)
        else:
            yield Problem.of("model_bypassed", f"{calls} do not come through the model proxy.", advice)
    for job, found in usage.too_short.items():
        if now < found.at + DAY:
            text = f"A call for {_NAMES[job]} could not wait its turn, because Hindsight would have given up on it."
            yield Problem.of("model_timeout", text, f"Raise {found.variable}. {_SEE_CHECK}")


def lines(usage: ModelUsage) -> Iterator[tuple[str, str]]:
    now = [f"{prose.count(usage.running, 'background call')} {prose.verb(usage.running, 'is', 'are')} running."]
    for reason, number in usage.waiting.items():
        now.append(f"{number:,} {prose.verb(number, 'waits', 'wait')} for {_WAITING_FOR[reason]}.")
    yield "Model", " ".join(now) if usage.running or usage.waiting else "No background call is running or waiting."
    if seconds := _in_all(usage, Measure.SECONDS):
        tokens = _in_all(usage, Measure.EVALUATED_TOKENS) + _in_all(usage, Measure.GENERATED_TOKENS)
        yield (
            "Model",
            (
                f"Hindsight has used the model for {prose.duration(seconds)} and {prose.count(int(tokens), 'token')}. "
                f"{_in_all(usage, Measure.OFF_PEAK_SECONDS) / seconds:.0%} of that time fell in windows or lulls. "
                f"It gave way to a person {prose.count(int(_in_all(usage, Measure.ABORTS)), 'time')}."
            ),
        )
    for job in ModelJob:
        if (total := usage.totals[job])[Measure.SECONDS] or total[Measure.DEFERRALS]:
            yield "Model", _of_job(job, {measure: total[measure] for measure in Measure})


def _in_all(usage: ModelUsage, measure: Measure) -> float:
    return sum(usage.totals[job][measure] for job in ModelJob)


def _of_job(job: ModelJob, total: dict[Measure, float]) -> str:
    def count(measure: Measure, noun: str) -> str:
        return prose.count(int(total[measure]), noun)

    said = [
        f"{count(Measure.CALLS, f'{_NAMES[job]} call')} took {prose.duration(total[Measure.SECONDS])}.",
        f"The model evaluated {count(Measure.EVALUATED_TOKENS, 'token')}, had {total[Measure.CACHED_TOKENS]:,.0f} "
        f"cached and generated {total[Measure.GENERATED_TOKENS]:,.0f}.",
    ]
    if total[Measure.ABORTS]:
        said.append(f"{count(Measure.ABORTS, 'abort')} wasted {prose.duration(total[Measure.WASTED_SECONDS])}.")
    if total[Measure.DEFERRALS]:
        said.append(f"It was put off until later {count(Measure.DEFERRALS, 'time')}.")
    if total[Measure.LET_THROUGH]:
        said.append(f"{count(Measure.LET_THROUGH, 'call')} could not wait.")
    return " ".join(said)
