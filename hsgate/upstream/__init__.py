"""Everything that the gate asks of other programs."""
