"""The engine as a process: its loop, its link to its parent, and its share of the host."""
