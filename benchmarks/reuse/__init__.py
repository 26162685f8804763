"""What KV from decode nodes and cache tiers saves, and what the tiers cost."""
