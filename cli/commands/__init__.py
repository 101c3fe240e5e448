"""One module a command, found by its presence here."""
