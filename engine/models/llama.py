"""The layers that all the tuned families share."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from common.observability.logs import progress
from engine.distributed.tp_group import TPGroup
from engine.kernels.interface import (
    AttentionSpec,
    Experts,
    Kernels,
    Matrix,
    Ops,
    RotaryTable,
    Rows,
    Scale,
)
from engine.models.checkpoint import Checkpoint
from engine.models.config import ModelConfig
from engine.models.projections import Projections, Span

HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Dense:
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
    mlp: Dense | Experts


class Llama:
    """One rank's share: some heads, some of each inner layer, and some of the logits."""

    replayable = True

    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        kernels: Kernels,
        context_length: int,
        tp_group: TPGroup | None = None,
    ) -> None:
        self._config, self._tp_group = config, tp_group or TPGroup()
        loader = _Loader(config, checkpoint, kernels, self._tp_group)
        self.heads, self.context_length = len(loader.heads), context_length
        rotary = kernels.rotary_table(config.rotary_table(context_length))
        ranks = self._tp_group.shard.ranks
        self.paddable = (
            ranks <= config.kv_heads or ranks % config.kv_heads == config.heads % ranks == 0
        )
        self._embedding, self._head = loader.tables()
        self._norm = loader.scale(f"{config.prefix}.norm")
        self._layers = [
            loader.layer(n, rotary) for n in progress(range(config.layers), "loading layers")
        ]
        self.lora_targets = loader.projections.lora_targets

    def forward(self, ops: Ops) -> tuple[Rows, Rows]:
        x, eps = ops.embed(self._embedding), self._config.norm_eps
        for index, layer in enumerate(self._layers):
            qkv = ops.linear(ops.norm(x, layer.attention_norm, eps), layer.qkv)
            if layer.head_norms is not None:
                ops.norm_heads(qkv, layer.head_norms, eps)
            ops.rope(qkv, layer.attention.rotary)
            ops.write_kv(qkv, index)
            attended = ops.attention(qkv, index, layer.attention)
            if layer is self._layers[-1]:  # All KV is written, so only rows that sample go on.
                x, attended = ops.select(x), ops.select(attended)
            with self._tp_group.all_reduce(ops, x):
                ops.add_linear(x, attended, layer.output)
            normed = ops.norm(x, layer.mlp_norm, eps)
            with self._tp_group.all_reduce(ops, x):
                if isinstance(layer.mlp, Experts):
                    ops.add_experts(x, normed, layer.mlp)
                else:
                    ops.add_linear(x, ops.gated(normed, layer.mlp.gate_up), layer.mlp.down)
        states = ops.norm(x, self._norm, eps)
        return states, self._tp_group.all_gather(
            ops, ops.linear(states, self._head), self._config.vocab_size
        )


class _Loader:
    def __init__(
        self, config: ModelConfig, checkpoint: Checkpoint, kernels: Kernels, tp_group: TPGroup
    ) -> None:
        self._config, self._checkpoint, self._kernels = config, checkpoint, kernels
        self._shard, self._hidden = tp_group.shard, Span.whole(config.hidden_size)
        self.projections = Projections(checkpoint, kernels)
        self.heads = self._shard.query_heads(config.heads, config.kv_heads)
        self._kv_heads = self._shard.kv_heads(config.kv_heads)

    def tables(self) -> tuple[Matrix, Matrix]:
        """The embedding, which every rank has whole, and the head."""
        config, checkpoint, shard = self._config, self._checkpoint, self._shard
        shape = (config.vocab_size, config.hidden_size)
        head = embedding = checkpoint.tensor(f"{config.prefix}.embed_tokens.weight", *shape)
        if HEAD in checkpoint or not config.tied_head:
            head = checkpoint.tensor(HEAD, *shape)
        table = self._kernels.matrix(embedding)
        if shard.ranks == 1 and (head is embedding or torch.equal(head, embedding)):
            return table, table
        rows = -(-len(head) // shard.ranks)  # the same on every rank, as gathering needs
        part = head[shard.rank * rows :][:rows]
        if len(part) < rows:
            part = functional.pad(part, (0, 0, 0, rows - len(part)))
        return table, self._kernels.matrix(part)

    def scale(self, name: str) -> Scale:
        return self._kernels.scale(self._checkpoint.tensor(f"{name}.weight", self._hidden.size))

    def layer(self, index: int, rotary: RotaryTable) -> Layer:
        config, matrix = self._config, self.projections.matrix
        prefix = f"{config.prefix}.layers.{index}"
        attention = f"{prefix}.self_attn"
        queries = Span.of(config.heads, self.heads, config.head_dim)
        keys = Span.of(config.kv_heads, self._kv_heads, config.head_dim)
        qkv = {f"{attention}.{it}_proj": queries if it == "q" else keys for it in "qkv"}
        sparse = config.moe and index in config.moe.layers
        return Layer(
            attention_norm=self.scale(f"{prefix}.input_layernorm"),
            qkv=matrix(self._hidden, qkv, config.attention_bias or config.family.qkv_bias),
            head_norms=self._head_norms(attention) if config.family.head_norms else None,
            attention=AttentionSpec(config.windows[index] if config.windows else 0, rotary),
            output=matrix(queries, {f"{attention}.o_proj": self._hidden}, config.attention_bias),
            mlp_norm=self.scale(f"{prefix}.post_attention_layernorm"),
            mlp=self._experts(prefix) if sparse else self._dense(f"{prefix}.mlp"),
        )

    def _head_norms(self, prefix: str) -> Scale:
        size, counts = self._config.head_dim, {"q": len(self.heads), "k": len(self._kv_heads)}
        rows = [
            self._checkpoint.tensor(f"{prefix}.{name}_norm.weight", size).expand(count, size)
            for name, count in counts.items()
        ]
        return self._kernels.scale(torch.cat(rows))

    def _dense(self, prefix: str) -> Dense:
        inner, matrix = self._inner(self._config.intermediate_size), self.projections.matrix
        gate_up = {f"{prefix}.gate_proj": inner, f"{prefix}.up_proj": inner}
        return Dense(
            matrix(self._hidden, gate_up, self._config.mlp_bias, gated=True),
            matrix(inner, {f"{prefix}.down_proj": self._hidden}, self._config.mlp_bias),
        )

    def _experts(self, layer: str) -> Experts:
        moe, names = self._config.moe, self._config.family.experts
        assert moe and names
        hidden, inner, read = (
            self._hidden,
            self._inner(moe.inner_size),
            self.projections.weights,
        )
        prefix, count = f"{layer}.{names.block}", moe.experts
        each = [f"{prefix}.experts.{number}" for number in range(count)]
        ins = (
            read(hidden, {f"{it}.{names.gate}": inner, f"{it}.{names.up}": inner}) for it in each
        )
        outs = (read(inner, {f"{it}.{names.down}": hidden}) for it in each)
        return Experts(
            router=self._kernels.matrix(read(hidden, {f"{prefix}.gate": Span.whole(count)})),
            gate_up=self._kernels.stack(ins, count, gated=True),
            down=self._kernels.stack(outs, count, gated=False),
            top_k=moe.chosen,
            normalized=moe.normalized,
        )

    def _inner(self, size: int) -> Span:
        return Span.of(size, self._shard.part(size))
