"""What status says of the model proxy."""

from collections.abc import Iterator

from hsgate import prose
from hsgate.gpu.arbiter import GpuState, lull_for
from hsgate.gpu.context import Cut
from hsgate.gpu.usage import PERSON, Measure, ModelUsage
from hsgate.gpu.waits import WaitReason
from hsgate.hindsight.jobs import ModelJob
from hsgate.queue.model import Json
from hsgate.status.verdict import Problem

_NAMES = {
    ModelJob.RETAIN: "extraction",
    ModelJob.CONSOLIDATION: "consolidation",
    ModelJob.REFRESH: "refresh",
    ModelJob.BACKGROUND: "background",
    ModelJob.WARM_UP: "warm-up",
}
_WAITING_FOR = {
    WaitReason.PERSON: "people to finish",
    WaitReason.RELOAD: "a lull that is worth people's reload",
    WaitReason.BUSY: "the busy signals to show a quiet GPU",
    WaitReason.MORE_WRITES: "the writes that are about to go",
    WaitReason.MODEL_DOWN: "the model server, which is down",
    WaitReason.TURN: "an earlier call",
}
_ADVICE = "Set HINDSIGHT_API_LLM_BASE_URL on Hindsight, as `hsgate check` prints it."


def fields(usage: ModelUsage, gpu: GpuState, reload_seconds: float | None) -> Json:
    return {
        "running": usage.calls.running.total(),
        "parallel": usage.calls.most_at_once,
        "people": gpu.people.running,
        "aborts_are_cheap": gpu.aborts_are_cheap,
        "reload_seconds": reload_seconds,
        "waiting": dict(usage.calls.waiting),
        "jobs": {job: {measure: usage.totals[job][measure] for measure in Measure} for job in ModelJob},
        "person": {measure: usage.totals[PERSON][measure] for measure in (Measure.CALLS, Measure.SECONDS)},
    }


def problems(usage: ModelUsage) -> Iterator[Problem]:
    for job, came_as_a_persons in usage.missing.items():
        calls = f"Hindsight's {_NAMES[job]} calls"
        if came_as_a_persons:
            text = f"{calls} seem to come as a person's, so they do not give way."
            yield Problem.of("model_as_person", text, _ADVICE)
        else:
            yield Problem.of("model_bypassed", f"{calls} do not come through the model proxy.", _ADVICE)


def of_a_cut(cut: Cut, when: str) -> Problem:
    text = (
        f"On {when}, {cut.kind} cut one of Hindsight's prompts to fit a context of {cut.context:,} tokens. "
        "Facts or observations from that call may be missing or wrong, so the drain has stopped."
    )
    going_on = "The drain goes on by itself within ten minutes of that. To go on as it is, {flush}."
    return Problem.of("small_context", text, f"{cut.how_to_grow()} {going_on}")


def lines(usage: ModelUsage, reload_seconds: float | None) -> Iterator[tuple[str, str]]:
    running, waiting = usage.calls.running.total(), usage.calls.waiting
    now = [f"{prose.count(running, 'background call')} {prose.verb(running, 'is', 'are')} running."]
    for reason, number in waiting.items():
        now.append(f"{number:,} {prose.verb(number, 'waits', 'wait')} for {_WAITING_FOR[reason]}.")
    yield "Model", " ".join(now) if running or waiting else "No background call is running or waiting."
    if reload_seconds:
        lull = lull_for(reload_seconds)
        waits = f" So it waits until people have been away for {prose.duration(lull)}." if lull else ""
        yield "Model", f"After memory work, the last conversation took {reload_seconds:.1f} s to load again.{waits}"
    if seconds := _in_all(usage, Measure.SECONDS):
        yield (
            "Model",
            (
                f"Background work has taken {prose.duration(seconds)}. "
                f"{_in_all(usage, Measure.OFF_PEAK_SECONDS) / seconds:.0%} of that time fell in windows or lulls. "
                f"It gave way to a person {prose.count(int(_in_all(usage, Measure.ABORTS)), 'time')}."
            ),
        )
    for job in ModelJob:
        if (total := usage.totals[job])[Measure.SECONDS]:
            yield "Model", _of_job(job, {measure: total[measure] for measure in Measure})


def _in_all(usage: ModelUsage, measure: Measure) -> float:
    return sum(usage.totals[job][measure] for job in ModelJob)


def _of_job(job: ModelJob, total: dict[Measure, float]) -> str:
    def count(measure: Measure, noun: str) -> str:
        return prose.count(int(total[measure]), noun)

    said = [
        f"{count(Measure.CALLS, f'{_NAMES[job]} call')} took {prose.duration(total[Measure.SECONDS])}.",
        f"The model generated {count(Measure.GENERATED_TOKENS, 'token')}.",
    ]
    if total[Measure.EVALUATED_TOKENS] or total[Measure.CACHED_TOKENS]:
        said.append(
            f"It evaluated {total[Measure.EVALUATED_TOKENS]:,.0f}, and had {total[Measure.CACHED_TOKENS]:,.0f} cached."
        )
    if total[Measure.EVALUATED_OR_CACHED_TOKENS]:
        tokens = count(Measure.EVALUATED_OR_CACHED_TOKENS, "prompt token")
        said.append(f"For {tokens}, the server did not say how many it had cached.")
    if total[Measure.ABORTS]:
        said.append(f"{count(Measure.ABORTS, 'abort')} wasted {prose.duration(total[Measure.WASTED_SECONDS])}.")
    if total[Measure.LET_THROUGH]:
        said.append(f"{count(Measure.LET_THROUGH, 'call')} could wait no longer.")
    return " ".join(said)
