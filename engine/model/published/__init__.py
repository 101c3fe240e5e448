"""Checkpoints that were quantized by others: compressed-tensors, AWQ, GPTQ and FP8."""
