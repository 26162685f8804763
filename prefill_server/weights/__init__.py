"""Weight updates and sleep, over a prefill server, its API workers and its decode nodes."""
