"""What the commands can find out from Hindsight itself."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlsplit

from hsgate.cli.advice import Findings
from hsgate.hindsight.bank_settings import BankSettings
from hsgate.hindsight.capabilities import Capabilities, Condition
from hsgate.hindsight.client import path_of
from hsgate.hindsight.http import VIA, Reply, Unavailable
from hsgate.hindsight.probe import Probe, start_time_in

_MOST_BANKS = 20
_PROOF_SECONDS = 300  # The model may have to load, and then evaluate Hindsight's instructions.
_SHORT_EXTRACTION = b'{"content": "Alice keeps bees.", "retain_extraction_mode": "concise"}'


async def find(probe: Probe, key: str) -> Findings:
    seen = await probe.observe()
    if seen.condition is Condition.NOT_HINDSIGHT:
        return Findings(condition=seen.condition, cause=seen.cause, found_at=await _shorter_address(probe))
    version = json.loads(seen.version or b"{}")
    found = Findings(
        condition=seen.condition,
        cause=seen.cause,
        version=version.get("api_version"),
        supported=Capabilities.of(version).supported,
        has_worker=Capabilities.of(version).has_worker,
    )
    if seen.condition is not Condition.UP:
        return found
    try:
        metrics = (await probe.get("/metrics")).body
        providers = {name.decode() for name in re.findall(rb'[{,]provider="([\w-]+)"', metrics)}
        found = replace(found, shows_restarts=start_time_in(metrics) is not None, providers=providers)
        return await _with_banks(found, probe, key)
    except Unavailable:
        return replace(found, condition=Condition.UNHEALTHY)


async def have_it_extract(probe: Probe, key: str, bank: str) -> Reply | Unavailable:
    """Have Hindsight make one real extraction, which stores nothing. Returns its reply, or why there is none."""
    headers = [*headers_for(key), ("via", VIA), ("content-type", "application/json")]
    url = probe.url + path_of(bank, "memories", "dry-run-extract")
    try:
        return await probe.http.request("POST", url, _PROOF_SECONDS, headers, _SHORT_EXTRACTION)
    except Unavailable as failure:
        return failure


def headers_for(key: str) -> list[tuple[str, str]]:
    return [("authorization", f"Bearer {key}")] if key else []


async def _with_banks(found: Findings, probe: Probe, key: str) -> Findings:
    listing = await probe.get("/v1/default/banks", headers_for(key))
    banks, consolidating = [each["bank_id"] for each in listing.json().get("banks", ())][:_MOST_BANKS], {}
    for bank in banks:
        settings = BankSettings.of((await probe.get(path_of(bank, "config"), headers_for(key))).json())
        if settings.keeps_observations and settings.consolidates_by_itself is not None:
            consolidating[bank] = settings.consolidates_by_itself
    return replace(found, needs_key=listing.refuses_key, banks=banks, consolidating=consolidating)


async def _shorter_address(probe: Probe) -> str | None:
    while urlsplit(probe.url).path:
        probe = replace(probe, url=probe.url.rpartition("/")[0])
        with suppress(Unavailable):
            if (await probe.identify()).condition is Condition.UP:
                return probe.url
    return None
