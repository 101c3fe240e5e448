"""The three ways to make a profile: measure it, fit a table, or estimate it."""
