"""Places a request on a decode node, runs its stages there, and fails over."""
