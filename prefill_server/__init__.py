"""The public API, and a request's whole life."""
