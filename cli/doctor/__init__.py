"""`kvrelay doctor`: what this machine offers, and whether its decode nodes can be used."""
