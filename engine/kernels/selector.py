"""Picks the device and the kernels that the settings and this machine call for."""

import logging
import re
import sys
from collections.abc import Callable

import torch

from common.errors import StartupError
from common.settings import EngineSettings
from engine.distributed.sharding import SINGLE_RANK, RankInfo
from engine.kernels.cpu.native import Library, Unsupported
from engine.kernels.cpu.runner import CpuKernels
from engine.kernels.interface import Kernels
from engine.kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)


def select_device(name: str, rank_info: RankInfo = SINGLE_RANK) -> torch.device:
    """The TP ranks of one machine take consecutive GPUs, starting at the named one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if not (cuda := re.fullmatch(r"cuda(?::([0-9]+))?", name)):
        raise StartupError(f"--device {name!r} is not auto, cpu, cuda or cuda:N")
    index, count = int(cuda[1] or 0), torch.cuda.device_count()
    if count > 1 or not rank_info.may_see_only_its_gpu:
        index += rank_info.local.rank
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
        # Imported late, because Triton is installed only on a machine with a GPU.
        from engine.kernels.cuda.runner import CudaGraphs, GpuKernels

        return GpuKernels(device, dtype, graphs=None if settings.enforce_eager else CudaGraphs)
    except (Unsupported, ImportError) as cause:
        if name != "auto":
            raise StartupError(f"cannot use --kernels {name}: {cause}") from None
        log.warning("running the slow reference kernels, not the tuned ones: %s", cause)
        return ReferenceKernels(device, dtype)


def call_before_compiles(callback: Callable[[], None]) -> None:
    """Triton compiles a kernel at its first launch with new constants, which can take seconds."""
    if triton := sys.modules.get("triton"):
        triton.knobs.runtime.jit_cache_hook = lambda **_: callback()
