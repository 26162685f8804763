"""Picks between the UCX that pip installed, which has no RDMA, and the system's.

A process can hold only one UCX, since all builds give their parts the same names. So the system's
is tried in a child process, which runs this module.
"""

import functools
import importlib.util
import logging
import os
import subprocess
import sys
from pathlib import Path

from kv_transfer.interface import TransferError
from kv_transfer.lanes import has_lane
from kv_transfer.ucx.library import Ucx
from kvrelay._entry import server_folder

log = logging.getLogger(__name__)

SYSTEM_LIBRARY = "libucp.so.0"
TRIAL_TIMEOUT_S = 60


def rdma_cards() -> list[str]:
    return sorted(card.name for card in Path("/sys/class/infiniband").glob("*"))


def bundled_library() -> str | None:
    wheel = importlib.util.find_spec("libucx")
    return str(Path(wheel.origin).parent / "lib/libucp.so.0") if wheel and wheel.origin else None


def select_ucx(path: str | None = None, *, on_gpu: bool = False) -> Ucx:
    """`path` is `--ucx-library`, and `on_gpu` is where the KV pool will be."""
    if path or not (bundled := bundled_library()):
        return Ucx(path or SYSTEM_LIBRARY)
    if rdma_cards():
        if not (why := why_not_system_library(on_gpu)):
            return Ucx(SYSTEM_LIBRARY)
        log.warning("this machine has an RDMA card, but the system's UCX is not used: %s", why)
    try:
        return Ucx(bundled)
    except TransferError as error:
        try:
            return Ucx(SYSTEM_LIBRARY)
        except TransferError:
            raise error from None


@functools.cache
def why_not_system_library(on_gpu: bool) -> str:
    """Empty if the system's UCX can move this pool by RDMA."""
    folders = filter(None, [str(server_folder()), os.environ.get("PYTHONPATH")])
    try:
        trial = subprocess.run(
            [sys.executable, "-P", "-m", __name__, SYSTEM_LIBRARY, "cuda" if on_gpu else "cpu"],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(folders), "UCX_LOG_FILE": "stderr"},
            capture_output=True,
            text=True,
            timeout=TRIAL_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return f"it did not start within {TRIAL_TIMEOUT_S} s"
    return f"it crashed with status {trial.returncode}" if trial.returncode else trial.stdout


def _why_unfit(path: str, device: str) -> str:
    try:
        ucx = Ucx(path)
        with ucx.trial_context() as context:
            if device == "cuda" and not ucx.has_cuda(context):
                return f"UCX {ucx.version} has no CUDA"
            if not has_lane(lanes := ucx.memory_domains(context), "rdma"):
                return f"UCX {ucx.version} has no RDMA lane, only {', '.join(lanes)}"
    except TransferError as error:
        return str(error)
    return ""


if __name__ == "__main__":
    print(_why_unfit(*sys.argv[1:]), end="")
