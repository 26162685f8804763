"""The longest request that an empty KV pool holds."""

import functools
from bisect import bisect_right

from engine.kv_cache.groups import working_blocks

MAX_TOKENS = 2**31 - 1  # A pool that holds a sliding window's group holds it at any length.


def shared_blocks(prompt_tokens: int, block_size: int) -> int:
    """The blocks that all of a request's choices have in common, whatever their outputs."""
    return (prompt_tokens - 1) // block_size


@functools.lru_cache
def max_sequence_tokens(
    *, pool_blocks: int, block_size: int, token_budget: int, windows: tuple[int, ...]
) -> int:
    def max_held(window: int) -> int:
        """A prompt starts with the window before its cache hit, besides the blocks it works in."""
        return -(-window // block_size) + working_blocks(window, token_budget, block_size)

    def needed(blocks: int) -> int:
        return sum(min(blocks, max_held(window)) if window else blocks for window in windows)

    lengths = range(1, MAX_TOKENS // block_size)
    return bisect_right(lengths, pool_blocks, key=needed) * block_size


def max_choice_tokens(
    *, table_blocks: int, block_size: int, prompt_tokens: int, choices: int
) -> int:
    """For several choices, with `table_blocks` for each cache group, as if no window slid."""
    shared = min(table_blocks, shared_blocks(prompt_tokens, block_size))
    return (shared + (table_blocks - shared) // choices) * block_size
