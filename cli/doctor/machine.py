"""Local checks: the device, the kernels, UCX and resource limits."""

import resource
import shutil
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Literal

import torch

from cli.doctor.finding import Finding
from common.errors import StartupError
from common.machine import free_memory_bytes, usable_cores
from common.settings import EngineSettings, ServerSettings
from engine.kernels.selector import select_device, select_kernels
from engine.kv_cache.storage import KVShape, KVStorage
from kv_transfer.interface import TransferError
from kv_transfer.lanes import has_lane
from kv_transfer.ucx.context import NEEDS_GPUDIRECT, AddressKind, Context
from kv_transfer.ucx.library import Ucx
from kv_transfer.ucx.selector import rdma_cards, select_ucx, why_not_system_library

MIN_SHARED_BYTES = 256 << 20
RDMA_BUILD = "give --ucx-library the libucp.so.0 of conda-forge's ucx or of the card's vendor"


def examine(engine: EngineSettings, server: ServerSettings) -> Iterator[Finding]:
    device = yield from _compute(engine)
    yield from _ucx(server, device)
    yield from _limits()


def _compute(settings: EngineSettings) -> Generator[Finding, None, torch.device]:
    """Returns the device that the other checks should use."""
    try:
        device = select_device(settings.device)
        kernels = select_kernels(settings, device, torch.bfloat16, threads=1).name
    except StartupError as error:
        yield Finding("FAIL", "device", str(error), "change --device or --kernels")
        return torch.device("cpu")
    text = f"{usable_cores()} cores, {free_memory_bytes() / 1e9:.1f} GB free"
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        text = f"{torch.cuda.get_device_name(device)}, {free / 1e9:.0f} GB free"
    if device.type == "cpu" and settings.device == "auto" and Path("/dev/nvidiactl").exists():
        remedy = "install a CUDA build of torch that the driver supports"
        yield Finding("warn", "device", f"cpu ({text}), though there is an NVIDIA driver", remedy)
    else:
        yield Finding("ok", "device", f"{device} ({text}), torch {torch.__version__}")
    if kernels == "reference" and settings.kernels == "auto":
        remedy = "install triton for a GPU; for a CPU with AVX2, reinstall with a C compiler"
        yield Finding("warn", "kernels", "only the slow reference kernels run", remedy)
    else:
        yield Finding("ok", "kernels", kernels)
    return device


def _ucx(settings: ServerSettings, device: torch.device) -> Iterator[Finding]:
    cards, wanted, on_gpu = rdma_cards(), settings.require_lane, device.type == "cuda"
    yield Finding("ok", "RDMA devices", ", ".join(cards) or "none")
    try:
        ucx = select_ucx(settings.ucx_library, on_gpu=on_gpu)
        lanes = ucx.lanes()
    except TransferError as error:
        needed = settings.transport == "ucx" or settings.ucx_library or wanted
        remedy = "install UCX, or correct --ucx-library or UCX_TLS; else KV moves over gRPC, slowly"
        yield Finding("FAIL" if needed else "warn", "UCX", str(error), remedy)
        return
    yield Finding("ok", "UCX", f"{ucx.version}, from {ucx.path}")
    if cards and not settings.ucx_library and (why := why_not_system_library(on_gpu)):
        yield Finding("warn", "the system's UCX", why, RDMA_BUILD)
    text = ", ".join(lanes)
    if wanted and not has_lane(lanes, wanted):
        remedy = RDMA_BUILD if cards else "give this machine or container the device"
        yield Finding("FAIL", "lanes", f"{text}; no {wanted}", f"{remedy}, and check UCX_TLS")
    elif cards and not has_lane(lanes, "rdma"):
        yield Finding("warn", "lanes", f"{text}; none uses the RDMA devices", RDMA_BUILD)
    else:
        yield Finding("ok", "lanes", text)
    if not wanted or has_lane(lanes, wanted):
        yield _registration(ucx, settings=settings, device=device)


def _registration(ucx: Ucx, *, settings: ServerSettings, device: torch.device) -> Finding:
    """Registers a small pool, as a server would its own."""
    shape = KVShape(layers=1, kv_heads=1, head_dim=64, block_size=16, dtype=torch.float32)
    pool, wanted = KVStorage(shape, 1, device), settings.require_lane
    try:
        context = Context(ucx, pool, address_kind=AddressKind(), required_lane=wanted)
    except TransferError as error:
        level: Literal["FAIL", "warn"] = "FAIL" if settings.transport == "ucx" or wanted else "warn"
        return Finding(level, "registration", str(error), "correct that, or move KV over gRPC")
    context.close()
    if context.region.emulated:
        text = "the RDMA devices cannot reach the pool, so puts are copied through the host"
        return Finding("warn", "registration", text, NEEDS_GPUDIRECT)
    return Finding("ok", "registration", f"UCX takes a pool on {device}")


def _limits() -> Iterator[Finding]:
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    text = "unlimited" if locked == resource.RLIM_INFINITY else f"{locked / 2**20:.0f} MiB"
    if rdma_cards() and locked != resource.RLIM_INFINITY:
        remedy = (
            "RDMA pins the whole KV pool: run `ulimit -l unlimited`, or run as root with IPC_LOCK"
        )
        yield Finding("warn", "locked memory", text, remedy)
    else:
        yield Finding("ok", "locked memory", text + " (only RDMA needs it)" * (not rdma_cards()))
    if Path("/dev/shm").is_dir():
        free = shutil.disk_usage("/dev/shm").free
        text = f"{free / 2**20:,.0f} MiB free"
        if free < MIN_SHARED_BYTES:
            remedy = "UCX's shared-memory lanes need more: --shm-size=1g, or an emptyDir in memory"
            yield Finding("warn", "/dev/shm", text, remedy)
        else:
            yield Finding("ok", "/dev/shm", text)
