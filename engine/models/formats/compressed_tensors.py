"""`quant_method: compressed-tensors`, as llm-compressor writes it."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.models.formats import mxfp4
from engine.models.formats.reader import (
    NVFP4_GROUP_SIZE,
    Config,
    Module,
    block_shape,
    centered,
    group_size,
    integer_weight,
    option,
    unpack,
    words,
)
from engine.quantization.weight import Format, Weight

LAYOUTS = (
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
)
FP4_NAMES = {mxfp4.GROUP_SIZE: "mxfp4", NVFP4_GROUP_SIZE: "nvfp4"}


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """The `weights` of one of the config's groups."""

    name: str
    bits: int
    group_size: int | None
    block: tuple[int, int] | None
    symmetric: bool
    act_order: bool

    @classmethod
    def of(cls, config: Config) -> "Scheme":
        integer = option(config, "type", ("int", "float"), default="int") == "int"
        bits = option(config, "num_bits", (4, 8), default=8)
        implied = "group" if (config.get("group_size") or 0) > 0 else "channel"
        strategies = ("tensor", "channel", "group", "tensor_group", "block")
        strategy = option(config, "strategy", strategies, default=implied)
        block = block_shape(config, "block_structure") if strategy == "block" else None
        size = group_size(config) if strategy.endswith("group") else block[1] if block else None
        name = f"int{bits}" if integer else "fp8"
        if bits == 4 and not integer:
            name = FP4_NAMES[option({"FP4 group_size": size}, "FP4 group_size", FP4_NAMES)]
        orders = (None, False, "weight", "static", True, "group", "dynamic")
        return cls(
            name=name,
            bits=bits,
            group_size=size,
            block=block,
            symmetric=option(config, "symmetric", (True, False) if integer else [True], True),
            act_order=option(config, "actorder", orders) in (True, "group", "dynamic"),
        )


class CompressedTensorsReader:
    def __init__(self, config: Config) -> None:
        option(config, "format", LAYOUTS)
        self._schemes: dict[str, Scheme] = {}  # by target
        for group in config["config_groups"].values():
            if group.get("weights"):
                option(group, "format", (None, *LAYOUTS))
                self._schemes |= dict.fromkeys(group["targets"], Scheme.of(group["weights"]))
        self._ignored = set(config.get("ignore") or ())
        self._patterns = {
            target: re.compile(target.removeprefix("re:"))
            for target in sorted({*self._schemes, *self._ignored})
            if target.startswith("re:")
        }
        names = sorted({scheme.name for scheme in self._schemes.values()})
        self.name = f"compressed-tensors {'+'.join(names)}"

    def read(self, module: Module) -> Weight:
        scheme = self._scheme(module.name)
        match scheme.name:
            case "nvfp4":
                global_scale = 1 / module.scalar("weight_global_scale").float()
                return module.nvfp4("weight_packed", global_scale)
            case "mxfp4":
                return _mxfp4(module)
            case "fp8":
                codes, scales = module.fp8_codes(), _scales(module, scheme)
                return Weight.of(Format.FP8, codes, scales, group_size=scheme.group_size)
        return _integers(module, scheme)

    def _scheme(self, name: str) -> Scheme:
        """A module's own name takes precedence over a pattern, and a pattern over its class."""
        patterns = (target for target, pattern in self._patterns.items() if pattern.match(name))
        targets = [name, *patterns, "Embedding" if name.endswith(".embed_tokens") else "Linear"]
        if not self._ignored.isdisjoint(targets):
            raise ValueError("it is quantised, but the config's `ignore` lists it")
        for target in targets:
            if target in self._schemes:
                return self._schemes[target]
        raise ValueError("it is quantised, but none of the config_groups targets it")


def _scales(module: Module, scheme: Scheme) -> Tensor:
    if scheme.group_size is None:
        return module.row_scales("weight_scale")
    return module.block_scales("weight_scale", scheme.block or (1, scheme.group_size))


def _mxfp4(module: Module) -> Weight:
    shape = (module.rows, module.groups(mxfp4.GROUP_SIZE))
    exponents = module.read("weight_scale", [torch.uint8], shape)
    return mxfp4.mxfp4_weight(module.fp4_codes("weight_packed"), exponents)


def _integers(module: Module, scheme: Scheme) -> Weight:
    bits, shape = scheme.bits, (module.rows, module.inputs)
    if "weight_shape" in module:
        stated = module.read("weight_shape", (torch.int32, torch.int64), (2,)).tolist()
        if tuple(stated) != shape:
            raise ValueError(f"its weight_shape is {stated}; the config implies {list(shape)}")
    if "weight_packed" in module:
        width = words(module.inputs, bits)
        packed = module.read("weight_packed", [torch.int32], (module.rows, width))
        codes = unpack(packed, bits=bits, count=module.inputs)
    else:
        codes = module.read("weight", [torch.int8], shape).view(torch.uint8) + (1 << bits - 1)
        if bits == 4 and codes.max() > 15:
            raise ValueError("its weight has codes of more than the config's 4 bits")
    groups = None
    if scheme.act_order or "weight_g_idx" in module:
        groups = module.read("weight_g_idx", (torch.int32, torch.int64), (module.inputs,))
    return integer_weight(
        codes,
        _scales(module, scheme),
        bits=bits,
        group_size=scheme.group_size,
        zeros=None if scheme.symmetric else _zero_points(module, scheme),
        groups=groups,
    )


def _zero_points(module: Module, scheme: Scheme) -> Tensor:
    """They are int8, or packed along the rows."""
    part, rows, groups = "weight_zero_point", module.rows, module.groups(scheme.group_size)
    if module.checkpoint.stored_dtype(f"{module.name}.{part}") == "I32":
        packed = module.read(part, [torch.int32], (words(rows, scheme.bits), groups))
        return centered(unpack(packed.T, bits=scheme.bits, count=rows), scheme.bits).T
    shapes = [(rows, groups)] if scheme.group_size else [(rows, 1), (1,), ()]
    zeros = module.read(part, [torch.int8], *shapes).expand(rows, groups)
    if scheme.bits == 4 and (zeros.min() < -8 or zeros.max() > 7):
        raise ValueError(f"its {part} has values of more than the config's 4 bits")
    return zeros
