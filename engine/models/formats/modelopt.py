"""FP8 and NVFP4, as NVIDIA's Model Optimizer exports them."""

from engine.models.formats.reader import NVFP4_GROUP_SIZE, Config, Module, option
from engine.quantization.weight import Format, Weight

ALGORITHMS = ("fp8", "fp8_per_channel_per_token", "nvfp4", "w4a16_nvfp4")


class ModelOptReader:
    def __init__(self, config: Config) -> None:
        config = config.get("quantization", config)  # hf_quant_config.json nests its settings.
        algorithm = option(config, "quant_algo", ALGORITHMS)
        self.name, self._fp4 = f"modelopt {algorithm}", algorithm.endswith("nvfp4")
        if self._fp4:
            option(config, "group_size", [NVFP4_GROUP_SIZE], default=NVFP4_GROUP_SIZE)

    def read(self, module: Module) -> Weight:
        if self._fp4:
            return module.nvfp4("weight", global_scale=module.scalar("weight_scale_2"))
        return Weight.of(Format.FP8, module.fp8_codes(), module.row_scales("weight_scale"))
