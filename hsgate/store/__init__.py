"""The queue on disk. Each transaction is a plain function of a connection; `database.Database` runs them."""
