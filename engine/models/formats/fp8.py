"""`quant_method: fp8`, as DeepSeek, Qwen and AutoFP8 write it."""

from engine.models.formats.reader import Config, Module, block_shape, option
from engine.quantization.weight import Format, Weight


class Fp8Reader:
    name = "fp8 checkpoint"

    def __init__(self, config: Config) -> None:
        option(config, "fmt", ("e4m3", "e4m3fn", "float8_e4m3fn"), default="e4m3")
        blocked = config.get("weight_block_size") is not None
        self._block = block_shape(config, "weight_block_size") if blocked else None

    def read(self, module: Module) -> Weight:
        # Despite its name, weight_scale_inv multiplies the codes, as weight_scale does.
        part = "weight_scale" if "weight_scale" in module else "weight_scale_inv"
        codes = module.fp8_codes()
        if self._block is None:
            return Weight.of(Format.FP8, codes, module.row_scales(part))
        scales = module.block_scales(part, self._block)
        return Weight.of(Format.FP8, codes, scales, group_size=self._block[1])
