"""Structured output: JSON schemas, regexes and grammars, as token masks from llguidance.

A client's grammar can make llguidance overflow its stack, fill memory, or run for minutes, and it
holds the GIL while it consumes tokens or copies a matcher. So it runs only in child processes.
"""
