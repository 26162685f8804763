"""Finds a prompt's KV on decode nodes and in cache tiers, and loads it instead of computing it."""
