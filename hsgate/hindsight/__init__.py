"""Calls to Hindsight, and what the gate remembers about it."""
