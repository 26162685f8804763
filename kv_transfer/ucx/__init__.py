"""One-sided puts over UCX, through a thin ctypes layer."""
