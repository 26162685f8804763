"""Loads another checkpoint into a running model, and frees a sleeping one's memory."""
