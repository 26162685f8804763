"""Predicts an engine's TTFT and ITL from its step costs and its load. Plain data, no torch."""
