"""What the folders above share: settings, errors, metrics, logs and gRPC set-up."""
