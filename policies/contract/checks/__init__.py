"""What makes a well-formed contract wrong."""
