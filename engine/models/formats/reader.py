"""What the readers share. A reader raises `ValueError` for whatever it does not understand."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from engine.models.checkpoint import DTYPES, Checkpoint
from engine.quantization.weight import Format, Weight

Config = Mapping[str, Any]
FLOATS = tuple(DTYPES.values())
INTEGER_FORMATS = {4: Format.INT4, 8: Format.INT8}  # by bits
NVFP4_GROUP_SIZE = 16


@dataclass(frozen=True)
class Module:
    """The tensors that a checkpoint has for one quantised matrix."""

    checkpoint: Checkpoint
    name: str
    rows: int
    inputs: int

    def __contains__(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.checkpoint

    def read(self, part: str, dtypes: Collection[torch.dtype], *shapes: tuple[int, ...]) -> Tensor:
        """The tensor must have one of the dtypes and one of the shapes."""
        tensor = self.checkpoint.read_hashed(f"{self.name}.{part}")
        if tensor.dtype not in dtypes:
            wanted = " or ".join(map(str, dtypes))
            raise ValueError(f"its {part} is {tensor.dtype}, not {wanted}".replace("torch.", ""))
        if tensor.shape not in shapes:
            shape = tuple(tensor.shape)
            raise ValueError(f"its {part} has shape {shape}; the config implies {shapes[0]}")
        return tensor

    def scalar(self, part: str) -> Tensor:
        return self.read(part, FLOATS, (), (1,), (1, 1)).reshape(1)

    def groups(self, size: int | None) -> int:
        return -(-self.inputs // size) if size else 1

    def fp8_codes(self) -> Tensor:
        codes = self.read("weight", [torch.float8_e4m3fn], (self.rows, self.inputs))
        if (codes.view(torch.uint8) & 0x7F).max() == 0x7F:
            raise ValueError("its weight holds a NaN")
        return codes

    def fp4_codes(self, part: str) -> Tensor:
        packed = self.read(part, [torch.uint8], (self.rows, -(-self.inputs // 2)))
        return unpack(packed, bits=4, count=self.inputs)

    def row_scales(self, part: str) -> Tensor:
        """[row, 1], from a scale for each row or one for the whole matrix."""
        scales = self.read(part, FLOATS, (self.rows, 1), (self.rows,), (), (1,), (1, 1))
        return scales.reshape(-1, 1).expand(self.rows, 1)

    def block_scales(self, part: str, block: tuple[int, int]) -> Tensor:
        """[row, group]. The last block in each direction may be short."""
        height, width = block
        scales = self.read(part, FLOATS, (-(-self.rows // height), self.groups(width)))
        return scales[torch.arange(self.rows) // height]

    def nvfp4(self, part: str, global_scale: Tensor) -> Weight:
        shape = (self.rows, self.groups(NVFP4_GROUP_SIZE))
        return Weight.of(
            Format.FP4,
            self.fp4_codes(part),
            self.read("weight_scale", [torch.float8_e4m3fn], shape),
            group_size=NVFP4_GROUP_SIZE,
            row_scales=global_scale,
        )


class Reader(Protocol):
    name: str  # for the log and the fingerprint

    def read(self, module: Module) -> Weight: ...


def option(config: Config, key: str, allowed: Collection[Any], default: Any = None) -> Any:
    """A setting that must be one of `allowed`. Tools differ in the case of their strings."""
    given = default if config.get(key) is None else config[key]
    value = given.lower() if isinstance(given, str) else given
    for known in allowed:
        if value == known:
            return known
    names = ", ".join(str(it) for it in allowed if it is not None)
    raise ValueError(f"its {key} is {given!r:.100}, not one of: {names}")


def group_size(config: Config) -> int | None:
    """None if a whole row is one group, which configs write as -1."""
    size = config.get("group_size")
    if type(size) is not int or (size <= 0 and size != -1):
        raise ValueError(f"its group_size is {size!r:.100}, not -1 or a positive integer")
    return size if size > 0 else None


def block_shape(config: Config, key: str) -> tuple[int, int]:
    match config.get(key):
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
        case other:
            raise ValueError(f"its {key} is {other!r:.100}, not two positive integers")


def words(count: int, bits: int) -> int:
    """How many int32 words hold so many codes."""
    return -(-count * bits // 32)


def unpack(packed: Tensor, *, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row, as uint8. The lowest bits of a word come first."""
    codes = packed.flatten().view(torch.uint8).view(len(packed), -1)
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)
    return codes[:, :count]


def centered(unsigned: Tensor, bits: int) -> Tensor:
    """int8: unsigned codes or zero points, less the middle of their range."""
    return (unsigned - (1 << bits - 1)).view(torch.int8)


def integer_weight(
    unsigned: Tensor,
    scales: Tensor,
    *,
    bits: int,
    group_size: int | None,
    zeros: Tensor | None,
    groups: Tensor | None = None,
) -> Weight:
    """From unsigned codes, and zero points that are already centered."""
    codes = unsigned if bits == 4 else centered(unsigned, bits)
    return Weight.of(
        INTEGER_FORMATS[bits], codes, scales, group_size=group_size, zeros=zeros, groups=groups
    )
