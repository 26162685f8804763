"""The reference sampler: temperature, top-k and top-p.

A token depends only on its logits, the seed, the choice and its position. The CPU and CUDA back
ends have samplers of their own, which do not sort.
"""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from engine.plan import SampleRequest

Row = NDArray[np.float32]

_HASH = hashlib.blake2b(digest_size=8)  # A copy of it is quicker to make than a new one.
_COUNTER = struct.Struct("<qII")


def sample(logits: Tensor, requests: Sequence[SampleRequest]) -> list[int]:
    return [
        _sample_row(row, request)
        for row, request in zip(logits.cpu().numpy(), requests, strict=True)
    ]


def uniform(request: SampleRequest) -> float:
    return float(uniforms([request])[0])


def uniforms(requests: Sequence[SampleRequest]) -> NDArray[np.float64]:
    """Random numbers in [0, 1). Each is a stateless hash, so any server can resume at any token."""
    digests = []
    for request in requests:
        state = _HASH.copy()
        state.update(_COUNTER.pack(request.sampling.seed, request.choice, request.position))
        digests.append(state.digest())
    numbers: NDArray[np.float64] = (np.frombuffer(b"".join(digests), ">u8") >> 11) / 2**53
    return numbers


def _sample_row(logits: Row, request: SampleRequest) -> int:
    """Ties with the last token that top-k or top-p keeps are kept too."""
    sampling, best = request.sampling, int(logits.argmax())
    if not sampling.safe_temperature or not np.isfinite(peak := logits[best]):
        return best
    ranked, temperature = np.sort(logits)[::-1], sampling.safe_temperature

    def totals(values: Row, floor: float) -> NDArray[np.float64]:
        weights = np.exp((values.astype(np.float64) - peak) / temperature)
        return np.where(values >= floor, weights, 0).cumsum()

    floor = ranked[min(sampling.top_k or len(ranked), len(ranked)) - 1]
    if sampling.top_p < 1:
        mass = totals(ranked, floor)
        floor = ranked[mass.searchsorted(sampling.top_p * mass[-1])]
    mass = totals(logits, floor)
    return int(mass.searchsorted(uniform(request) * mass[-1], "right"))
