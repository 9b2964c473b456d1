"""A snapshot, as Prometheus scrapes it."""

from collections.abc import Iterator, Sequence

from hsgate.gpu.readings import Reading
from hsgate.gpu.usage import PERSON, Measure, ModelUsage
from hsgate.gpu.waits import OF_CALLS, WaitReason
from hsgate.hindsight.jobs import ModelJob
from hsgate.status.checks import problems
from hsgate.status.present import Snapshot
from hsgate.telemetry.metrics import Gauge

_MEASURES = {
    Measure.CALLS: "Model calls that were answered.",
    Measure.SECONDS: "Time at the model server.",
    Measure.EVALUATED_TOKENS: "Prompt tokens that the model evaluated.",
    Measure.CACHED_TOKENS: "Prompt tokens that the model server had cached.",
    Measure.EVALUATED_OR_CACHED_TOKENS: "Prompt tokens of which the server did not say whether it had them cached.",
    Measure.GENERATED_TOKENS: "Tokens that the model generated.",
    Measure.THINKING_TOKENS: "The part of those that went into reasoning.",
    Measure.ABORTS: "Calls that were aborted for a person.",
    Measure.WASTED_SECONDS: "Time that aborts threw away.",
    Measure.LET_THROUGH: "Calls that could not wait any longer.",
}


def gauges(snapshot: Snapshot) -> list[Gauge]:
    settings, counts, wait = snapshot.settings, snapshot.queue.counts, snapshot.wait
    now, schedule = snapshot.situation.now, snapshot.situation.schedule
    codes = dict.fromkeys((problem.code for problem in problems(snapshot)), 1)
    banks = snapshot.queue.banks if settings.monitoring.bank_labels else []
    busy_signals, window_signals = _by_label(snapshot.outlook.busy_readings), _by_label(snapshot.window_readings)
    plain = {
        "hindsight_gate_queue_depth": ("Documents waiting plus operations out.", counts.pending + counts.inflight),
        "hindsight_gate_queue_pending": ("Documents with a write waiting.", counts.pending),
        "hindsight_gate_queue_inflight": ("Operations submitted and not yet settled.", counts.inflight),
        "hindsight_gate_queue_writes": ("Writes waiting or in flight.", counts.writes),
        "hindsight_gate_queue_dead": ("Writes set aside.", counts.set_aside),
        "hindsight_gate_queue_bytes": ("Bytes in use in the queue's file.", counts.file_size),
        "hindsight_gate_queue_limit_bytes": ("Size at which retains are refused.", settings.limits.queue_bytes),
        "hindsight_gate_consolidations_owed": ("Banks with a pending consolidation.", counts.consolidations),
        "hindsight_gate_oldest_write_timestamp_seconds": (
            "Arrival of the oldest write, or 0.",
            snapshot.wall_time(counts.oldest_at),
        ),
        "hindsight_gate_next_window_timestamp_seconds": (
            "Next opening, or 0.",
            snapshot.wall_time(schedule.next_opening(now)),
        ),
        "hindsight_gate_last_drain_timestamp_seconds": (
            "End of the last completed operation, or 0.",
            snapshot.queue.last_drain,
        ),
        "hindsight_gate_last_tick_timestamp_seconds": (
            "Last tick of the drain.",
            snapshot.wall_time(snapshot.last_tick),
        ),
        "hindsight_gate_stuck": ("Operations and follow-on work that are stuck.", len(snapshot.stuck)),
        "hindsight_gate_healthy": ("Whether status is healthy.", not codes),
        "hindsight_gate_paused": ("Whether the drain is paused.", snapshot.paused),
        "hindsight_gate_in_window": ("Whether a window is open.", schedule.current(now) is not None),
        "hindsight_gate_upstream_up": ("Whether Hindsight answered when last asked.", snapshot.hindsight_reachable),
    }
    waiting = {reason.value: wait is not None and wait.reason is reason for reason in WaitReason}
    up = {label: not reading.error for label, reading in busy_signals.items()}
    up |= {f"window {label}": not reading.error for label, reading in window_signals.items()}
    busy = {label: reading.busy for label, reading in busy_signals.items()}
    documents, set_aside, size = ({b["bank"]: b[key] for b in banks} for key in ("documents", "set_aside", "bytes"))
    return [
        *(Gauge(name, text, value or 0) for name, (text, value) in plain.items()),
        Gauge("hindsight_gate_problem", "The problems that status names.", codes, "code"),
        Gauge("hindsight_gate_waiting", "Why the drain is waiting.", waiting, "reason"),
        Gauge("hindsight_gate_probe_up", "Whether a signal last answered.", up, "probe"),
        Gauge("hindsight_gate_probe_busy", "Whether a busy signal last said busy.", busy, "probe"),
        Gauge("hindsight_gate_bank_documents", "A bank's queued documents.", documents, "bank_id"),
        Gauge("hindsight_gate_bank_set_aside", "A bank's set-aside writes.", set_aside, "bank_id"),
        Gauge("hindsight_gate_bank_bytes", "A bank's queued bytes.", size, "bank_id"),
        *(_of_model(snapshot.usage) if settings.model else ()),
    ]


def _of_model(usage: ModelUsage) -> Iterator[Gauge]:
    waiting = {reason.value: usage.calls.waiting[reason] for reason in OF_CALLS}
    yield Gauge("hindsight_gate_model_waiting", "Background calls that wait, by why.", waiting, "reason")
    yield Gauge("hindsight_gate_model_running", "Background calls that are running.", usage.calls.running.total())
    yield Gauge("hindsight_gate_model_parallel", "Background calls that may run at once.", usage.calls.most_at_once)
    for measure, text in _MEASURES.items():
        jobs = [*ModelJob, PERSON] if measure in (Measure.CALLS, Measure.SECONDS) else list(ModelJob)
        by_job = {str(job): usage.totals[job][measure] for job in jobs}
        yield Gauge(f"hindsight_gate_model_{measure}_total", text, by_job, "model_job", only_grows=True)


def _by_label(readings: Sequence[Reading]) -> dict[str, Reading]:
    return {f"{number}:{reading.signal.name}": reading for number, reading in enumerate(readings)}
