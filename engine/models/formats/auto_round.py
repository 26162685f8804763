"""`quant_method: auto-round`, which packs its tensors as GPTQ or AWQ does."""

import re

from engine.models.formats.awq import AwqReader
from engine.models.formats.gptq import GptqReader
from engine.models.formats.reader import Config, Module, Reader, option
from engine.quantization.weight import Weight

LAYOUTS = {  # by packing_format
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:auto_awq": "awq",
}


class AutoRoundReader:
    def __init__(self, config: Config) -> None:
        self._layout = LAYOUTS[option(config, "packing_format", LAYOUTS)]
        self._default = self._reader(config)
        self.name = f"auto-round {self._default.name}"
        # Each key is a module's name, or else a pattern. Modules left in 16 bits are not read here.
        self._overrides = {
            key: self._reader({**config, **changes})
            for key, changes in (config.get("extra_config") or {}).items()
            if changes.get("bits", 0) < 16
        }
        self._patterns = [(re.compile(key), it) for key, it in self._overrides.items()]

    def read(self, module: Module) -> Weight:
        matches = (reader for pattern, reader in self._patterns if pattern.search(module.name))
        return (self._overrides.get(module.name) or next(matches, self._default)).read(module)

    def _reader(self, config: Config) -> Reader:
        option(config, "data_type", ["int"], default="int")
        scheme = {key: config.get(key) for key in ("bits", "group_size", "sym")}
        if self._layout == "awq":
            return AwqReader(scheme)
        return GptqReader(scheme | {"format": self._layout})
