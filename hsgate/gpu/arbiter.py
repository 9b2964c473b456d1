"""Who may use the GPU. The drain asks before it starts an operation, and the model proxy before it starts a call.

People always may. Background work makes a *claim*, and waits for up to three things.

1. The busy signals must show a quiet GPU. They are the user's own rule, so only work that the user has asked for goes
   in spite of them, however long other work has waited.
2. Without the model proxy, recalls are the only sign of a chat, so work waits for them to stop. It takes turns with
   recalls that never stop. With the proxy, the gate sees the chat itself, and a recall holds nothing.
3. People's requests to the model must have stopped for `drain.quiet_seconds`. Work that is asked for, overdue or cheap
   to abort takes every gap, so it waits only long enough to tell a gap from an agent's next step. But if a person's
   model or conversation would take long to load again, work that is not asked for waits in proportion to that time.

Those rules alone would starve the work beside an agent that never rests. So overdue work has a right to a tenth of the
time. `paid_until` is the moment up to which it has had that: each second of work that is kept moves it on by ten. When
it falls far enough behind the present, a claim is granted although people are there, and its call runs to its end.
Work in a gap cannot move `paid_until` past the present, so a free night is no reason to starve the next day. Work
beside people can, so that they get their nine tenths back after a long call.

A person who waits for Hindsight lends their priority to the calls that they wait for. The model proxy runs those calls
without making a claim.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from math import inf, isfinite

from hsgate.config.settings import DrainSettings, Settings
from hsgate.gpu.activity import NEVER_BUSY, BusyHistory, BusySignals, Traffic
from hsgate.gpu.context import Cut
from hsgate.gpu.waits import Wait, WaitReason
from hsgate.hindsight.jobs import HINDSIGHTS_JOBS, ModelJob

LONGEST_KEPT_WAITING = 1800
"""Work that could have gone is overdue once people have kept it waiting for this long."""
_SHARE = 0.1
_OWED_AFTER = 100  # Seconds by which `paid_until` may fall behind. Most pauses in a chat come sooner.
_MOST_OWED = 600  # Seconds of that lag which are ever made up for.
_SHORTEST_GAP = 2  # An agent's next request follows its last within this.
_WORTHWHILE_BREAK = LONGEST_KEPT_WAITING * _SHARE  # A lull that leaves work less time does not end its starvation.
_LONG_RELOAD, _LULL_FOR_A_RELOAD = 2, 30  # Seconds, and times those seconds.
_RECALLS_TURN = 10  # Times `drain.quiet_seconds`.
_ASKED_FOR_SECONDS = 30  # Longer than Hindsight takes to start an operation, or to go from one call to the next.


def lull_for(reload_seconds: float) -> float:
    """For how long people must have been away, before work may cost them a reload of so many seconds."""
    return min(_LULL_FOR_A_RELOAD * reload_seconds, LONGEST_KEPT_WAITING) if reload_seconds >= _LONG_RELOAD else 0


@dataclass(frozen=True, slots=True)
class Claim:
    """What matters about a piece of background work when it asks for the GPU."""

    is_asked_for: bool = False
    is_overdue: bool = False
    is_cheap_to_abort: bool = False
    """Whether it would go on after an abort from where it was."""
    is_under_way: bool = False
    """Whether it is a call of an operation that has begun. A call cannot wait for a long look at the busy signals."""


class Claimant(Enum):
    DRAIN = auto()
    MODEL_PROXY = auto()


@dataclass(frozen=True, slots=True)
class DrainWork:
    """The drain's operation, as far as its model calls are concerned."""

    claim: Claim
    began: float
    seconds_left: float
    """The forecast of the work that it has yet to do, or 0 if there is none."""
    more_writes_follow: bool
    """Whether the bank will need another consolidation after the drain's next writes."""
    is_synchronous: bool


