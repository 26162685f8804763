"""The GPU path on random weights at Llama-8B's shapes. `make gpu-check` runs it, offline."""
