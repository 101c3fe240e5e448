"""From contract text to decisions, with no I/O."""