@dataclass(frozen=True, slots=True)
class GpuState:
    """The facts that decide a claim. Status asks the same questions of a copy, with later times."""

    people: Traffic = field(default_factory=Traffic)
    """People's requests to the model proxy."""
    recalls: Traffic = field(default_factory=Traffic)
    is_awaited: bool = False
    """Whether a person waits for Hindsight to call its model through the model proxy."""
    busy: BusyHistory = NEVER_BUSY
    busy_until: float = -inf
    """Until when the last busy reading holds calls that are under way."""
    started: float = -inf
    """When the gate started. It knows nothing of people before then."""
    paid_until: float = inf
    """Up to when overdue work has had its share. Infinite while no work is overdue."""
    reload_seconds: float = 0
    """How long a person would wait if background work disturbed their conversation now, as it was last measured."""
    cut: Cut | None = None
    extracts_elsewhere: bool = False
    """Whether Hindsight's extraction uses another GPU than people do, so that the drain need not wait for them."""
    aborts_are_cheap: bool = False
    """Whether extraction goes on after an abort from where it was."""

    def wait_for(self, claim: Claim, now: float, drain: DrainSettings) -> Wait | None:
        """Why work must wait, and until when if that is known. None if it may use the GPU now."""
        quiet = drain.quiet_seconds
        if not claim.is_asked_for:
            if now < (until := self.busy_until if claim.is_under_way else self.busy.not_busy_since + quiet):
                return Wait(WaitReason.BUSY, until if isfinite(until) else None)
            if now < (until := self.recalls.delays_until(now, quiet, _RECALLS_TURN * quiet)):
                return Wait(WaitReason.RECALL, until)
        if self.extracts_elsewhere and not claim.is_under_way:
            return None
        if claim.is_asked_for or claim.is_overdue or claim.is_cheap_to_abort:
            quiet = min(quiet, _SHORTEST_GAP)
        last = inf if self.people.running or self.is_awaited else self.people.last
        gap_at = last + max(quiet, 0 if claim.is_asked_for else lull_for(self.reload_seconds))
        until = min(gap_at, self.paid_until + _OWED_AFTER) if claim.is_overdue else gap_at
        reason = WaitReason.PERSON if now < last + quiet else WaitReason.RELOAD
        return Wait(reason, until if isfinite(until) else None) if now < until else None

    def lull_at(self, now: float, drain: DrainSettings, *, despite_people: bool = False) -> float:
        """When nothing that the gate can see will have used the GPU for `drain.idle_seconds`."""
        idle = drain.idle_seconds
        if not idle:
            return inf
        despite_people |= self.extracts_elsewhere
        last_person = -inf if despite_people else inf if self.people.running else self.people.last
        after_recalls = self.recalls.delays_until(now, idle, _RECALLS_TURN * drain.quiet_seconds)
        return max(max(self.started, self.busy.idle_since, last_person) + idle, after_recalls)

    def kept_waiting(self, since: float, now: float) -> float:
        """For how long people have kept work waiting that could otherwise have gone `since` then."""
        last = now if self.people.running else self.people.last
        return last - max(since, self.people.unbroken_since)


