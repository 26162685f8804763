"""Code that the servers and the CLI share: settings, errors, metrics, logs and gRPC set-up."""
