"""`kvgate init --upstream`: what a running server is, and a first contract for it."""
