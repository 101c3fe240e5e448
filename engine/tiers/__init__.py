"""KV beyond the device: a tier in host memory, and one in Redis that instances share."""
