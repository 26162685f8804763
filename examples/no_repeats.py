"""A logits processor. To load it, start each server with

--logits-processor no_repeats=examples/no_repeats.py:ban_recent
"""

import torch

from kvrelay.logits import LogitsRow


def ban_recent(logits: torch.Tensor, rows: list[LogitsRow]) -> None:
    """Bans each row's last few tokens. The request's `argument` says how many."""
    for index, row in enumerate(rows):
        logits[index, row.output[-int(row.argument or 1) :]] = -torch.inf
