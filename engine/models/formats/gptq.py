"""GPTQ's layout, which packs the codes of consecutive inputs into a word."""

import re
from dataclasses import dataclass

import torch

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

ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}  # by bits


@dataclass(frozen=True, kw_only=True)
class Scheme:
    bits: int
    group_size: int | None
    symmetric: bool
    act_order: bool | None  # None if the config does not say

    @classmethod
    def of(cls, config: Config) -> "Scheme":
        return cls(
            bits=option(config, "bits", (4, 8)),
            group_size=group_size(config),
            symmetric=option(config, "sym", (True, False), default=False),
            act_order=option(config, "desc_act", (True, False, None)),
        )


class GptqReader:
    def __init__(self, config: Config) -> None:
        key = "checkpoint_format" if config.get("checkpoint_format") else "format"
        self._version = option(config, key, ("gptq", "gptq_v2"), default="gptq")
        self._scheme = Scheme.of(config)
        self.name = f"{self._version} int{self._scheme.bits}"
        # GPTQModel's overrides. The first pattern that matches counts, and "-:" means 16 bits.
        self._overrides = [
            (re.compile(key[2:]), None)
            if key.startswith("-:")
            else (re.compile(key.removeprefix("+:")), Scheme.of({**config, **changes}))
            for key, changes in (config.get("dynamic") or {}).items()
        ]

    def read(self, module: Module) -> Weight:
        matches = (scheme for pattern, scheme in self._overrides if pattern.match(module.name))
        if (scheme := next(matches, self._scheme)) is None:
            raise ValueError("it is quantised, but the config's `dynamic` excludes it")
        bits, groups = scheme.bits, module.groups(scheme.group_size)
        codes = module.read("qweight", [torch.int32], (words(module.inputs, bits), module.rows))
        zeros = module.read("qzeros", [torch.int32], (groups, words(module.rows, bits)))
        if self._version == "gptq":
            # Version 1 stores each zero point less 1. Writers subtract from the whole word, so
            # that a zero point of 0 borrows from the next one, and this carries it back.
            zeros = zeros + ONE_IN_EACH_CODE[bits]
        zeros = centered(unpack(zeros, bits=bits, count=module.rows), bits).T
        if scheme.symmetric and zeros.any():
            raise ValueError(f"the config says sym, but as {self._version} its qzeros are not")
        g_idx = None
        if scheme.act_order or "g_idx" in module:
            g_idx = module.read("g_idx", (torch.int32, torch.int64), (module.inputs,))
        weight = integer_weight(
            unpack(codes.T, bits=bits, count=module.inputs),
            module.read("scales", FLOATS, (groups, module.rows)).T,
            bits=bits,
            group_size=scheme.group_size,
            zeros=zeros,
            groups=g_idx,
        )
        if weight.order is not None and scheme.act_order is False:
            raise ValueError("its g_idx reorders the inputs, but the config's desc_act is false")
        return weight
