"""Reading and checking a contract file."""
