"""Weight updates and sleep, as both roles do them."""
