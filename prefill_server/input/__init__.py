"""Input processing: validation, defaults, tokenization and limits."""
