"""The `kvrelay` command: parses settings, wires the parts and starts processes."""
