"""The queue: what it holds, how writes are parsed and merged, and its file."""
