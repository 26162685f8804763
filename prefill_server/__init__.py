"""The prefill role: the public API, prefill, and each request's state from start to end."""
