"""Structured output: JSON schemas, regexes and grammars, as token masks from llguidance."""
