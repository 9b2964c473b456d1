"""What supervisors and Prometheus ask."""

from importlib.metadata import version

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from twisted.internet.interfaces import IReactorTime
from twisted.web.http_headers import Headers

from hsgate.core.parsing import Refusal
from hsgate.drain.loop import Drain
from hsgate.hindsight.http import Reply
from hsgate.store.database import Database
from hsgate.telemetry.metrics import Metrics
from hsgate.web.admin.endpoints import Endpoint
from hsgate.web.admin.status import Status
from hsgate.web.exchange import json_reply
from hsgate.web.site import GateRequest


def endpoints(
    database: Database, drain: Drain, status: Status, metrics: Metrics, clock: IReactorTime
) -> dict[str, Endpoint]:
    started, release = clock.seconds(), version("hsgate")

    async def health(request: GateRequest) -> Reply:
        now = clock.seconds()
        return json_reply(
            {
                "status": "ok",
                "version": release,
                "uptime_seconds": round(now - started, 3),
                "seconds_since_last_tick": round(now - drain.last_tick, 3),
            }
        )

    async def ready(request: GateRequest) -> Reply:
        if not await database.can_accept():
            raise Refusal(503, "hsgate's queue or its disk is full.", 60)
        return json_reply({"status": "ready"})

    async def scrape(request: GateRequest) -> Reply:
        return Reply(200, metrics.page(await status.snapshot()), Headers({"content-type": [CONTENT_TYPE_PLAIN_0_0_4]}))

    return {"GET /healthz": health, "GET /readyz": ready, "GET /metrics": scrape}
