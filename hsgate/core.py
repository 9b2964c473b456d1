"""What all packages share, and what each hands back to the wiring in `app.py`."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from twisted.application.service import Service

from hsgate.clock import Clock
from hsgate.config.settings import Settings
from hsgate.locks import Offload
from hsgate.queue.database import Database
from hsgate.telemetry.metrics import Metrics
from hsgate.telemetry.tracing import Tracer


@dataclass(frozen=True)
class Core:
    clock: Clock
    settings: Callable[[], Settings]
    """Gives the present settings, which a reload replaces."""
    database: Database
    metrics: Metrics
    tracer: Tracer
    offload: Offload
    new_id: Callable[[], str]


@dataclass(eq=False)
class Component:
    """A part of the gate that has the core's members as its own. Its other collaborators are its fields."""

    core: Core

    def __post_init__(self) -> None:
        core = self.core
        self.clock, self.settings, self.database = core.clock, core.settings, core.database
        self.metrics, self.tracer, self.offload, self.new_id = core.metrics, core.tracer, core.offload, core.new_id


@dataclass(frozen=True, kw_only=True)
class Package:
    """What a package's `build` returns. Each subclass adds the parts that later packages may use."""

    loaders: Sequence[Callable[[], Awaitable[None]]] = ()
    """The steps that read back what the last run left, in order."""
    services: Sequence[Service] = ()
