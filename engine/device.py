"""Copies to and from a GPU that do not make the host wait for the running step."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[Any] | list[int], device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for the GPU, so this one goes through pinned memory.

    torch reuses that memory only after the copy has run.
    """
    tensor = torch.from_numpy(np.array(values, np.int64) if isinstance(values, list) else values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def download(tensor: Tensor) -> Tensor:
    """The result may be read once an event that was recorded after this call has passed."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def record_event(device: torch.device) -> Callable[[], None]:
    """Returns a function that waits for all the work that has been launched so far."""
    if device.type != "cuda":
        return lambda: None
    wait: Callable[[], None] = torch.cuda.current_stream(device).record_event().synchronize
    return wait


def take_rows(matrix: Tensor, rows: list[int]) -> Tensor:
    """`matrix[rows]` for distinct ascending rows, without a copy if that is all of them."""
    return matrix if len(rows) == len(matrix) else matrix[upload(rows, matrix.device)]
