"""`kvrelay serve`: `up`, under vLLM's spelling."""
