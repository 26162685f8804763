"""Knows the decode nodes and their load, and picks one."""
