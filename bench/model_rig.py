"""Real Hindsight with the advised timeout, whose calls the shim sends to a model server or to a gate's proxy."""

import random
import time
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

from wordfreq import top_n_list

from bench.common import hsgate, scratch
from bench.model_shim import shim
from testkit.bank import Bank
from testkit.processes import free_port, wait_for
from testkit.rig import OWN_DEFAULTS, Rig

_WORDS = [word for word in top_n_list("en", 3000) if word.isalpha()]
_LONGEST = 4 * 3600


def text(chance, words):
    return " ".join(chance.choices(_WORDS, k=words)).capitalize() + "."


@dataclass
class ModelRig:
    hindsight: Rig
    shim: object
    folders: object

    @contextmanager
    def gate(self, server, *, proxy, **settings):
        """Its `chat_url` is where people reach the model, and its `memory_url` where Hindsight does."""
        address = f"127.0.0.1:{free_port()}"
        settings |= {"model": {"base_url": server, "listen": address}} if proxy else {}
        with hsgate(next(self.folders), self.hindsight.url, embedding_model="none", **settings) as gate:
            gate.chat_url = f"http://{address}" if proxy else server
            gate.memory_url = f"{gate.chat_url}/hindsight" if proxy else server
            yield gate

    def used_bank(self, facts=52):
        """A bank that has so many facts, each with its observation."""
        bank, chance, self.shim.url = Bank(self.hindsight.http), random.Random(0), None
        for first in range(0, facts, 13):  # Hindsight has been seen to hang on one batch of them all.
            numbers = range(first, min(first + 13, facts))
            bank.retain(*({"content": text(chance, 30), "document_id": f"old-{n}"} for n in numbers))
            bank.settle(600)
        assert bank.call("GET", "/memories/list?type=observation").json()["total"] == facts
        return bank

    def settle(self, bank):
        wait_for(lambda: time.sleep(0.5) or not self.shim.running, _LONGEST)  # Asking Hindsight would slow it.
        bank.on(self.hindsight).settle(_LONGEST)

    def directly(self, server, bank, items):
        """Each is left to finish, as real turns are minutes apart. Returns the model's calls."""
        self.shim.url, self.shim.calls = server, []
        for item in items:
            bank.retain(item).raise_for_status()
            self.settle(bank)
        return self.shim.calls

    def through(self, gate, bank, items):
        self.shim.url, self.shim.calls = gate.memory_url, []
        for item in items:
            bank.on(gate).retain(item).raise_for_status()
        gate.admin("flush")
        wait_for(lambda: time.sleep(1) or not gate.admin("tally")["flushing"], _LONGEST)
        self.settle(bank)
        assert not gate.admin("tally")["writes"]
        assert not bank.call("GET", "/memories/list?consolidation_state=pending").json()["total"]
        return self.shim.calls


@contextmanager
def model_rig(**env):
    with shim() as between, scratch() as folder:
        line = {"HINDSIGHT_API_LLM_BASE_URL": f"{between.address}/v1", "HINDSIGHT_API_LLM_MAX_RETRIES": "3"}
        line["HINDSIGHT_API_LLM_TIMEOUT"] = "1800"
        with Rig(env=OWN_DEFAULTS | line | env) as hindsight:
            yield ModelRig(hindsight, between, (folder / str(number) for number in count()))
