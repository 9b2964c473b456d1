"""What to change so that the gate and Hindsight work together, and what would save more of the model's work."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from hsgate.config.settings import Settings
from hsgate.gpu.context import ServerKind
from hsgate.hindsight.capabilities import Condition
from hsgate.queue.model import Json

_BANKS_NAMED = 3
_CALLS_TO_JUDGE_BY = 10
_MUCH_THINKING, _MUCH_CONSOLIDATION, _MUCH_GENERATION = 0.25, 0.5, 0.2
WITHOUT_THE_PROXY = (
    "The model proxy is off, so running work does not give way to chat. On llama.cpp or Ollama, set "
    "HINDSIGHT_API_RETAIN_LLM_MAX_CONCURRENT=1 on Hindsight, or each slot evaluates its instructions again."
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Findings:
    condition: Condition = Condition.UP
    cause: str | None = None
    found_at: str | None = None
    """A shorter form of a wrong address, at which Hindsight did answer."""
    version: str | None = None
    supported: bool = True
    has_worker: bool = True
    shows_restarts: bool = True
    needs_key: bool = False
    """Whether Hindsight's banks could not be read for want of a key."""
    providers: Collection[str] = ()
    banks: Sequence[str] = ()
    consolidating: Mapping[str, bool] = field(default_factory=dict)
    """For each bank that keeps observations, whether Hindsight consolidates it after every retain."""

    @property
    def answers(self) -> bool:
        return self.condition in (Condition.UP, Condition.UNHEALTHY)


def changes(found: Findings, *, address_setting: str, gate_consolidates: bool) -> Iterator[str]:
    if found.found_at:
        yield f"Set {address_setting} to {found.found_at}, where Hindsight answers."
    elif found.condition is Condition.NOT_HINDSIGHT:
        yield f"Set {address_setting} to Hindsight's API, not to its control plane, a model server or a gate."
    elif found.condition is Condition.UNREACHABLE:
        yield f"Start Hindsight, or set {address_setting} to where it runs."
    if not found.supported:
        yield "Upgrade Hindsight to 0.8.6 or later. Before that, a write whose reply is lost can be stored twice."
    if found.condition is Condition.UNHEALTHY:
        yield "Check Hindsight's database and its log: it runs, but is unhealthy or slow to answer."
    if not found.has_worker:
        yield "Unless a separate hindsight-worker runs, set HINDSIGHT_API_WORKER_ENABLED=true, or nothing is stored."
    if not found.shows_restarts:
        yield "Let the gate reach Hindsight's /metrics. It learns of a restart there, and otherwise waits an hour."

    mismatched = [bank for bank, by_itself in found.consolidating.items() if by_itself == gate_consolidates]
    banks = ", ".join(mismatched[:_BANKS_NAMED]) + (" and others" if len(mismatched) > _BANKS_NAMED else "")
    if mismatched and gate_consolidates:
        yield (
            f"Set HINDSIGHT_API_ENABLE_AUTO_CONSOLIDATION=false, and see that no bank's own config switches it on: "
            f"drain.consolidate is on, yet Hindsight consolidates {banks} after every retain."
        )
    elif mismatched:
        yield f"Switch on the gate's drain.consolidate, unless you consolidate {banks} yourself: Hindsight does not."


def faults_of_the_schedule(settings: Settings) -> Iterator[str]:
    drain = settings.drain
    if not (settings.windows or drain.idle_seconds or drain.max_age_seconds):
        yield "Add a window or drain.idle_seconds to the config. As it is, nothing is delivered without a flush."
    if drain.idle_seconds and not (settings.model or settings.busy):
        yield "Set model.base_url, or add a busy signal. As it is, the gate cannot see a chat, and takes it for a lull."


def ways_to_save(usage: Json | None, server: ServerKind) -> Iterator[str]:
    """The settings that would cut this user's model work, by what the proxy has counted, with what each may cost."""
    jobs = [usage["jobs"][job] for job in ("retain", "consolidation", "refresh")] if usage else []
    if not usage or sum(job["calls"] for job in jobs) < _CALLS_TO_JUDGE_BY:
        return
    thinking, generated, evaluated, seconds = (
        sum(job[measure] for job in jobs) or 1
        for measure in ("thinking_tokens", "generated_tokens", "evaluated_tokens", "seconds")
    )
    if generated > 1 and (share := thinking / generated) >= _MUCH_THINKING:
        yield (
            f"About {share:.0%} of the tokens that memory work generates are thinking. To cut them, set "
            "HINDSIGHT_API_LLM_REASONING_EFFORT=low on Hindsight or, if the model's template has the switch, "
            """HINDSIGHT_API_LLM_EXTRA_BODY='{"chat_template_kwargs": {"enable_thinking": false}}'. """
            "Facts and reflects may get worse."
        )
    if (share := usage["jobs"]["consolidation"]["seconds"] / seconds) >= _MUCH_CONSOLIDATION:
        yield (
            f"Consolidation is {share:.0%} of memory work. HINDSIGHT_API_CONSOLIDATION_LLM_BATCH_SIZE=32 and "
            "HINDSIGHT_API_CONSOLIDATION_SOURCE_FACTS_MAX_TOKENS_PER_OBSERVATION=0 shorten its prompts, which gains "
            "most on a CPU. The first needs more context, and either may make observations worse."
        )
    if server is ServerKind.LLAMA_CPP and generated / (generated + evaluated) >= _MUCH_GENERATION:
        yield (
            "Memory work's answers repeat much of their prompts. On a GPU, llama-server's --spec-type ngram-mod may "
            "generate them faster. It applies to chat too, and gained nothing on a CPU."
        )


def unknowns(found: Findings) -> Iterator[str]:
    """What matters, but could not be seen."""
    if found.needs_key:
        yield "Hindsight needs a key to show how its banks are consolidated. To check that, set HINDSIGHT_API_KEY."
    if found.answers:
        yield "If Hindsight runs in a container, give it a fixed HINDSIGHT_API_WORKER_ID, so that it resumes its work."
