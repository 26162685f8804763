"""The throughput cost of LoRA adapters on the `batch` workload."""

import asyncio
import tempfile
from pathlib import Path
from statistics import median

import click

from benchmarks import servers
from benchmarks.features import LAYOUTS, PLAIN, batch_tokens_per_s
from common.settings import EngineSettings
from kvrelay import AsyncClient

NAMES = ("a", "b", "c")
MIXES = {"one adapter": NAMES[:1], "three and the base": (*NAMES, "")}


def _save_adapters(model: str, rank: int, folder: Path) -> None:
    import peft
    from transformers import AutoModelForCausalLM

    config = peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
    for name in NAMES:
        base = AutoModelForCausalLM.from_pretrained(model)
        peft.get_peft_model(base, config).save_pretrained(str(folder / name))


async def _measure(layout: str, target: str, rounds: int) -> None:
    ratios: dict[str, list[float]] = {mix: [] for mix in MIXES}
    async with AsyncClient(target) as client:
        for _ in range(rounds):
            for mix, names in MIXES.items():
                base = await batch_tokens_per_s(client, PLAIN)
                adapted = await batch_tokens_per_s(client, PLAIN, names)
                click.echo(f"  {layout}: {base:.3g} tokens/s plain, {adapted:.3g} with {mix}")
                ratios[mix].append(adapted / base)
    for mix, found in ratios.items():
        click.echo(f"  {layout}, {mix}: {median(found):.1%} of the base model's speed")


@click.command()
@click.option("--model", default=EngineSettings.model)
@click.option("--rank", default=16, show_default=True)
@click.option("--rounds", default=3, show_default=True)
def adapters(model: str, rank: int, rounds: int) -> None:
    """`batch` with random LoRA adapters on every projection, against the base model."""
    with tempfile.TemporaryDirectory() as folder:
        _save_adapters(model, rank, Path(folder))
        loras = [f"--lora={name}={folder}/{name}" for name in NAMES]
        for layout, flags in LAYOUTS.items():
            with servers.kvrelay(*flags, f"--model={model}", *loras) as server:
                asyncio.run(_measure(layout, server.target, rounds))
