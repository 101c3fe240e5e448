"""The kvgate command."""
