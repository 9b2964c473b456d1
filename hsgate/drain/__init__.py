"""Delivering queued writes to Hindsight, one operation at a time."""
