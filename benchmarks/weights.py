"""The time of `UpdateWeights` against a restart's, and the memory that `Sleep` frees."""

import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import click
import psutil
import torch
from safetensors.torch import load_file, save_file

import kvrelay
from common.settings import EngineSettings
from engine.models import hub

SAMPLING = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
FILLING_PROMPTS, PROMPT_TOKENS = 4, 512


def _save_fine_tune(model: Path, folder: Path) -> None:
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    for file in model.glob("*.safetensors"):
        tensors = {
            name: it * (1 + 0.05 * torch.randn_like(it)) for name, it in load_file(file).items()
        }
        save_file(tensors, folder / file.name)


def _resident_mb() -> float:
    return float(sum(it.memory_info().rss for it in psutil.Process().children(True)) / 1e6)


def _round(old: Path, new: Path, flags: dict[str, object]) -> dict[str, float]:
    """Each time runs until the first answer from the weights in question."""
    figures, began_at = {}, time.perf_counter()
    with (
        kvrelay.serve(old, **flags) as servers,  # type: ignore[arg-type]
        kvrelay.Client(servers.prefill) as client,
        kvrelay.Admin(servers.prefill) as admin,
    ):

        def answer() -> list[int]:
            return client.complete(prompt="Once upon a time", sampling=SAMPLING).token_ids

        def timed(name: str, change: Callable[[], object]) -> list[int]:
            began_at = time.perf_counter()
            change()
            tokens = answer()
            figures[name] = time.perf_counter() - began_at
            return tokens

        first = answer()
        figures["start, s"] = time.perf_counter() - began_at
        timed("update, s", lambda: admin.update_weights(new))
        with ThreadPoolExecutor(1) as thread:
            updating, pauses_s = thread.submit(admin.update_weights, old), []
            while not updating.done():
                asked_at = time.perf_counter()
                client.complete(prompt="Hello", sampling=SAMPLING | {"max_tokens": 2})
                pauses_s.append(time.perf_counter() - asked_at)
            updating.result()
        figures["slowest answer during an update, s"] = max(pauses_s)
        for token in range(FILLING_PROMPTS):
            client.complete(token_ids={"ids": [token] * PROMPT_TOKENS}, sampling=SAMPLING)
        figures["awake, MB"] = _resident_mb()
        admin.sleep()
        figures["asleep, MB"] = _resident_mb()
        if timed("wake, s", admin.wake) != first:
            raise SystemExit("the first weights gave another answer after an update and a sleep")
    return figures


@click.command()
@click.option("--model", default=EngineSettings.model)
@click.option("--quantization")
@click.option("--rounds", default=3, show_default=True)
def weights(model: str, quantization: str | None, rounds: int) -> None:
    """Updates a prefill server and its decode node in place, against starting them again."""
    figures = defaultdict[str, list[float]](list)
    with tempfile.TemporaryDirectory() as folder:
        _save_fine_tune(old := hub.locate(model), new := Path(folder) / "new")
        for _ in range(rounds):
            for name, value in _round(old, new, {"quantization": quantization}).items():
                figures[name].append(value)
    for name, values in figures.items():
        click.echo(f"  {name}: {median(values):.4g} ({min(values):.4g} to {max(values):.4g})")
    ratio = median(figures["update, s"]) / median(figures["start, s"])
    click.echo(f"  an update takes {ratio:.1%} of a start's time")
