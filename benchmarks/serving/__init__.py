"""The serving benchmark: kvrelay and its peers, in turn, on the same workloads."""
