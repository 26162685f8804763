"""How many KV blocks fit in the memory that the model leaves."""

import torch

from common.errors import StartupError
from common.machine import free_memory_bytes
from common.settings import EngineSettings


def num_blocks_that_fit(
    settings: EngineSettings,
    *,
    block_bytes: int,
    extra_bytes: int,
    device: torch.device,
    local_ranks: int,
) -> int:
    """Returns --kv-blocks if that is set and fits. On a GPU, call it after the profile run.

    The pool has `extra_bytes` besides.
    """
    if device.type == "cuda":
        # torch keeps the profile run's memory reserved, so `free` already excludes activations.
        free, total = torch.cuda.mem_get_info(device)
        share = settings.gpu_memory_utilization * total - torch.cuda.memory_reserved(device)
        budget = min(share, 0.95 * free)
    else:
        free = free_memory_bytes() // local_ranks
        budget = settings.cpu_memory_utilization * free
    if settings.kv_blocks:
        if (needed := settings.kv_blocks * block_bytes + extra_bytes) > free:
            raise StartupError(
                f"--kv-blocks {settings.kv_blocks} needs {needed / 1e6:,.0f} MB, "
                f"but {device} has {free / 1e6:,.0f} MB free"
            )
        return settings.kv_blocks
    if (budget := budget - extra_bytes) < block_bytes:
        flag = f"--{'gpu' if device.type == 'cuda' else 'cpu'}-memory-utilization"
        raise StartupError(f"no memory is left on {device} for a KV pool: raise {flag}")
    return int(budget // block_bytes)
