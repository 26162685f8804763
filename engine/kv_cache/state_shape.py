"""How the state of a Gated DeltaNet layer lies in the KV pool's blocks.

A state is float32, and is spread over several blocks, called its pages. It is divided among the KV
heads, each of whose share takes that head's place in every page. So TP ranks hold and exchange a
state exactly as they do KV.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class StateShape:
    """One KV head's share: a [key, value] matrix for each value head, then the convolution's.

    That is the last `conv_width - 1` inputs, oldest first, each with all of the share's channels.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def channels(self) -> int:
        """The share's query heads, key heads and value heads, one after another."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def matrix_floats(self) -> int:
        return self.value_heads * self.key_dim * self.value_dim

    @property
    def floats(self) -> int:
        return self.matrix_floats + (self.conv_width - 1) * self.channels

    def page_floats(self, head_bytes: int) -> int:
        """A page holds whole rows of the matrices."""
        return head_bytes // 4 // self.value_dim * self.value_dim

    def pages(self, head_bytes: int) -> int:
        return -(-self.floats // self.page_floats(head_bytes))
