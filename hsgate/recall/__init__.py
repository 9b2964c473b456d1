"""Recall and reflect over what is still queued. It matches words, and needs no model."""
