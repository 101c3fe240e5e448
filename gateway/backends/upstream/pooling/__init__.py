"""Upstreams that embed or rank, which is called pooling: they read their inputs and generate nothing.

Admission takes such a request for one prompt, as long as all its inputs together, with a reply of one token. So the
forecast of a first token is that of the whole reply, and no part of admission needs to know the difference.
"""
