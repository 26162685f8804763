"""A step's sampling parameters as columns, so that the host does not loop over them in Python."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from engine.plan import SampleRequest
from engine.sampling.params import PACKED


class ParamsTable:
    """`table[name]` is a field of `PACKED`, with an item for each request."""

    def __init__(self, requests: Sequence[SampleRequest]) -> None:
        self.requests = requests
        self._columns = np.frombuffer(b"".join([it.sampling.packed for it in requests]), PACKED)

    def __getitem__(self, name: str) -> NDArray[np.float64]:
        return self._columns[name]

    def rows_with(self, name: str) -> list[int]:
        rows: list[int] = self._columns[name].nonzero()[0].tolist()
        return rows
