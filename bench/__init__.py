"""Benchmarks. Each compares its contestants within one run, on loopback."""
