"""Whether the benchmarks' scripted answers give a model the same mix of work as real ones.

GGUF must be a model that can answer Hindsight, such as SmolLM2-1.7B-Instruct. At Q4_0, that generated 174 tokens a fact
in extraction and 154 in consolidation, against the scripted 195 and 170. One of its three consolidations ran on to the
limit of 600 tokens, and is not counted.
"""

from statistics import mean

from bench.common import table
from bench.model_rig import model_rig
from bench.model_shim import TOKENS_A_FACT
from testkit.model_servers import llama_server

NOTES = [
    "Maren moved to Lisbon in March, and now works from home for a firm that builds wind turbines.",
    "The garden's tomatoes got blight last summer, so this year they go in the greenhouse.",
    "The backup server is restarted every Friday, because its disk controller hangs after ten days.",
]


def mix(rig, server):
    rig.shim.is_real = True
    calls = rig.directly(server, rig.used_bank(8), [{"content": note} for note in NOTES])
    for kind, scripted in TOKENS_A_FACT.items():
        own = [call for call in calls if call["kind"] == kind]
        whole = [call for call in own if call["facts"]]
        facts, generated = (sum(call[key] for call in whole) for key in ("facts", "generated"))
        prompt = mean(call["prompt_tokens"] for call in own)
        yield kind, f"{len(whole)} of {len(own)}", f"{prompt:,.0f}", facts, f"{generated / (facts or 1):.0f}", scripted


def main():
    slow_and_small = {"HINDSIGHT_API_LLM_TIMEOUT": "3000", "HINDSIGHT_API_LLM_STRICT_SCHEMA": "true"}
    with llama_server() as server, model_rig(**slow_and_small) as rig:
        heads = ["Job", "Whole answers", "Tokens in a prompt", "Facts", "Generated for a fact", "Scripted"]
        table(f"A real model's answers to {len(NOTES)} notes", heads, mix(rig, server.url))
