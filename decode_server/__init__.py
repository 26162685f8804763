"""The stage stream and its leases."""
