"""The chat of `bench/model.py`, on each other server that the environment names. `testkit/model_servers.py` lists them.

The quiet time is cut to 2 s. With its default, no call would start between two turns, so no harm could be seen.
"""

from bench.common import table
from bench.model import HEADS, measure
from bench.model_rig import model_rig
from testkit import model_servers


def chat_on_each(rig):
    for name, make in model_servers.available().items():
        for turns, proxy in ((8, True), (2, False)) if name != "llama.cpp-plain" else ():
            # vLLM refuses a longer context than the small model has.
            with make(context=8192 if name == "vllm" else 16384) as server:
                row = measure(rig, server.url, turns, proxy=proxy, drain={"quiet_seconds": 2})
            yield name, "The proxy" if proxy else "The queue alone", *row


def main():
    with model_rig() as rig:
        table("A person's chat while the queue drains, ÷ idle", ["Server", "Through", *HEADS], chat_on_each(rig))
