"""The KV pool, and attention over its pages."""
