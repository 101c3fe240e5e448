"""Runs a model that kvgate has no decoder for, with the code that transformers has for it and kvgate's attention."""
