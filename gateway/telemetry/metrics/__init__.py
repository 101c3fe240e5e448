"""The metrics, and the bounds on their series."""
