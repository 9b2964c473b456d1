"""Mending what a restart of the gate does to a consolidation.

While the proxy is down, Hindsight cannot reach its model. A consolidation then marks its facts as failed, and would
never try them again. So after each start, the gate asks Hindsight to do that, once for each bank.
"""

from contextlib import suppress
from dataclasses import dataclass, field

from hsgate.hindsight.client import Hindsight, KeyRefused
from hsgate.hindsight.keys import Keys
from hsgate.queue.model import Caller
from hsgate.telemetry import logs


@dataclass(frozen=True, kw_only=True)
class Recovery:
    hindsight: Hindsight
    keys: Keys
    _callers_done: set[str] = field(default_factory=set)
    _banks_done: set[tuple[str, str]] = field(default_factory=set)
    """The banks that have been recovered, by id and time of creation, which tells tenants apart."""

    async def run(self) -> None:
        """Recover each caller's banks once. Where Hindsight needs a key, that waits for the caller's first request."""
        for caller in self.keys.callers():
            if caller.id not in self._callers_done:
                with suppress(KeyRefused):
                    await self._recover_banks_of(caller)
                self._callers_done.add(caller.id)

    async def _recover_banks_of(self, caller: Caller) -> None:
        for bank in await self.hindsight.list_banks(caller):
            identity = (name := bank["bank_id"], bank["created_at"])
            if identity not in self._banks_done and (facts := await self.hindsight.recover_failed_facts(caller, name)):
                await self.hindsight.consolidate(caller, name)
                logs.info("consolidation_recovered", bank=name, facts=facts)
            self._banks_done.add(identity)
