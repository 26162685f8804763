"""Output processing: detokenization, stop strings, beam search and response messages."""
