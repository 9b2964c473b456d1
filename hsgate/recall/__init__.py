"""Recall and reflect over what is still queued, by its words and its meaning. It never uses the model server.

A recall searches an index of the queue while Hindsight works. The index and its vectors are only in memory, and are
kept up in the background.
"""
