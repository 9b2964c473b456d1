"""`twistd hsgate`."""

import gc
from typing import ClassVar

from twisted.application.service import Service
from twisted.python import usage

_ALLOCATIONS_PER_COLLECTION = 10_000  # Python's 700 is a few requests' worth, and costs a tenth of their time.


class Options(usage.Options):
    optParameters: ClassVar = [["config", "c", None, "The YAML file. [default: $HINDSIGHT_GATE_CONFIG, or none]"]]

    def postOptions(self) -> None:
        # The queue has a lock of its own. In the foreground, a pid file only makes read-only folders
        # fail and a container's PID 1 refuse to restart.
        if self.parent is not None and self.parent.get("nodaemon") and self.parent.get("pidfile") == "twistd.pid":
            self.parent["pidfile"] = ""


def makeService(options: Options) -> Service:
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    from hsgate.world import make_service  # Only now, since importing allocates the most.

    service = make_service(options["config"])
    gc.freeze()  # Full collections would otherwise go through all that has been imported.
    return service
