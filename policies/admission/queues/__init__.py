"""Who waits for a backend, and in which order."""
