"""Text to tokens and back. No torch, so the gateway uses it too."""
