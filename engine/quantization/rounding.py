"""Rounds a 16-bit matrix for --quantization, and keys and values for --kv-cache-dtype.

A prefill server and a decode node each round their own copy of the weights, and must get the same
bits on any CPU. So every sum here is of integers, whose order cannot change it.
"""

import torch
from torch import Tensor
from torch.nn import functional

from engine.quantization.weight import Format, Weight, stack_rows

GROUP_SIZE = 32
FP8_MAX = 448
# The CPU kernels sum in 16 bits, so the norms of weights and of activations share that range.
INT8_NORM = 224
CHUNK_ELEMENTS = 1 << 18  # The float32 copies of so many stay in the CPU's cache.
# The codes that a group's largest weight is tried at. Past -8 it is clipped, to suit the others.
INT4_PEAKS = (-7.0, -7.5, -8.0, -8.5)
INT4_GRID = 4096  # A group's sums of products then stay below 2^24, which float32 holds exactly.
TINY = 1e-30  # the scale of a group of zeros


def quantize(matrix: Tensor, format: Format) -> Weight:
    """Raises `ValueError` if the matrix holds a NaN or an infinity."""
    rounded = {Format.INT8: _int8, Format.INT4: _int4, Format.FP8: _fp8}[format]
    chunks = matrix.split(max(1, CHUNK_ELEMENTS // matrix.shape[1]))
    weight = stack_rows([rounded(chunk.float()) for chunk in chunks])
    if not weight.scales.isfinite().all():
        raise ValueError("it holds a NaN or an infinity")
    return weight


def round_vectors(vectors: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Codes of `dtype`, int8 or FP8, and a bfloat16 scale for each vector along the last axis."""
    limit, vectors = 127 if dtype == torch.int8 else FP8_MAX, vectors.float()
    scales = (vectors.abs().amax(-1) / limit).clamp(min=TINY).bfloat16()
    scaled = (vectors / scales.float().unsqueeze(-1)).clamp_(-limit, limit)
    return (scaled.round_() if dtype == torch.int8 else scaled).to(dtype), scales


def half_norms(codes: Tensor) -> Tensor:
    """For each group of 32 int8 codes, an integer above the L2 norms of both of its halves.

    A half takes two codes of every four, as a 16-bit sum does in the CPU kernels.
    """
    squares = codes.float().square_().unflatten(-1, (8, 4)).sum(-2)
    halves = torch.maximum(squares[..., 0] + squares[..., 1], squares[..., 2] + squares[..., 3])
    return halves.add_(0.5).sqrt_().ceil_()  # The root is never near an integer.


def _int8(rows: Tensor) -> Weight:
    """Rounds to the largest weight of each group, or more coarsely to stay within INT8_NORM."""
    groups = _grouped(rows)
    codes, scales = round_vectors(groups, torch.int8)
    # Each rounding of the codes moves a norm by at most 2, and that of the scale by at most 1.
    coarser = ((half_norms(codes) + 2) / (INT8_NORM - 3)).clamp_(min=1)
    scales = (scales * coarser).bfloat16()
    codes = (groups / scales.unsqueeze(-1)).round_().clamp_(-127, 127).to(torch.int8)
    codes = codes.flatten(1)[:, : rows.shape[1]]
    return Weight.of(Format.INT8, codes, scales, group_size=GROUP_SIZE)


def _fp8(rows: Tensor) -> Weight:
    codes, scales = round_vectors(rows, torch.float8_e4m3fn)
    return Weight.of(Format.FP8, codes, scales[:, None])


def _int4(rows: Tensor) -> Weight:
    """Tries a few roundings of each group, fits a scale to each, and keeps the closest."""
    groups = _grouped(rows)
    high, low = groups.amax(-1, keepdim=True), groups.amin(-1, keepdim=True)
    peak = torch.where(high > -low, high.clamp(min=TINY), low.clamp(max=-TINY))
    grid = (groups / peak).mul_(INT4_GRID).round_()
    best_fit = best_step = torch.zeros_like(peak)
    for code in INT4_PEAKS:
        codes = (grid * (code / INT4_GRID)).round_().clamp_(-8, 7)
        products = (codes * grid).sum(-1, keepdim=True)
        step = products / codes.square_().sum(-1, keepdim=True).clamp_(min=1)  # least squares
        better = (fit := step * products) > best_fit
        best_fit, best_step = fit.where(better, best_fit), step.where(better, best_step)
    scales = (best_step / INT4_GRID * peak).bfloat16()
    codes = (groups / scales.float()).nan_to_num_(0).round_().clamp_(-8, 7).add_(8).to(torch.uint8)
    codes = codes.flatten(1)[:, : rows.shape[1]]
    return Weight.of(Format.INT4, codes, scales.squeeze(-1), group_size=GROUP_SIZE)


def _grouped(rows: Tensor) -> Tensor:
    return functional.pad(rows, (0, -rows.shape[1] % GROUP_SIZE)).view(len(rows), -1, GROUP_SIZE)
