"""Builds what watches the GPU: the arbiter, the signals, and the model proxy's counts."""

from dataclasses import dataclass

from twisted.web.iweb import IAgent

from hsgate.core import Core, Package
from hsgate.gpu.arbiter import Arbiter
from hsgate.gpu.usage import ModelUsage
from hsgate.gpu.watch import SignalWatch
from hsgate.hindsight.http import HttpClient


@dataclass(frozen=True)
class GpuPackage(Package):
    arbiter: Arbiter
    usage: ModelUsage
    busy_signals: SignalWatch
    window_signals: SignalWatch


def build(core: Core, agent: IAgent) -> GpuPackage:
    http = HttpClient(agent, core.clock)
    busy, windows = SignalWatch(core, for_window=False, http=http), SignalWatch(core, for_window=True, http=http)
    return GpuPackage(Arbiter(now=core.clock.seconds, settings=core.settings), ModelUsage(), busy, windows)
