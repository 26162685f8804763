"""A quantised matrix. Checkpoint readers yield it, and each back end packs it in its own way."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

MIN_GROUP = 16  # Every group size is a multiple of it.
COLUMN_STEP = 32  # The stored columns are padded to a multiple of it.
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # A code's fourth bit is its sign.
SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn)


class Format(enum.Enum):
    """What a code stands for."""

    INT8 = "int8"  # two's complement
    INT4 = "int4"  # the code minus 8
    FP8 = "fp8"  # E4M3
    FP4 = "fp4"  # E2M1

    @property
    def codes_per_byte(self) -> int:
        return 2 if self in (Format.INT4, Format.FP4) else 1


@dataclass(frozen=True, eq=False, kw_only=True)
class Weight:
    """Each element is (code's value - zero) * scale * row scale.

    A row is an output. Consecutive columns form groups, of which the last may be short. Make one
    with `Weight.of`, which pads the columns.
    """

    format: Format
    data: Tensor  # uint8 [row, column / codes_per_byte]; the low nibble comes first
    scales: Tensor  # [row, group], in one of SCALE_DTYPES
    group_size: int
    inputs: int
    zeros: Tensor | None = None  # int8 [row, group], for the integer formats
    row_scales: Tensor | None = None  # float32 [row], such as NVFP4's global scale
    # int32 [column]: the input that a column multiplies, or -1 for padding. Without it, column j
    # multiplies input j, and the columns from `inputs` on are padding. Padding multiplies 0.
    order: Tensor | None = None

    @classmethod
    def of(
        cls,
        format: Format,
        codes: Tensor,
        scales: Tensor,
        *,
        group_size: int | None = None,
        zeros: Tensor | None = None,
        row_scales: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> "Weight":
        """`codes` has a byte for each element. Without `group_size`, a row is one group.

        `groups` is each input's group, for activation order. Raises `ValueError` for parts that
        do not fit together.
        """
        rows, inputs = codes.shape
        columns = inputs + -inputs % COLUMN_STEP
        size = group_size if group_size and group_size < inputs else columns
        if size % MIN_GROUP:
            raise ValueError(f"its group size {size} is not a multiple of {MIN_GROUP}")
        shape = (rows, -(-inputs // size))
        for name, part in {"scales": scales, "zero points": zeros}.items():
            if part is not None and part.shape != shape:
                raise ValueError(f"its {name} have shape {tuple(part.shape)}, not {shape}")
        if scales.dtype not in SCALE_DTYPES:
            raise ValueError(f"its scales are {scales.dtype}")
        weight = cls(
            format=format,
            data=_pack(format, codes.view(torch.uint8)),
            scales=scales,
            group_size=size,
            inputs=inputs,
            zeros=zeros.to(torch.int8) if zeros is not None and zeros.any() else None,
            row_scales=None if row_scales is None else row_scales.float().expand(rows).clone(),
        )
        everything = torch.arange(inputs)
        if groups is None or torch.equal(groups.long(), everything // size):
            return weight._regrouped(size)
        if groups.shape != (inputs,) or groups.min() < 0 or groups.max() >= shape[1]:
            raise ValueError(f"its g_idx does not give each of {inputs} inputs a group")
        return weight._gathered(everything, groups.long(), order=everything, inputs=inputs)

    def __len__(self) -> int:
        return len(self.data)

    @property
    def columns(self) -> int:
        return self.data.shape[1] * self.format.codes_per_byte

    def codes(self) -> Tensor:
        """uint8 [row, column]"""
        if self.format.codes_per_byte == 1:
            return self.data
        return torch.stack([self.data & 15, self.data >> 4], dim=-1).flatten(1)

    def dequantize(self) -> Tensor:
        """float32 [row, input]"""
        codes, device = self.codes(), self.data.device
        if self.format is Format.FP4:
            values = torch.tensor([*E2M1, *(-it for it in E2M1)], device=device)[codes.int()]
        elif self.format is Format.INT4:
            values = codes.float() - 8
        else:
            values = codes.view(torch.int8 if self.format is Format.INT8 else torch.float8_e4m3fn)
            values = values.float()
        group = torch.arange(self.columns, device=device) // self.group_size
        if self.zeros is not None:
            values -= self.zeros[:, group]
        values *= self.scales.float()[:, group]
        if self.row_scales is not None:
            values *= self.row_scales[:, None]
        if self.order is None:
            return values[:, : self.inputs]
        return values[:, self.order.argsort()[self.columns - self.inputs :]]

    def to(self, device: torch.device) -> "Weight":
        """A contiguous copy, which holds no part of a mapped file."""
        tensors = {
            name: it.to(device, copy=True, memory_format=torch.contiguous_format)
            for name, it in vars(self).items()
            if isinstance(it, Tensor)
        }
        return replace(self, **tensors)  # type: ignore[arg-type]

    def rows(self, held: slice | Tensor) -> "Weight":
        parts = {name: getattr(self, name) for name in ("data", "scales", "zeros", "row_scales")}
        return replace(self, **{name: it[held] for name, it in parts.items() if it is not None})

    def slice_inputs(self, held: slice) -> "Weight":
        """A TP rank's inputs, with every value unchanged, even where the slice cuts a group."""
        start, inputs = held.start, held.stop - held.start
        if inputs == self.inputs:
            return self
        if self.order is not None or start % MIN_GROUP:
            order = torch.arange(self.inputs) if self.order is None else self.order
            (kept,) = torch.where((order >= start) & (order < held.stop))
            groups = kept // self.group_size
            return self._gathered(kept, groups, order=order[kept] - start, inputs=inputs)
        data = _pack(self.format, self.codes()[:, held])
        whole = self.scales.shape[1] == 1
        size = inputs + -inputs % COLUMN_STEP if whole else math.gcd(self.group_size, start)
        return replace(self, data=data, inputs=inputs)._regrouped(size, first_column=start)

    def _regrouped(self, size: int, first_column: int = 0) -> "Weight":
        """Groups of `size` columns, each of which lies within an old group."""
        old = (first_column + torch.arange(0, self.columns, size)) // self.group_size
        return self._with_groups(old.clamp(max=self.scales.shape[1] - 1), size)

    def _with_groups(self, old: Tensor, size: int) -> "Weight":
        zeros = None if self.zeros is None else self.zeros[:, old]
        return replace(self, scales=self.scales[:, old], zeros=zeros, group_size=size)

    def _gathered(self, columns: Tensor, groups: Tensor, *, order: Tensor, inputs: int) -> "Weight":
        """These columns, sorted by their `groups`. Groups of unequal size are padded."""
        counts = groups.bincount()
        padded = counts + -counts % MIN_GROUP
        padded[-1] += -padded.sum() % COLUMN_STEP
        size = math.gcd(*padded.tolist())
        by_group = groups.argsort(stable=True)
        padding = padded - counts
        places = torch.arange(len(groups)) + (padding.cumsum(0) - padding)[groups[by_group]]
        sources = torch.zeros(int(padded.sum()), dtype=torch.int64)
        new_order = torch.full_like(sources, -1, dtype=torch.int32)
        sources[places], new_order[places] = columns[by_group], order[by_group].int()
        data = _pack(self.format, self.codes()[:, sources])
        old = torch.repeat_interleave(padded // size)
        return replace(self, data=data, order=new_order, inputs=inputs)._with_groups(old, size)


def stack_rows(parts: Sequence[Weight]) -> Weight:
    """Fuses projections of one input. Raises `ValueError` if one kernel cannot run them all."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if len(formats := {it.format.value for it in parts}) > 1:
        raise ValueError(f"they mix {' and '.join(sorted(formats))}")
    if len({None if it.order is None else it.order.numpy().tobytes() for it in parts}) > 1:
        raise ValueError("their activation orders (g_idx) differ")
    size = math.gcd(*(it.group_size for it in parts))
    parts = [it._regrouped(size) for it in parts]
    mixed = len({it.scales.dtype for it in parts}) > 1
    zeros = row_scales = None
    if any(it.zeros is not None for it in parts):
        none = (torch.zeros(it.scales.shape, dtype=torch.int8) for it in parts)
        zeros = _cat([it.zeros for it in parts], defaults=list(none))
    if any(it.row_scales is not None for it in parts):
        ones = [torch.ones(len(it)) for it in parts]
        row_scales = _cat([it.row_scales for it in parts], defaults=ones)
    return replace(
        first,
        data=torch.cat([it.data for it in parts]),
        scales=torch.cat([it.scales.float() if mixed else it.scales for it in parts]),
        group_size=size,
        zeros=zeros,
        row_scales=row_scales,
    )


def _cat(parts: Sequence[Tensor | None], defaults: Sequence[Tensor]) -> Tensor:
    return torch.cat([b if a is None else a for a, b in zip(parts, defaults, strict=True)])


def _pack(format: Format, codes: Tensor) -> Tensor:
    if padding := -codes.shape[1] % COLUMN_STEP:
        codes = functional.pad(codes, (0, padding))
    return codes if format.codes_per_byte == 1 else codes[:, ::2] | codes[:, 1::2] << 4
