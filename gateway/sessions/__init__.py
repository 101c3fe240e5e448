"""Recognising which session a request belongs to, by its name or by its history."""
