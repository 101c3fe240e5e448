"""What an operator got wrong, as opposed to a caller."""


class StartError(RuntimeError):
    """The gateway cannot serve this contract here. The message says why, and holds no secret."""
