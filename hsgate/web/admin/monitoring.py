"""What supervisors and Prometheus ask."""

from dataclasses import dataclass
from importlib.metadata import version

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from twisted.web.http_headers import Headers

from hsgate.core import Component
from hsgate.drain.loop import Drain
from hsgate.errors import GateError
from hsgate.hindsight.http import Reply
from hsgate.status.gauges import gauges
from hsgate.status.snapshot import Snapshots
from hsgate.web.admin.endpoints import endpoint, json_app
from hsgate.web.exchange import json_reply
from hsgate.web.server import GateRequest

_VERSION = version("hsgate")


@dataclass(kw_only=True, eq=False)
class Monitoring(Component):
    drain: Drain
    snapshots: Snapshots

    app = json_app()

    @app.route("/healthz", methods=["GET"])
    @endpoint
    async def health(self, request: GateRequest) -> Reply:
        uptime = self.clock.seconds() - self.drain.started
        ages = {"uptime_seconds": uptime, "seconds_since_last_tick": self.drain.seconds_since_last_tick()}
        return json_reply({"status": "ok", "version": _VERSION} | {name: round(age, 3) for name, age in ages.items()})

    @app.route("/readyz", methods=["GET"])
    @endpoint
    async def ready(self, request: GateRequest) -> Reply:
        if not await self.database.can_accept():
            raise GateError(503, "hsgate's queue or its disk is full.", 60)
        return json_reply({"status": "ready"})

    @app.route("/metrics", methods=["GET"])
    @endpoint
    async def scrape(self, request: GateRequest) -> Reply:
        page = self.metrics.page(gauges(await self.snapshots.take()))
        return Reply(200, page, Headers({"content-type": [CONTENT_TYPE_PLAIN_0_0_4]}))
