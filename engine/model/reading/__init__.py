"""The parts of a checkpoint that differ most among families."""
