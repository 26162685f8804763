"""What the host's Python costs beside a fast device, measured on steps that only wait."""
