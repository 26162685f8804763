"""Cache tiers: copies of the prefix cache's blocks in host memory, on disk or in a remote store."""
