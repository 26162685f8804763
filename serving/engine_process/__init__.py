"""The engine in a process of its own, where no client's work competes for its GIL."""
