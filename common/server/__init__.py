"""The server scaffolding that both roles share: gRPC and HTTP ports, probes and HTTP errors."""
