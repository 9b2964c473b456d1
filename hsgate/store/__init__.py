"""The queue on disk. Each transaction is a plain function of a connection; `queue.Queue` runs them."""
