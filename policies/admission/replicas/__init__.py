"""The servers behind one backend's name, and which of them takes a request."""
