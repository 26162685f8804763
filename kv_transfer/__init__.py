"""Moves byte ranges from one server's KV pool to another's. Model-agnostic."""
