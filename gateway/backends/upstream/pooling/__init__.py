"""Requests to embed or rank, which is called pooling: the model reads their inputs and generates nothing.

Admission takes such a request for one prompt, as long as all its inputs together, with a reply of one token. So the
forecast of a first token is that of the whole reply, and no part of admission needs to know the difference.

A server takes inputs in the order of their arrival, and one call may hold a minute's work. So a request that others
must be able to pass is sent in slices, one after another, each as long as a step of the embedded engine would be. To
admission the server is then like that engine, and the same forecast holds.
"""
