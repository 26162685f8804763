"""API keys, the node secret and TLS."""
