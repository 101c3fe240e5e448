"""Where admitted requests run."""
