"""Counts this machine's GPUs, and divides them among the servers of `kvrelay up`."""

import ctypes
from dataclasses import dataclass


def count_gpus(device: str) -> int:
    """The GPUs that this --device could use. It imports torch only if there is a driver."""
    if device == "cpu":
        return 0
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    import torch

    return torch.cuda.device_count()


@dataclass(frozen=True)
class GpuShare:
    device: str  # its first GPU. Further TP ranks take the next ones.
    servers: int  # that use those GPUs, this one included


def share_gpus(device: str, *, gpus: int, servers: int, ranks: int) -> list[GpuShare]:
    """Each server gets GPUs of its own if there are enough. Otherwise they take turns.

    A --device that names one GPU puts every server there.
    """
    if device not in ("auto", "cuda") or not (groups := gpus // ranks):
        return [GpuShare(device, servers)] * servers
    turns = [server % groups for server in range(servers)]
    return [GpuShare(f"cuda:{group * ranks}", turns.count(group)) for group in turns]
