"""Discovers the decode nodes, tracks their load, and picks one for each request."""
