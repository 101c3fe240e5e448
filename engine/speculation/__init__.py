"""Guessing a reply's next tokens, so that one step can confirm several. No tensors and no torch."""
