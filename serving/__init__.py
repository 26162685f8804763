"""What the prefill and decode roles share above the engine."""
