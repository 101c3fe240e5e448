"""The paged-KV engine."""
