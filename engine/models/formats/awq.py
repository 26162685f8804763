"""AWQ's GEMM layout, which packs the codes of eight outputs into a word."""

import torch
from torch import Tensor

from engine.models.formats.reader import (
    FLOATS,
    Config,
    Module,
    centered,
    group_size,
    integer_weight,
    option,
    unpack,
    words,
)
from engine.quantization.weight import Weight


class AwqReader:
    name = "awq int4"

    def __init__(self, config: Config) -> None:
        option(config, "bits", [4])
        for key in ("version", "format", "checkpoint_format"):
            option(config, key, ["gemm"], default="gemm")
        if str(config.get("backend")).lower() == "llm-awq":
            raise ValueError("its backend is 'llm-awq', whose layout is not gemm")
        self._group_size = group_size(config)

    def read(self, module: Module) -> Weight:
        groups, width = module.groups(self._group_size), words(module.rows, bits=4)
        codes = module.read("qweight", [torch.int32], (module.inputs, width))
        zeros = module.read("qzeros", [torch.int32], (groups, width))
        return integer_weight(
            _by_output(codes)[: module.rows],
            module.read("scales", FLOATS, (groups, module.rows)).T,
            bits=4,
            group_size=self._group_size,
            zeros=centered(_by_output(zeros)[: module.rows], bits=4),
        )


def _by_output(packed: Tensor) -> Tensor:
    """A word's nibbles hold outputs 0, 2, 4, 6, 1, 3, 5 and 7."""
    nibbles = unpack(packed, bits=4, count=8 * packed.shape[1])
    return nibbles.view(len(packed), -1, 2, 4).transpose(2, 3).flatten(1).T.contiguous()
