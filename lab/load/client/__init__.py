"""The side of a run that talks to the server."""
