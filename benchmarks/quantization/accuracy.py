"""How far each rounding moves a model's next-token distribution from float32's."""

from array import array
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import click
import tokenizers
import torch
from torch import Tensor

from cli.bench.flags import FILE
from common.machine import usable_cores
from common.settings import EngineSettings
from engine.batch import Batch
from engine.distributed.sharding import Shard
from engine.distributed.tp_group import TPGroup
from engine.kernels.interface import AnyWeight, Kernels, Model, OnKVWritten, Runner
from engine.kernels.reference import Matrix, ReferenceKernels, ReferenceOps, ReferenceRunner
from engine.kernels.selector import select_kernels
from engine.kv_cache.storage import KVStorage
from engine.models import hub
from engine.models.checkpoint import Checkpoint
from engine.models.registry import build_model
from engine.plan import Chunk, ChunkReadout
from engine.worker import Worker

CPU = torch.device("cpu")
PASSAGE_TOKENS = 512
GGUF_BITS = {"Q8_0": 8, "Q4_0": 4}
ROWS = [  # (weights, KV cache)
    ("float32", "int8"),
    ("float32", "fp8"),
    ("Q8_0", "auto"),
    ("int8", "auto"),
    ("int8", "int8"),
    ("fp8", "auto"),
    ("Q4_0", "auto"),
    ("int4", "auto"),
    ("int4", "int8"),
]


def _as_gguf(rows: Tensor, bits: int) -> Tensor:
    """Rounds each block of 32 as llama.cpp's Q8_0 or Q4_0 does, and returns the values."""
    blocks = rows.float().view(len(rows), -1, 32)
    peaks = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))
    scales = peaks.abs() / 127 if bits == 8 else peaks / -8
    codes = (blocks / scales).nan_to_num_().round_().clamp_(max=2 ** (bits - 1) - 1)
    return (codes * scales.half().float()).flatten(1)


class GgufOps(ReferenceOps):
    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return super().linear(_as_gguf(x, bits=8), matrix)


class GgufRunner(ReferenceRunner):
    def ops(self, batch: Batch, on_kv_written: OnKVWritten | None) -> ReferenceOps:
        return GgufOps(self._model.heads, self.storage, batch, on_kv_written, self.adapters)


class GgufKernels(ReferenceKernels):
    """Emulates llama.cpp: rounded weights, times activations that are rounded to Q8_0."""

    def __init__(self, bits: int, vocab_size: int) -> None:
        super().__init__(CPU, torch.float32)
        self._bits, self._vocab_size = bits, vocab_size

    def matrix(self, weight: AnyWeight, bias: Tensor | None = None) -> Matrix:
        assert isinstance(weight, Tensor)
        is_head = len(weight) == self._vocab_size  # It is wider in a Q4_0 file too.
        return super().matrix(_as_gguf(weight, bits=8 if is_head else self._bits), bias)

    gated_matrix = matrix

    def runner(self, model: Model, storage: KVStorage, max_rows: int, max_sampled: int) -> Runner:
        return GgufRunner(model, storage)


@torch.inference_mode()
def _logprobs(folder: Path, passages: list[list[int]], weights: str, kv: str) -> Iterator[Tensor]:
    checkpoint = Checkpoint(folder)
    if bits := GGUF_BITS.get(weights):
        kernels: Kernels = GgufKernels(bits, checkpoint.config["vocab_size"])
    else:
        kernels = select_kernels(EngineSettings(), CPU, torch.float32, usable_cores())
    built = build_model(
        checkpoint,
        kernels,
        device=CPU,
        dtype=torch.float32,
        max_model_len=PASSAGE_TOKENS,
        tp_group=TPGroup(),
        quantization=weights if weights in ("int8", "int4", "fp8") else None,
    )
    shape = built.kv.shape(
        Shard(), block_size=PASSAGE_TOKENS, dtype=torch.float32, kv_cache_dtype=kv
    )
    storage = KVStorage(shape, blocks=len(shape.groups), device=CPU)
    runner = kernels.runner(built.model, storage, PASSAGE_TOKENS, max_sampled=PASSAGE_TOKENS)
    for tokens in passages:
        readout = ChunkReadout(range(len(tokens)), logprobs_params=None, next_tokens=[])
        chunk = Chunk(0, tokens, start=0, blocks=array("i", range(storage.blocks)), readout=readout)
        yield Worker(runner, storage).logits([chunk]).log_softmax(-1)


@click.command()
@click.option("--model", default=EngineSettings.model, help="A 16-bit checkpoint, with no experts.")
@click.option("--text", type=FILE, help="Default: the language reference that Python ships.")
@click.option("--passages", default=8, show_default=True, help="Of 512 tokens, spread evenly.")
def accuracy(model: str, text: Path | None, passages: int) -> None:
    """Mean KL divergence from float32, for quantised weights and KV."""
    folder = hub.locate(model)
    prose = text.read_text() if text else " ".join(" ".join(topics.values()).split())
    ids = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(prose).ids
    if len(ids) < passages * PASSAGE_TOKENS:
        raise click.UsageError(f"--text has {len(ids)} tokens, too few for {passages} passages.")
    chosen = [ids[len(ids) * i // passages :][:PASSAGE_TOKENS] for i in range(passages)]
    exact = list(_logprobs(folder, chosen, weights="float32", kv="auto"))
    for weights, kv in ROWS:
        pairs = zip(exact, _logprobs(folder, chosen, weights=weights, kv=kv), strict=True)
        total = sum(float((p.exp() * (p - q)).sum(-1).mean()) for p, q in pairs)
        click.echo(f"  weights {weights:<8} KV {kv:<5}{total / passages:8.4f}")
