"""Calls between the processes of one server."""
