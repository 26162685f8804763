"""Picks the device and the kernels that the settings and this machine call for."""

import logging
import re

import torch

from common.errors import StartupError
from common.settings import EngineSettings
from engine.kernels.cpu.native import Library, Unsupported
from engine.kernels.cpu.runner import CpuKernels
from engine.kernels.interface import Kernels
from engine.kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)


def select_device(name: str, local_rank: int = 0) -> torch.device:
    """A machine's ranks take neighbouring GPUs, from the named one on."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if not (cuda := re.fullmatch(r"cuda(?::([0-9]+))?", name)):
        raise StartupError(f"--device {name!r} is not auto, cpu, cuda or cuda:N")
    index, count = int(cuda[1] or 0) + local_rank, torch.cuda.device_count()
    if index >= count:
        found = f"torch {torch.__version__} finds {count} CUDA GPUs"
        raise StartupError(f"--device {name}: {found}, and this needs {index + 1}")
    return torch.device("cuda", index)


def select_kernels(
    settings: EngineSettings, device: torch.device, dtype: torch.dtype, threads: int
) -> Kernels:
    name = settings.kernels
    if name == "reference":
        return ReferenceKernels(device, dtype)
    try:
        if device.type == "cpu":
            return CpuKernels(Library(None if name == "auto" else name), dtype, threads)
        if name != "auto":
            raise Unsupported("they need --device cpu")
        from engine.kernels.cuda import (
            runner as cuda_runner,  # Triton is installed only beside a GPU.
        )

        return cuda_runner.GpuKernels(
            device, dtype, None if settings.enforce_eager else cuda_runner.CudaGraphs
        )
    except (Unsupported, ImportError) as cause:
        if name != "auto":
            raise StartupError(f"cannot use --kernels {name}: {cause}") from None
        log.warning("running the slow reference kernels, not the tuned ones: %s", cause)
        return ReferenceKernels(device, dtype)
