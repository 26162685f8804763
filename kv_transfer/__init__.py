"""Moves byte ranges from one server's pool to another's. Knows no model."""
