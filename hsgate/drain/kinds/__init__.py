"""A file for each kind of work, which says how it is submitted, polled and verified."""
