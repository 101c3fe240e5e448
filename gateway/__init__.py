"""The I/O around the policy."""
