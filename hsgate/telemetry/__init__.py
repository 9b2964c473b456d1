"""Logs, metrics and traces. Memory content and credentials never reach them."""
