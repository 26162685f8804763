"""`kvrelay generate` and `kvrelay chat`: asking a running server."""
