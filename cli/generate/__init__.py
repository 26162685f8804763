"""`kvrelay generate` and `kvrelay chat`: clients of a running server."""
