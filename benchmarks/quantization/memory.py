"""The memory that loading a model takes, beside the size of its weights in their format."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click

from common.settings import EngineSettings
from engine.models import hub
from engine.models.checkpoint import Checkpoint
from engine.models.hf_config import read_config
from engine.models.matrices import loaded_bytes
from engine.startup import load_model


def _process_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def _load(model: str, quantization: Any) -> tuple[int, int, int]:
    """The format's size, and what loading adds to the process: in the end, and at its peak."""
    read_config(checkpoint := Checkpoint(hub.locate(model)))  # This imports transformers.
    before = _process_bytes("VmRSS")
    loaded = load_model(EngineSettings(model, device="cpu", kv_blocks=4, quantization=quantization))
    size = loaded_bytes(checkpoint, loaded.worker.storage.shape.dtype, quantization)
    return size, _process_bytes("VmRSS") - before, _process_bytes("VmHWM") - before


@click.command()
@click.option("--model", default=EngineSettings.model)
def memory(model: str) -> None:
    """Resident memory after loading and at its peak, for each --quantization. Needs Linux."""
    is_quantized = Checkpoint(hub.locate(model)).quantization_config is not None
    for quantization in [None] if is_quantized else [None, "int8", "fp8", "int4"]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            size, resident, peak = process.submit(_load, model, quantization).result()
        click.echo(
            f"  {quantization or 'as stored':<10} format {size / 1e6:5.0f} MB, "
            f"resident {resident / 1e6:5.0f} MB ({resident / size:.2f} x), "
            f"peak {peak / 1e6:5.0f} MB ({peak / size:.2f} x)"
        )
