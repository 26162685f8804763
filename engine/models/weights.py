"""Loads one TP rank's shard of a tuned model's weights, in the layout of its kernels."""

from dataclasses import dataclass

import torch
from safetensors import SafetensorError
from torch.nn import functional

from common.errors import StartupError
from common.observability.logs import progress
from engine.distributed.sharding import Shard
from engine.kernels.interface import (
    AnyWeight,
    AttentionSpec,
    Experts,
    Kernels,
    Matrix,
    RotaryTable,
    Scale,
)
from engine.models.checkpoint import LM_HEAD, Checkpoint
from engine.models.config import ModelConfig
from engine.models.matrices import MatrixReader
from engine.models.projections import Projections, Span
from engine.quantization.weight import Weight


@dataclass(frozen=True)
class DenseMLP:
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Layer:
    attention_norm: Scale
    qkv: Matrix
    head_norms: Scale | None
    attention: AttentionSpec
    output: Matrix
    mlp_norm: Scale
    mlp: DenseMLP | Experts


class WeightLoader:
    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        kernels: Kernels,
        shard: Shard,
        quantization: str | None = None,
    ) -> None:
        self._config, self._checkpoint, self._kernels = config, checkpoint, kernels
        self._shard, self._hidden = shard, Span.whole(config.hidden_size)
        self.matrices = MatrixReader(checkpoint, quantization)
        self.projections = Projections(checkpoint, self.matrices, kernels)
        self.heads = shard.query_heads(config.heads, config.kv_heads)
        self._kv_heads = shard.kv_heads(config.kv_heads)
        self._embedding_name = f"{config.prefix}.embed_tokens"
        # Only a base model may lack its head. From any other checkpoint, a tensor is missing.
        self.has_lm_head = LM_HEAD in self.matrices or config.tied_head or not checkpoint.base_only

    def base_weight(self, name: str) -> torch.Tensor | None:
        """Reads a whole tensor from the checkpoint again, if it has one of that name."""
        if name == f"{LM_HEAD}.weight" and LM_HEAD not in self.matrices and self._config.tied_head:
            name = f"{self._embedding_name}.weight"
        try:
            return self.matrices.read_again(name)
        except (SafetensorError, OSError, StartupError) as error:
            raise ValueError(f"the base model's {name} can no longer be read ({error})") from None

    def embedding_and_lm_head(self) -> tuple[Matrix, Matrix]:
        """Every rank has the whole embedding, and a slice of the LM head's vocabulary.

        If the model has no head, the embedding stands in for it, so that steps run as usual.
        """
        config, matrices, name = self._config, self.matrices, self._embedding_name
        shape = {"rows": config.vocab_size, "inputs": config.hidden_size}
        head = embedding = matrices.read(name, **shape)
        table = self._kernels.matrix(matrices.rounded(name, embedding))
        if LM_HEAD in matrices or (self.has_lm_head and not config.tied_head):
            head, name = matrices.read(LM_HEAD, **shape), LM_HEAD
        if self._shard.ranks == 1 and _same(head, embedding):
            return table, table
        return table, self._kernels.matrix(matrices.rounded(name, self._vocabulary_shard(head)))

    def _vocabulary_shard(self, head: AnyWeight) -> AnyWeight:
        """An all-gather needs the same size on every rank, so the last shards may be padded."""
        rows = -(-len(head) // self._shard.ranks)
        first = self._shard.rank * rows
        if isinstance(head, Weight):
            return head.rows(torch.arange(first, first + rows).clamp_(max=len(head) - 1))
        part = head[first:][:rows]
        return part if len(part) == rows else functional.pad(part, (0, 0, 0, rows - len(part)))

    def final_norm(self) -> Scale:
        return self._norm(f"{self._config.prefix}.norm")

    def layers(self, context_length: int) -> list[Layer]:
        rotary = self._kernels.rotary_table(self._config.rotary_table(context_length))
        indices = progress(range(self._config.layers), "loading layers")
        return [self._layer(index, rotary) for index in indices]

    def _layer(self, index: int, rotary: RotaryTable) -> Layer:
        config, matrix = self._config, self.projections.matrix
        prefix = f"{config.prefix}.layers.{index}"
        attention = f"{prefix}.self_attn"
        queries = Span.of(config.heads, self.heads, unit=config.head_dim)
        keys = Span.of(config.kv_heads, self._kv_heads, unit=config.head_dim)
        qkv = {f"{attention}.{it}_proj": queries if it == "q" else keys for it in "qkv"}
        output = {f"{attention}.o_proj": self._hidden}
        sparse = config.mixture and index in config.mixture.layers
        return Layer(
            attention_norm=self._norm(f"{prefix}.input_layernorm"),
            qkv=matrix(self._hidden, qkv, biased=config.attention_bias or config.family.qkv_bias),
            head_norms=self._head_norms(attention) if config.family.head_norms else None,
            attention=AttentionSpec(config.windows[index] if config.windows else 0, rotary),
            output=matrix(queries, output, biased=config.attention_bias),
            mlp_norm=self._norm(f"{prefix}.post_attention_layernorm"),
            mlp=self._experts(prefix) if sparse else self._dense_mlp(f"{prefix}.mlp"),
        )

    def _norm(self, name: str) -> Scale:
        return self._kernels.scale(self._checkpoint.tensor(f"{name}.weight", self._hidden.size))

    def _head_norms(self, prefix: str) -> Scale:
        size, counts = self._config.head_dim, {"q": len(self.heads), "k": len(self._kv_heads)}
        rows = [
            self._checkpoint.tensor(f"{prefix}.{name}_norm.weight", size).expand(count, size)
            for name, count in counts.items()
        ]
        return self._kernels.scale(torch.cat(rows))

    def _dense_mlp(self, prefix: str) -> DenseMLP:
        inner, matrix = self._inner(self._config.intermediate_size), self.projections.matrix
        gate_up = {f"{prefix}.gate_proj": inner, f"{prefix}.up_proj": inner}
        return DenseMLP(
            gate_up=matrix(self._hidden, gate_up, biased=self._config.mlp_bias, gated=True),
            down=matrix(inner, {f"{prefix}.down_proj": self._hidden}, biased=self._config.mlp_bias),
        )

    def _experts(self, layer: str) -> Experts:
        moe, names = self._config.mixture, self._config.family.experts
        assert moe and names
        hidden, inner, stack = self._hidden, self._inner(moe.inner_size), self.projections.stack
        prefix = f"{layer}.{names.block}"
        experts = [f"{prefix}.experts.{number}" for number in range(moe.experts)]
        gate_ups = [{f"{it}.{names.gate}": inner, f"{it}.{names.up}": inner} for it in experts]
        downs = [{f"{it}.{names.down}": hidden} for it in experts]
        # --quantization leaves the router alone: it is small, and an error changes a token's route.
        router = self.matrices.read(f"{prefix}.gate", rows=moe.experts, inputs=hidden.size)
        return Experts(
            router=self._kernels.matrix(router),
            gate_up=stack(hidden, gate_ups, gated=True),
            down=stack(inner, downs, gated=False),
            top_k=moe.chosen,
            normalized=moe.normalized,
        )

    def _inner(self, size: int) -> Span:
        return Span.of(size, self._shard.part(size))


def _same(one: AnyWeight, other: AnyWeight) -> bool:
    if isinstance(one, Weight) or isinstance(other, Weight):
        return one is other
    return one is other or torch.equal(one, other)
