"""What one oversized or malformed request costs a neighbouring stream, and the servers' memory."""