@dataclass(kw_only=True, eq=False)
class Arbiter:
    """Owns the GPU's state. The web server, the drain and the model proxy tell it what happens, and ask it."""

    now: Callable[[], float]
    settings: Callable[[], Settings]
    listeners: list[Callable[[], None]] = field(default_factory=list)
    """They are called when an answer may have changed for another reason than the passing of time."""
    drain_work: DrainWork | None = None
    awaited: Counter[ModelJob | None] = field(default_factory=Counter)
    """The people who wait for Hindsight's model calls, by their job. The calls of a reflect have none."""
    awaited_since: float = inf
    reload_seconds: dict[str, float] = field(default_factory=dict)
    """For each model server, what the last warm-up has spared a person."""
    _warm_servers: set[str] = field(default_factory=set)
    _state: GpuState = field(default_factory=lambda: GpuState(busy=BusyHistory()))
    _paid_until: float = -inf
    _overdue: set[Claimant] = field(default_factory=set)
    _asked_for_until: dict[ModelJob, float] = field(default_factory=dict)
    _call_ended_at: float = -inf
    _next_reading_at: float = -inf

    def __post_init__(self) -> None:
        self._state = replace(self._state, started=self.now())

    # Questions.

    @property
    def state(self) -> GpuState:
        settings, state = self.settings(), self._state
        return replace(
            state,
            is_awaited=bool(self.awaited and settings.model),
            busy=state.busy if settings.busy else NEVER_BUSY,
            paid_until=self._paid_until if self._overdue else inf,
            reload_seconds=max((self.reload_seconds.get(server, 0) for server in self._warm_servers), default=0),
        )

    def claim_for_call(self, job: ModelJob, waiting_since: float, *, is_cheap_to_abort: bool) -> Claim:
        """The claim of a call, whose job has had calls open since then. Hindsight's calls share the drain's claim."""
        now, work = self.now(), self.drain_work
        shared = work.claim if work and job in HINDSIGHTS_JOBS else Claim()
        went_around_the_gate = job is ModelJob.RETAIN and work is None
        return Claim(
            is_asked_for=shared.is_asked_for or went_around_the_gate or self.was_asked_for(job, now),
            is_overdue=shared.is_overdue or self._state.kept_waiting(waiting_since, now) >= LONGEST_KEPT_WAITING,
            is_cheap_to_abort=is_cheap_to_abort,
            is_under_way=True,
        )

    def was_asked_for(self, job: ModelJob, at: float) -> bool:
        return at < self._asked_for_until.get(job, -inf)

    @property
    def needs_a_reading(self) -> bool:
        """Whether the busy signals must be read before the next call starts."""
        return bool(self.settings().busy) and self.now() >= self._next_reading_at

    # What people do.

    def person_began(self) -> None:
        drain, for_a_reload = self.settings().drain, lull_for(max(self.reload_seconds.values(), default=0))
        pause = max(drain.idle_seconds or 0, drain.quiet_seconds, for_a_reload) + _WORTHWHILE_BREAK
        self._state = replace(self._state, people=self._state.people.began(self.now(), pause))

    def person_ended(self) -> None:
        self._state = replace(self._state, people=self._state.people.ended(self.now()))
        self._tell_listeners()

    def recall_began(self) -> Callable[[], None]:
        """Note a recall or a reflect. Returns the function to call when it ends."""

        def end() -> None:
            self._state = replace(self._state, recalls=self._state.recalls.ended(self.now()))

        drain = self.settings().drain
        if self.settings().model:
            return lambda: None
        pause = max(drain.idle_seconds or 0, drain.quiet_seconds)
        self._state = replace(self._state, recalls=self._state.recalls.began(self.now(), pause))
        return end

    def person_waits(self, job: ModelJob | None) -> Callable[[], None]:
        """Note that a person waits for Hindsight's calls of a job. Returns the function to call when that ends."""

        def end() -> None:
            self.awaited -= Counter([job])
            self.awaited_since = self.awaited_since if self.awaited else inf
            self._tell_listeners()

        self.awaited[job] += 1
        self.awaited_since = min(self.awaited_since, self.now())
        self._tell_listeners()
        return end

    def person_asked_for(self, jobs: Iterable[ModelJob]) -> None:
        """Note a request for background work. A call names no bank, so it counts for all calls of those jobs."""
        self._asked_for_until |= dict.fromkeys(jobs, self.now() + _ASKED_FOR_SECONDS)
        self._tell_listeners()

    # What background work does.

    def drain_does(self, work: DrainWork | None) -> None:
        before, self.drain_work = self.drain_work, work
        if work != before:
            self._tell_listeners()

    def note_overdue(self, claimant: Claimant, *, has_overdue_work: bool) -> None:
        """Note whether a claimant has overdue work. Work is owed a share only for the time in which some is."""
        if has_overdue_work and not self._overdue:
            self._paid_until = max(self._paid_until, self.now())
        self._overdue = self._overdue | {claimant} if has_overdue_work else self._overdue - {claimant}

    def work_was_kept(self, seconds: float) -> None:
        """Count seconds of background work, which have just ended and which no abort can throw away."""
        now, people = self.now(), self._state.people
        paid_until = max(self._paid_until, now - seconds - _MOST_OWED) + seconds / _SHARE
        if people.running or people.last > now - seconds:
            self._paid_until = paid_until
        else:
            self._paid_until = max(self._paid_until, min(paid_until, now))

    def call_ended(self) -> None:
        self._call_ended_at = self._next_reading_at = self.now()

    # What the busy signals and the model server show.

    def signals_were_read(self, signals: BusySignals, at: float) -> None:
        now, drain = self.now(), self.settings().drain
        self._next_reading_at = now + drain.poll_interval_seconds
        if signals.busy and at < (settled := self._call_ended_at + drain.spacing_seconds):
            self._next_reading_at = settled  # A signal may still be showing the gate's own call.
            self._state = replace(self._state, busy_until=settled)
            return
        busy_until = max(now + drain.quiet_seconds, self._next_reading_at) if signals.busy else self._state.busy_until
        self._state = replace(self._state, busy=self._state.busy.sampled(now, signals), busy_until=busy_until)

    def signals_lapsed(self) -> None:
        """Note that the busy signals will go unread for so long that their last readings no longer count."""
        self._state = replace(self._state, busy=BusyHistory())

    def note_warm(self, server: str, *, is_warm: bool, was_disturbed: bool = False) -> None:
        """Note whether a server holds a person's conversation. Work that disturbs one is charged for its reload."""
        self._warm_servers = self._warm_servers | {server} if is_warm else self._warm_servers - {server}
        if was_disturbed and (seconds := self.reload_seconds.get(server)):
            self._paid_until = max(self._paid_until, self.now() - _OWED_AFTER) + seconds / _SHARE

    def note_reload_seconds(self, server: str, seconds: float) -> None:
        """Note what a warm-up has taken."""
        self.reload_seconds[server] = seconds
        self._warm_servers.add(server)

    def note_cut(self, cut: Cut | None) -> None:
        self._state = replace(self._state, cut=cut)

    def note_extraction(self, *, is_elsewhere: bool) -> None:
        self._state = replace(self._state, extracts_elsewhere=is_elsewhere)

    def note_cost_of_aborts(self, *, are_cheap: bool) -> None:
        self._state = replace(self._state, aborts_are_cheap=are_cheap)

    def _tell_listeners(self) -> None:
        for listener in self.listeners:
            listener()
