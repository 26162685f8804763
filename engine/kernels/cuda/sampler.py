"""The GPU sampler. It does not synchronise, and leaves the tokens on the GPU for the next step."""

from collections.abc import Sequence

import numpy as np
import triton
from torch import Tensor

from engine.device import upload
from engine.kernels.cuda.triton import sampler as triton_sampler
from engine.plan import SampleRequest
from engine.sampling.reference import uniforms
from engine.sampling.table import ParamsTable

TILE = 8192
WARPS = 32


def sample(logits: Tensor, requests: Sequence[SampleRequest], out: Tensor) -> Tensor:
    rows, vocabulary = logits.shape
    if rows:
        table, settings = ParamsTable(requests), np.zeros((rows, 4), np.float32)
        for column, name in enumerate(("temperature", "top_k", "top_p")):
            settings[:, column] = table[name]
        random = table.rows_with("temperature")
        settings[random, 3] = uniforms([requests[row] for row in random])
        tile = min(TILE, triton.next_power_of_2(vocabulary))
        triton_sampler.sample[(rows,)](
            logits,
            upload(settings, logits.device),
            out,
            VOCABULARY=vocabulary,
            TILE=tile,
            num_warps=WARPS,
        )
    return out[:rows]
