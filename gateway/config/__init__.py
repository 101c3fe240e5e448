"""The contract in force: its file, its secrets and what it compiles to."""
