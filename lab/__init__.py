"""The real policy and scheduler on a virtual clock."""
