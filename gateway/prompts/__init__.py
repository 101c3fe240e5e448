"""What a request asks for, made ready for a backend: its tokens, its shortened forms and its grammar."""
