"""Every decision the gate makes, as pure functions: no I/O, no clock, no Twisted, no SQLite."""
