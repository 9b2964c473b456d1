"""Builds what watches the GPU: the signals, and the model proxy's record of its use."""

from dataclasses import dataclass

from twisted.web.iweb import IAgent

from hsgate.core import Core, Package
from hsgate.gpu.usage import ModelUsage
from hsgate.gpu.watch import Watch
from hsgate.hindsight.http import HttpClient


@dataclass(frozen=True)
class GpuPackage(Package):
    usage: ModelUsage
    busy_signals: Watch
    window_signals: Watch


def build(core: Core, agent: IAgent) -> GpuPackage:
    http = HttpClient(agent, core.clock)
    return GpuPackage(ModelUsage(), Watch(core, for_window=False, http=http), Watch(core, for_window=True, http=http))
