"""The GPU sampler. It does not synchronise, and leaves the tokens on the GPU for the next step."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from engine.kernels.cuda.triton import sampler as triton_sampler
from engine.plan import SampledTokens, SampleRequest
from engine.sampling.reference import uniform

TILE = 8192
WARPS = 32


def sample(logits: Tensor, requests: Sequence[SampleRequest], out: Tensor) -> SampledTokens:
    rows, vocabulary = logits.shape
    if rows:
        # Safe to drop at once: torch reuses pinned memory only after its pending copies have run.
        settings = torch.empty(rows, 4, pin_memory=logits.is_cuda)
        settings.numpy()[:] = [_settings(request) for request in requests]
        on_device = settings.to(logits.device, non_blocking=True)
        tile = min(TILE, triton.next_power_of_2(vocabulary))
        triton_sampler.sample[(rows,)](
            logits, on_device, out, VOCABULARY=vocabulary, TILE=tile, num_warps=WARPS
        )
    tokens = out[:rows].to("cpu", non_blocking=True, copy=True)
    copied = torch.cuda.current_stream().record_event() if out.is_cuda else None

    def wait() -> list[int]:
        if copied:
            copied.synchronize()
        return tokens.tolist()

    return wait


def _settings(request: SampleRequest) -> tuple[float, float, float, float]:
    sampling = request.sampling
    if not sampling.safe_temperature:
        return 0.0, 0.0, 1.0, 0.0
    return sampling.safe_temperature, sampling.top_k, sampling.top_p, uniform(request)
