"""Chooses the reader of a quantised checkpoint, and refuses what no reader accounts for."""

import logging
import re
from collections.abc import Callable

from engine.models.checkpoint import DTYPES, VISION_PREFIXES, Checkpoint
from engine.models.formats.auto_round import AutoRoundReader
from engine.models.formats.awq import AwqReader
from engine.models.formats.compressed_tensors import CompressedTensorsReader
from engine.models.formats.fp8 import Fp8Reader
from engine.models.formats.gptq import GptqReader
from engine.models.formats.modelopt import ModelOptReader
from engine.models.formats.mxfp4 import Mxfp4Reader
from engine.models.formats.reader import Config, Reader, option

log = logging.getLogger(__name__)

READERS: dict[str, Callable[[Config], Reader]] = {  # by quant_method
    "auto-round": AutoRoundReader,
    "awq": AwqReader,
    "compressed-tensors": CompressedTensorsReader,
    "fp8": Fp8Reader,
    "gptq": GptqReader,
    "modelopt": ModelOptReader,
    "mxfp4": Mxfp4Reader,
}
# Settings of any method that change what the tensors mean, or add to the forward pass.
UNSUPPORTED_SETTING = re.compile(r"sparsity|transform_|rotation|hadamard|spinquant|marlin|^adapter")
# The scales of activations and of the KV cache, which kvrelay computes as it runs.
STATIC_SCALE = re.compile(
    r".*\.(input|input_global|output|activation|act|q|k|v|kv|prob)_(scale|zero_point)"
)
# Some writers save these even where the model or the scheme has none.
UNUSED_IF_ZERO = (".bias", ".weight_zero_point")


def choose_reader(checkpoint: Checkpoint) -> Reader | None:
    """None for a checkpoint that is not quantised."""
    if (config := checkpoint.quantization_config) is None:
        return None
    try:
        method = option(config, "quant_method", READERS)
        for key, value in config.items():
            if value and UNSUPPORTED_SETTING.search(key):
                raise ValueError(f"it has a {key}")
        reader = READERS[method](config)
    except ValueError as error:
        raise checkpoint.error(f"it is quantised in an unsupported way: {error}") from None
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise checkpoint.error(f"its quantization_config is malformed ({error!r})") from None
    for name in checkpoint:
        if name.startswith(VISION_PREFIXES) and checkpoint.stored_dtype(name) not in DTYPES:
            raise checkpoint.error(f"a quantised vision tower is not supported ({name})")
    return reader


def check_unread(checkpoint: Checkpoint, reader: Reader) -> None:
    """A tensor that was not read might change what the others mean, as a smoothing scale does."""
    static_scales = 0
    for name in checkpoint.unread():
        if STATIC_SCALE.fullmatch(name):
            static_scales += 1
        elif not (
            name.startswith(VISION_PREFIXES)
            or checkpoint.is_unserved(name)
            or name.endswith(".rotary_emb.inv_freq")
            or (name.endswith(UNUSED_IF_ZERO) and not checkpoint.read(name).float().any())
        ):
            raise checkpoint.error(f"kvrelay does not know what {name} means in {reader.name}")
    if static_scales:
        log.info(
            "not using the checkpoint's %d static scales: activations and KV get dynamic ones",
            static_scales,
        )
