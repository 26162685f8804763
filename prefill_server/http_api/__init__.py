"""What the HTTP APIs share: the route table, the handling of one call, and event streams."""
