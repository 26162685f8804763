"""Starts and stops server processes."""
