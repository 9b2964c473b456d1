"""Whether the benchmarks' scripted answers give a model the same mix of work as real ones.

GGUF must be a model that can answer Hindsight, such as SmolLM2-1.7B-Instruct.
"""

from bench.common import table
from bench.model_rig import model_rig
from bench.model_shim import TOKENS_A_FACT
from testkit.llama import llama_server

NOTES = [
    "Maren moved to Lisbon in March, and now works from home for a firm that builds wind turbines.",
    "The garden's tomatoes got blight last summer, so this year they go in the greenhouse.",
    "The backup server is restarted every Friday, because its disk controller hangs after ten days.",
]


def mix(rig, server):
    rig.shim.is_real = True
    with rig.gate(server, proxy=True) as gate:
        calls = rig.through(gate, rig.used_bank(8), [{"content": note} for note in NOTES])
    for kind, scripted in TOKENS_A_FACT.items():
        own = [call for call in calls if call["kind"] == kind]
        facts, generated, evaluated = (sum(call[key] for call in own) for key in ("facts", "generated", "evaluated"))
        seconds = sum(call["end"] - call["start"] for call in own)
        yield kind, len(own), facts, f"{evaluated:,}", f"{generated / facts:.0f}", scripted, f"{seconds:.0f}"


def main():
    slow_and_small = {"HINDSIGHT_API_LLM_TIMEOUT": "3000", "HINDSIGHT_API_LLM_STRICT_SCHEMA": "true"}
    with llama_server() as server, model_rig(**slow_and_small) as rig:
        heads = ["Job", "Calls", "Facts", "Tokens evaluated", "Generated for a fact", "Scripted", "Seconds"]
        table(f"A real model's answers to {len(NOTES)} notes", heads, mix(rig, server))
