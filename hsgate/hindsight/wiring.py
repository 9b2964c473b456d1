"""Builds the client for Hindsight, and what the gate remembers about it."""

from dataclasses import dataclass

from twisted.web.iweb import IAgent

from hsgate.core import Core, Package
from hsgate.hindsight.aliases import Aliases
from hsgate.hindsight.backoff import Backoff
from hsgate.hindsight.banks import Banks
from hsgate.hindsight.capabilities import Condition
from hsgate.hindsight.client import Hindsight
from hsgate.hindsight.http import HttpClient
from hsgate.hindsight.keys import Keys
from hsgate.hindsight.monitor import OBSERVE_EVERY_SECONDS, Monitor
from hsgate.hindsight.probe import Probe
from hsgate.tasks import Task


@dataclass(frozen=True)
class HindsightPackage(Package):
    client: Hindsight
    keys: Keys
    backoff: Backoff
    banks: Banks
    aliases: Aliases
    monitor: Monitor


def build(core: Core, agent: IAgent) -> HindsightPackage:
    http, keys, backoff = HttpClient(agent, core.clock), Keys(core.database), Backoff()
    client = Hindsight(core, http=http, keys=keys)
    banks = Banks(core, hindsight=client, keys=keys, backoff=backoff)
    aliases = Aliases(core, banks=banks)
    monitor = Monitor(core, probe=Probe(http, core.settings().hindsight_base_url), keys=keys, backoff=backoff)

    async def check() -> None:
        if await monitor.observe() is Condition.UP:
            await aliases.resolve_all()

    loaders, checking = [keys.load, aliases.load, monitor.load], Task(check, core.clock, every=OBSERVE_EVERY_SECONDS)
    return HindsightPackage(client, keys, backoff, banks, aliases, monitor, loaders=loaders, services=[checking])
