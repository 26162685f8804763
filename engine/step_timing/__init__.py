"""Measures the engine's steps, and fits the cost model to them."""
