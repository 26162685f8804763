"""Weights in the layouts that csrc/matmul.h and csrc/quantized.h describe."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.kernels.cpu import native
from engine.kernels.interface import AnyWeight
from engine.quantization.rounding import CHUNK_ELEMENTS, INT8_NORM, half_norms
from engine.quantization.weight import Format, Weight

CHUNK_BYTES = 1 << 20  # A matrix is packed in pieces that fit the CPU's cache, with no whole copy.


@dataclass(frozen=True, eq=False, kw_only=True)
class Matrix:
    panels: Tensor
    bias: Tensor | None
    inputs: int
    outputs: int
    gated: bool
    quantized: native.Quantized | None = None
    parts: tuple[Tensor | None, ...] = ()  # keeps alive what `quantized` points to
    prepared_bytes: int = 0  # of an input row, in the form that a quantised matrix multiplies

    @property
    def address(self) -> int:
        return ctypes.addressof(self.quantized) if self.quantized else self.panels.data_ptr()

    def weights(self) -> dict[str, object]:
        """What a checkpoint decides. That includes the kernel's format: see `needs_wide_sums`."""
        if not self.quantized:
            return {"panels": self.panels, "bias": self.bias}
        offset = native.Quantized.format.offset
        return {
            "parts": self.parts,
            "bias": self.bias,
            "format": torch.frombuffer(self.quantized, dtype=torch.int32, count=1, offset=offset),
            "sizes": (self.quantized.group_size, self.quantized.scale_dtype, self.prepared_bytes),
        }


class Stack:
    """The experts' matrices, and the tables of their addresses that the C kernels read."""

    def __init__(self, matrices: list[Matrix]) -> None:
        self.matrices = matrices
        self._table = torch.tensor([matrix.address for matrix in matrices])
        self.address = self._table.data_ptr()
        biases = [it.bias.data_ptr() for it in matrices if it.bias is not None]
        self.bias = torch.tensor(biases) if biases else None
        self.outputs = matrices[0].outputs
        self.prepared_bytes = max(matrix.prepared_bytes for matrix in matrices)

    def weights(self) -> list[Matrix]:
        return self.matrices


@dataclass(frozen=True)
class Packer:
    lanes: int
    dtype: torch.dtype
    empty: Callable[[int], Tensor]  # allocates so many bytes, which the matrix will hold

    def pack(self, weight: AnyWeight, bias: Tensor | None = None, gated: bool = False) -> Matrix:
        rows = self._panel_rows(len(weight), gated)
        outputs = len(weight) // (1 + gated)
        if bias is not None:
            bias = self._keep(bias.to(self.dtype).float()[rows])
        if isinstance(weight, Tensor):
            panels, inputs = self._panels(weight, rows), weight.shape[1]
            return Matrix(panels=panels, bias=bias, inputs=inputs, outputs=outputs, gated=gated)

        def by_group(part: Tensor) -> Tensor:
            return self._keep(part[rows].permute(0, 3, 1, 2))

        parts = {
            "codes": (codes := self._codes(weight, rows)),
            "scales": by_group(weight.scales),
            "zeros": None if weight.zeros is None else by_group(weight.zeros),
            "row_scales": None if weight.row_scales is None else weight.row_scales[rows],
            "order": None if weight.order is None else self._keep(weight.order),
        }
        quantized = native.Quantized(
            **{name: it.data_ptr() for name, it in parts.items() if it is not None},
            format=native.ANY_INT8
            if needs_wide_sums(weight)
            else native.FORMAT_CODES[weight.format],
            scale_dtype=native.DTYPE_CODES[weight.scales.dtype],
            columns=weight.columns,
            group_size=weight.group_size,
        )
        return Matrix(
            panels=codes,
            bias=bias,
            inputs=weight.inputs,
            outputs=outputs,
            gated=gated,
            quantized=quantized,
            parts=tuple(parts.values()),
            prepared_bytes=_prepared_bytes(weight),
        )

    def _panel_rows(self, rows: int, gated: bool) -> Tensor:
        """The matrix's row for each [panel, vector, lane]. Padding repeats the last output."""
        parts = 1 + gated
        outputs, columns = rows // parts, 2 * self.lanes // parts  # for each of gate and up
        padded = torch.arange(outputs + -outputs % (native.ITEM_PANELS * columns))
        first = padded.clamp(max=outputs - 1).view(-1, 1, columns)
        return (first + outputs * torch.arange(parts)[:, None]).view(-1, 2, self.lanes)

    def _panels(self, weight: Tensor, rows: Tensor) -> Tensor:
        """[panel, input, vector, lane]. In bfloat16, a lane's two vectors lie side by side."""
        rows, inputs = rows.mT if self.dtype == torch.bfloat16 else rows, weight.shape[1]
        out = self.empty(rows.numel() * inputs * self.dtype.itemsize).view(self.dtype)
        out = out.view(len(rows), inputs, -1)
        step = max(1, CHUNK_BYTES // out[0].nbytes)
        for target, some in zip(out.split(step), rows.split(step), strict=True):
            target.copy_(weight.index_select(0, some.flatten()).view(len(some), -1, inputs).mT)
        return out.view(len(rows), inputs, *rows.shape[1:])

    def _codes(self, weight: Weight, rows: Tensor) -> Tensor:
        out = self.empty(rows.numel() * weight.data.shape[1]).view(len(rows), -1)
        step = max(1, CHUNK_BYTES // out.shape[1])
        for target, some in zip(out.split(step), rows.split(step), strict=True):
            codes = weight.rows(some.flatten()).codes().view(*some.shape, -1)
            if weight.format is Format.INT8:
                codes = (codes ^ 128).view(torch.int32)  # four inputs to an item
            elif weight.format is not Format.FP8:
                codes = (codes[:, :1] | codes[:, 1:] << 4).view(torch.int32)
            codes = codes.permute(0, 3, 1, 2)
            target.view(codes.dtype).view(codes.shape).copy_(codes)
        return out

    def _keep(self, tensor: Tensor) -> Tensor:
        return self.empty(tensor.nbytes).view(tensor.dtype).view(tensor.shape).copy_(tensor)


def needs_wide_sums(weight: Weight) -> bool:
    """Whether these are int8 weights whose norms are too large for sums of 16 bits."""
    if weight.format is not Format.INT8:
        return False
    groups = weight.data.reshape(-1, native.MAX_BLOCK).view(torch.int8)
    pieces = groups.split(CHUNK_ELEMENTS // native.MAX_BLOCK)
    return any(half_norms(some).max() > INT8_NORM for some in pieces)


def _prepared_bytes(weight: Weight) -> int:
    if weight.format is Format.FP8:
        return 4 * weight.columns
    block = native.MAX_BLOCK // 2 if weight.group_size % native.MAX_BLOCK else native.MAX_BLOCK
    return weight.columns // block * native.BLOCK_BYTES
