"""What both roles share above the engine."""
