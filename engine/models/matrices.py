"""Reads a tuned model's matrices: as they are stored, or rounded for --quantization."""

import re

import torch

from common.errors import StartupError
from common.machine import free_memory_bytes
from engine.kernels.interface import AnyWeight
from engine.models.checkpoint import VISION_PREFIXES, Checkpoint
from engine.models.formats.detect import check_unread, choose_reader
from engine.models.formats.reader import Module, Reader
from engine.quantization.rounding import GROUP_SIZE, quantize
from engine.quantization.weight import Format, Weight

CODES = ("weight", "qweight", "weight_packed")  # what the formats call a module's main tensor
VOCABULARY = re.compile(r"(.*\.)?(embed_tokens|lm_head)(\.weight)?")
# Gates with one or two outputs a head: rounding them saves nothing, and their errors build up.
NEVER_ROUNDED = (".in_proj_a", ".in_proj_b", ".in_proj_ba", ".shared_expert_gate")


class MatrixReader:
    def __init__(self, checkpoint: Checkpoint, quantization: str | None) -> None:
        self._checkpoint, self._reader = checkpoint, choose_reader(checkpoint)
        if self._reader and quantization:
            raise StartupError(
                f"--quantization {quantization} needs a 16-bit checkpoint, but "
                f"{checkpoint.folder} is already quantised ({self._reader.name}): drop the flag"
            )
        self._format = Format(quantization) if quantization else None
        self._quantized: dict[str, Module] = {}  # those that were read, by their weight's name
        self.quantization = self._reader.name if self._reader else quantization

    def __contains__(self, module: str) -> bool:
        return any(f"{module}.{part}" in self._checkpoint for part in CODES)

    def read(self, module: str, *, rows: int, inputs: int) -> AnyWeight:
        """A module's tensors tell if it is quantised. Configs omit some of those that are not."""
        checkpoint, name = self._checkpoint, f"{module}.weight"
        if not self._reader or module not in self or checkpoint.is_plain_weight(name):
            return checkpoint.tensor(name, rows, inputs)
        self._quantized[name] = Module(checkpoint, module, rows=rows, inputs=inputs)
        try:
            return _read_finite(self._reader, self._quantized[name])
        except ValueError as error:
            raise checkpoint.error(f"{module} ({self._reader.name}): {error}") from None

    def rounded(self, module: str, weight: AnyWeight) -> AnyWeight:
        """Applies --quantization, if it is set, to some or all of the module's rows."""
        if self._format is None or isinstance(weight, Weight) or module.endswith(NEVER_ROUNDED):
            return weight
        try:
            return quantize(weight, _format_of(module, self._format))
        except ValueError as error:
            cause = f"--quantization {self._format.value} cannot round {module}.weight: {error}"
            raise self._checkpoint.error(cause) from None

    def read_again(self, name: str) -> torch.Tensor | None:
        """A whole tensor of the checkpoint, if there is one. A quantised one is dequantised."""
        if self._reader and name in self._quantized:
            return self._reader.read(self._quantized[name]).dequantize()
        return self._checkpoint.read(name) if name in self._checkpoint else None

    def finish(self) -> None:
        """Call it when the whole model has been read."""
        if self._reader:
            check_unread(self._checkpoint, self._reader)


def loaded_bytes(checkpoint: Checkpoint, dtype: torch.dtype, quantization: str | None) -> int:
    """About how much memory the weights take once they are loaded."""
    total, quantized = 0.0, checkpoint.quantization_config is not None
    for name, stored in checkpoint.headers.items():
        if checkpoint.is_unserved(name):
            continue
        item_bytes: float = dtype.itemsize
        if quantized:
            if not checkpoint.is_plain_weight(name):
                item_bytes = stored.item_bytes
        elif quantization and len(stored.shape) >= 2 and not name.startswith(VISION_PREFIXES):
            format = _format_of(name, Format(quantization))
            scale_bytes = 0 if format is Format.FP8 else torch.bfloat16.itemsize / GROUP_SIZE
            item_bytes = 1 / format.codes_per_byte + scale_bytes
        total += stored.size * item_bytes
    return int(total)


def check_weights_fit(size_bytes: int) -> None:
    """Without this check, the OOM killer would end the server while it loads, with no message."""
    if size_bytes > (free := free_memory_bytes()):
        raise StartupError(
            f"the weights need {size_bytes / 1e6:,.0f} MB, but {free / 1e6:,.0f} MB is free: "
            "give the server more memory, or a smaller --model, --dtype or --quantization"
        )


def _format_of(name: str, format: Format) -> Format:
    """Under int4 the embedding and LM head are int8: the head's errors reach the logits whole."""
    return Format.INT8 if format is Format.INT4 and VOCABULARY.fullmatch(name) else format


def _read_finite(reader: Reader, module: Module) -> Weight:
    weight = reader.read(module)
    for scales in (weight.scales, weight.row_scales):
        if scales is not None and not scales.float().isfinite().all():
            raise ValueError("its scales hold a NaN or an infinity")
    return weight
