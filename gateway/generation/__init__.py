"""From a checked request to its jobs, and from their tokens to its reply."""
