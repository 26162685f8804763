"""KV cache groups: layers that keep the same tokens, and so share a block table.

Every group takes its blocks from one pool. A block holds `depth` layers of one group, so all blocks
have the same size, and leases, transfers and eviction need not know whose they are.

Recurrent layers are grouped likewise. Their groups have no table: they keep one state of a fixed
number of blocks, however long the sequence is.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

NO_BLOCK = -1  # in a block table: behind the sliding window, or not allocated yet
RECURRENT = -1  # in place of a layer's window: it keeps a state, and no keys or values
MAX_EVEN_GROUPS = 8  # Each group adds to a step's host time, so a rare kind of layer is padded.


class Place(NamedTuple):
    """Where one of the model's layers keeps its KV, or its state."""

    group: int  # Recurrent layers' groups are numbered apart from the others.
    layer: int  # of the pool
    is_last: bool  # No later layer of the model writes this layer of the pool.


@dataclass(frozen=True)
class CacheGroups:
    """By default, one group of full attention: the pool's layers are the model's."""

    windows: tuple[int, ...] = (0,)  # each group's sliding window. Full attention is 0, and first.
    places: tuple[Place, ...] = ()  # by the model's layer. Empty if there is one group.
    state_blocks: int = 0  # of one sequence's state: the pages of each recurrent group in turn

    @classmethod
    def of(cls, layer_windows: Sequence[int], state_pages: int = 0) -> "CacheGroups":
        """Layers of one kind are dealt to its groups in turn.

        So the pool's layers fill in order, and each is pushed while later ones are computed.
        """
        counts = Counter(layer_windows)
        if len(counts) == 1:
            return cls(tuple(counts))
        depth = max(min(counts.values()), -(-len(layer_windows) // MAX_EVEN_GROUPS))
        kinds = [it for it in sorted(counts) for _ in range(0, counts[it], depth)]
        recurrent, windows = kinds.count(RECURRENT), [it for it in kinds if it != RECURRENT]
        dealt, pairs = Counter[int](), []
        for window in layer_windows:
            layer, turn = divmod(dealt[window], kinds.count(window))
            pairs.append((turn + (0 if window == RECURRENT else windows.index(window)), layer))
            dealt[window] += 1
        last = {layer: index for index, (_, layer) in enumerate(pairs)}
        places = (Place(*pair, is_last=last[pair[1]] == n) for n, pair in enumerate(pairs))
        return cls(tuple(windows), tuple(places), state_blocks=recurrent * state_pages)

    def __len__(self) -> int:
        """The groups that have a block table."""
        return len(self.windows)

    @property
    def slides(self) -> bool:
        return bool(self.windows[-1])

    @property
    def min_state_blocks(self) -> int:
        """A sequence may read one state, a snapshot or its parent's, while it writes its own."""
        return 2 * self.state_blocks

    def depth(self, model_layers: int) -> int:
        """The layers of the pool."""
        return 1 + max(it.layer for it in self.places) if self.places else model_layers

    def place(self, layer: int) -> Place:
        return self.places[layer] if self.places else Place(0, layer, is_last=True)


ONE_GROUP = CacheGroups()


def first_block(window: int, position: int, block_size: int) -> int:
    """The first block that a sequence must hold to compute the token at `position`.

    It is always a full one, if there is any, because it stands in for those before it in a batch.
    """
    return max(0, min(position + 1 - window, position - block_size)) // block_size if window else 0


def working_blocks(window: int, token_budget: int, block_size: int) -> int:
    """The most blocks of one sequence that a sliding window's group uses in one step."""
    return -(-(window + token_budget) // block_size) + 2
