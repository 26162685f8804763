"""Model architectures, each written once against the kernel interface."""
