"""The Llama architecture."""

from dataclasses import dataclass

import torch

from common.logs import progress
from engine.checkpoint import Checkpoint
from engine.kernels.interface import Attention, Kernels, Matrix, Ops, Rows, Scale
from engine.models.config import ModelConfig

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Layer:
    attention_norm: Scale
    qkv: Matrix
    output: Matrix
    mlp_norm: Scale
    gate_up: Matrix
    down: Matrix


class Llama:
    def __init__(
        self, config: ModelConfig, checkpoint: Checkpoint, kernels: Kernels, context_length: int
    ) -> None:
        self.attention = Attention(config.heads, config.rotary_table(context_length))
        self._eps = config.norm_eps
        table_shape = (config.vocab_size, config.hidden_size)
        embedding = checkpoint.tensor(EMBEDDING, *table_shape)
        self._embedding = self._head = kernels.matrix(embedding)
        if HEAD in checkpoint or not config.tied_head:
            head = checkpoint.tensor(HEAD, *table_shape)
            if not torch.equal(head, embedding):
                self._head = kernels.matrix(head)
        self._norm = kernels.scale(checkpoint.tensor("model.norm.weight", config.hidden_size))
        self._layers = [
            _load_layer(f"model.layers.{index}", config, checkpoint, kernels)
            for index in progress(range(config.layers), "loading layers")
        ]

    def forward(self, ops: Ops) -> tuple[Rows, Rows]:
        x = ops.embed(self._embedding)
        for index, layer in enumerate(self._layers):
            qkv = ops.linear(ops.norm(x, layer.attention_norm, self._eps), layer.qkv)
            attended = ops.attend(qkv, index)
            if layer is self._layers[-1]:  # All KV is written, so only rows that sample go on.
                x, attended = ops.select(x), ops.select(attended)
            ops.add_linear(x, attended, layer.output)
            hidden = ops.gated(ops.norm(x, layer.mlp_norm, self._eps), layer.gate_up)
            ops.add_linear(x, hidden, layer.down)
        states = ops.norm(x, self._norm, self._eps)
        return states, ops.linear(states, self._head)


def _load_layer(
    prefix: str, config: ModelConfig, checkpoint: Checkpoint, kernels: Kernels
) -> Layer:
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim

    def scale(name: str) -> Scale:
        return kernels.scale(checkpoint.tensor(f"{prefix}.{name}.weight", hidden))

    def stack(block: str, inputs: int, **outputs: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Projections of the same input, as one matrix and one bias."""
        parts = {f"{prefix}.{block}.{name}_proj": size for name, size in outputs.items()}
        weight = torch.cat([checkpoint.tensor(f"{p}.weight", n, inputs) for p, n in parts.items()])
        if not (config.mlp_bias if block == "mlp" else config.attention_bias):
            return weight, None
        return weight, torch.cat([checkpoint.tensor(f"{p}.bias", n) for p, n in parts.items()])

    return Layer(
        attention_norm=scale("input_layernorm"),
        qkv=kernels.matrix(*stack("self_attn", hidden, q=queries, k=keys, v=keys)),
        output=kernels.matrix(*stack("self_attn", queries, o=hidden)),
        mlp_norm=scale("post_attention_layernorm"),
        gate_up=kernels.gated_matrix(*stack("mlp", hidden, gate=inner, up=inner)),
        down=kernels.matrix(*stack("mlp", inner, down=hidden)),
    )
