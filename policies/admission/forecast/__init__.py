"""What a backend holds, what is coming, and what that means for one more request."""
