"""Constrains a reply to a schema, a pattern or a grammar, through llguidance."""
