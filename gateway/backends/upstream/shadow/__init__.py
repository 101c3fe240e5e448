"""What the gateway infers about the inside of a server that it cannot look into."""
