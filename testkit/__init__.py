"""Real Hindsight, a stand-in model and gate processes on loopback, for the tests and the benchmarks."""
