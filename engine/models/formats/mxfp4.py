"""MXFP4: E2M1 codes with a power-of-two scale for each 32. gpt-oss stores its experts so."""

from collections.abc import Callable

import torch
from torch import Tensor

from engine.models.checkpoint import Checkpoint
from engine.models.formats.reader import Config, Module, unpack
from engine.quantization.weight import Format, Weight

GROUP_SIZE = 32
NAN_EXPONENT = 255


class Mxfp4Reader:
    """Such a checkpoint has nothing quantised but the stacks that `read_stack` reads."""

    name = "mxfp4"

    def __init__(self, config: Config) -> None:
        pass

    def read(self, module: Module) -> Weight:
        raise ValueError("only gpt-oss's experts are read in this format")


def mxfp4_weight(codes: Tensor, exponents: Tensor) -> Weight:
    # E8M0 is bfloat16's exponent field, but its 0 means 2^-127, which is the subnormal 0x40.
    scales = (exponents.short() << 7).clamp_(min=0x40).view(torch.bfloat16)
    return Weight.of(Format.FP4, codes, scales, group_size=GROUP_SIZE)


def read_stack(
    checkpoint: Checkpoint, name: str, *, count: int, rows: int, inputs: int
) -> Callable[[int], Weight]:
    """Returns a function that unpacks one of the `count` matrices."""
    shape = (count, rows, -(-inputs // GROUP_SIZE))
    blocks = checkpoint.tensor(f"{name}_blocks", *shape, GROUP_SIZE // 2, dtype=torch.uint8)
    exponents = checkpoint.tensor(f"{name}_scales", *shape, dtype=torch.uint8)

    def read(index: int) -> Weight:
        if exponents[index].max() == NAN_EXPONENT:
            raise checkpoint.error(f"{name}_scales holds a NaN")
        return mxfp4_weight(unpack(blocks[index], bits=4, count=inputs), exponents[index])

    return read
