"""How much model work and time the drain takes, on real Hindsight with its own defaults."""

import random
import time

from bench.common import hsgate, scratch, table
from bench.day import sentence, shapes
from testkit.bank import Bank
from testkit.processes import wait_for
from testkit.rig import OWN_DEFAULTS, Rig

SECONDS_A_CALL = 0.5


def work(rig, bank, began):
    """Prompt characters, and the seconds until the last model call ended."""
    bank.on(rig).settle(1800)
    calls = rig.calls()
    return sum(call["prompt_chars"] for call in calls), max(call["end"] for call in calls) - began


def through_the_gate(rig, folder, items):
    """From a cold start: the gate has learnt nothing."""
    with hsgate(folder, rig.url) as gate:
        bank = Bank(gate.http)
        for item in items:
            bank.retain(item).raise_for_status()
        rig.control(reset=True)
        began = time.time()
        gate.admin("flush")
        wait_for(lambda: time.sleep(0.5) or not gate.admin("tally")["flushing"], 1800)
        assert not gate.admin("tally")["writes"]
    return work(rig, bank, began)


def directly(rig, requests):
    """Each request is left to finish, as real turns are minutes apart."""
    bank, began = Bank(rig.http), time.time()
    rig.control(reset=True)
    for items in requests:
        bank.retain(*items).raise_for_status()
        while len(requests) == 1 and (
            time.sleep(1) or any(call["end"] is None or call["end"] > time.time() - 1 for call in rig.calls())
        ):
            pass  # Asking Hindsight all the time would slow it.
        bank.settle(1800)
    return work(rig, bank, began)


def burst(rig, folder, count, serial):
    chance = random.Random(count)
    notes = [{"document_id": f"Note {number}.md", "content": sentence(chance, 300)} for number in range(count)]
    rig.control(serial=serial, delay=SECONDS_A_CALL)
    (chars, seconds), (our_chars, our_seconds) = directly(rig, [notes]), through_the_gate(rig, folder, notes)
    model = "in turn" if serial else "side by side"
    return (
        count,
        model,
        f"{our_chars / chars:.3f}",
        f"{seconds:.1f}",
        f"{our_seconds:.1f}",
        f"{our_seconds / seconds:.2f}",
    )


def saving(rig, folder, items):
    (chars, _), (our_chars, _) = directly(rig, [[item] for item in items]), through_the_gate(rig, folder, items)
    return len(items), f"{chars:,}", f"{our_chars:,}", f"{chars / our_chars:.1f}"


def main():
    with Rig(env=OWN_DEFAULTS) as rig, scratch() as folder:
        folders = (folder / str(number) for number in range(99))
        table(
            "Prompt characters for each shape of traffic",
            ["Traffic", "Retains", "Direct", "Through hsgate", "Times less"],
            [(name, *saving(rig, next(folders), items)) for name, items in shapes().items()],
        )
        table(
            "A burst of notes through the gate, against one direct batch",
            ["Notes", "The model serves calls", "Prompt text, ratio", "Direct, s", "hsgate, s", "Time, ratio"],
            (burst(rig, next(folders), count, serial) for count in (24, 500) for serial in (False, True)),
        )
