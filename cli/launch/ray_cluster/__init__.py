"""`--launcher ray`: Ray places and restarts the servers. KV and tokens do not pass through it."""
