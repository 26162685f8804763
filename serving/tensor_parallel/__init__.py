"""A server's other TP ranks: how they connect to rank 0, and how each moves its own heads' KV."""
