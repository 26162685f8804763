"""The OpenAI routes: JSON in and out, around the calls that gRPC makes."""
