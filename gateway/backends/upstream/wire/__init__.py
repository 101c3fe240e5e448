"""What is said to an upstream server, and what it says back."""
