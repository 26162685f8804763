"""The OpenAI-compatible HTTP API: a JSON layer over the code that serves gRPC."""
