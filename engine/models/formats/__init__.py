"""Readers of quantised checkpoints, one for each format. `detect.py` chooses among them."""
