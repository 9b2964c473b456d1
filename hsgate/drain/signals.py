"""Reading busy signals from Prometheus text pages."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite

from prometheus_client.parser import text_string_to_metric_families
from twisted.internet.defer import Deferred, gatherResults

from hsgate.config.settings import Probe
from hsgate.hindsight.http import HttpClient, Unavailable

_TIMEOUT_SECONDS = 5


@dataclass(frozen=True, slots=True)
class Reading:
    probe: Probe
    value: float | None = None
    error: str | None = None

    @property
    def busy(self) -> bool:
        return self.value is not None and self.value > self.probe.above

    def summary(self) -> dict[str, object]:
        return {"metric": self.probe.metric, "value": self.value, "busy": self.busy, "error": self.error}


def reading_from(page: str, probe: Probe) -> Reading:
    """The highest matching series, since one busy card or model is enough."""
    # Only the series asked for is parsed: the pages are long, and an odd line elsewhere should not matter.
    lines = "\n".join(line for line in page.splitlines() if line.startswith(probe.metric))
    try:
        values = [
            sample.value
            for family in text_string_to_metric_families(lines)
            for sample in family.samples
            if sample.name == probe.metric
            and all(sample.labels.get(name, "") == value for name, value in probe.labels.items())
            and isfinite(sample.value)
        ]
    except (ValueError, IndexError):
        return Reading(probe, error="not in Prometheus's text format")
    return Reading(probe, max(values)) if values else Reading(probe, error="no such series on the page")


async def read_all(client: HttpClient, probes: Sequence[Probe]) -> list[Reading]:
    async def read_page(url: str) -> list[Reading]:
        asked = [probe for probe in probes if probe.url == url]
        try:
            reply = await client.request("GET", url, _TIMEOUT_SECONDS)
        except Unavailable as failure:
            return [Reading(probe, error=failure.cause) for probe in asked]
        if not reply.ok:
            return [Reading(probe, error=f"HTTP {reply.status}") for probe in asked]
        return [reading_from(reply.body.decode(errors="replace"), probe) for probe in asked]

    urls = dict.fromkeys(probe.url for probe in probes)
    pages = await gatherResults([Deferred.fromCoroutine(read_page(url)) for url in urls], consumeErrors=True)
    return [reading for page in pages for reading in page]
