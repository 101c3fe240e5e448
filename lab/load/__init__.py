"""Plays traffic against a live OpenAI-compatible server, and judges the replies by a contract."""


class BenchError(Exception):
    """The server cannot be measured. The text says why, and holds no key."""
