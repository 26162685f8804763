"""Weights as the GPU kernels read them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.kernels.cuda.shared_memory import Card
from engine.quantization.weight import Format, Weight


@dataclass(frozen=True, eq=False)
class PlainMatrix:
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantizedMatrix:
    """One `Weight`, or one for each expert. Each of its parts gains a leading axis of experts."""

    format: Format
    data: Tensor  # 8-bit codes have the type that `Card.code_dtype` gives them
    scales: Tensor  # FP8 scales are uint8
    group_size: int
    inputs: int
    zeros: Tensor | None
    row_scales: Tensor | None
    order: Tensor | None
    bias: Tensor | None

    @classmethod
    def of(
        cls, weights: Sequence[Weight], device: torch.device, bias: Tensor | None = None
    ) -> "QuantizedMatrix":
        """Gives all experts the largest width, and a group size that divides each one's."""
        first, width = weights[0], max(it.columns for it in weights)
        size = math.gcd(*(it.group_size for it in weights if it.scales.shape[1] > 1)) or width
        shape, groups = (len(weights), len(first)), -(-width // size)
        scale_dtypes = {it.scales.dtype for it in weights}
        scale_dtype = scale_dtypes.pop() if len(scale_dtypes) == 1 else torch.float32

        def filled(*sizes: int, value: int = 0, dtype: torch.dtype) -> Tensor:
            return torch.full(sizes, value, dtype=dtype, device=device)

        data = filled(*shape, width // first.format.codes_per_byte, dtype=torch.uint8)
        scales = torch.empty(*shape, groups, dtype=scale_dtype, device=device)
        zeros = row_scales = order = None
        if any(it.zeros is not None for it in weights):
            zeros = filled(*shape, groups, dtype=torch.int8)
        if any(it.row_scales is not None for it in weights):
            row_scales = filled(*shape, value=1, dtype=torch.float32)
        if any(it.order is not None for it in weights):
            order = filled(len(weights), width, value=-1, dtype=torch.int32)
        for expert, it in enumerate(weights):
            old = (torch.arange(groups) * size // it.group_size).clamp(max=it.scales.shape[1] - 1)
            data[expert, :, : it.data.shape[1]] = it.data
            scales[expert] = it.scales[:, old]
            if zeros is not None and it.zeros is not None:
                zeros[expert] = it.zeros[:, old]
            if row_scales is not None and it.row_scales is not None:
                row_scales[expert] = it.row_scales
            if order is not None:
                inputs = torch.arange(it.inputs) if it.order is None else it.order
                order[expert, : len(inputs)] = inputs
        code_dtypes = {Format.INT8: torch.int8, Format.FP8: torch.float8_e4m3fn}
        return cls(
            format=first.format,
            data=data.view(Card.of(device).code_dtype(code_dtypes.get(first.format, torch.uint8))),
            scales=scales.view(torch.uint8) if scale_dtype == torch.float8_e4m3fn else scales,
            group_size=size,
            inputs=first.inputs,
            zeros=zeros,
            row_scales=row_scales,
            order=order,
            bias=bias,
        )

    def __len__(self) -> int:
        """The number of experts, as for a stack that is a tensor."""
        return len(self.data)

    @property
    def outputs(self) -> int:
        return self.data.shape[1]

    @property
    def width(self) -> int:
        """The codes stored for each output, padding included."""
        return self.data.shape[2] * self.format.codes_per_byte


GpuMatrix = PlainMatrix | QuantizedMatrix
