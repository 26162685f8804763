"""The tuned families, which llama.py runs. Each file says how a family differs from Llama."""
