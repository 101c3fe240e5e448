"""Which tokens run in the next step, and in which blocks. No tensors and no torch."""
