"""Recall and reflect over what is still queued, by its words, its meaning and its time. No model server is used.

A recall takes this path, while Hindsight works on the same request:

    answers      asks Hindsight, starts the search, and holds it to its deadline
    indexer      brings the bank's index up to date, in a thread
    search       finds the turns that bear on the `query`, by its words and by its meaning
    follow_ups   adds what was said about them later
    passages     joins the best turns into passages, within the budget of tokens
    ranking      places the passages among Hindsight's results

The index is only in memory. `transcripts` reads a write's text as turns, `bank_index` follows the queue, and
`turn_index` holds the turns.
"""
