"""Routes and connections."""
