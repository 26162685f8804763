"""The speculation benchmark: each proposer against none, on real text."""
