"""The multi-token prediction (MTP) layer of DeepSeek-V3, GLM-4.5, Qwen3-Next and Qwen3.5.

It is one more decoder layer. From the model's final hidden state at a position, and the token that
follows, it predicts the token after that. Its own output then stands in for the model's state.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from engine.distributed.tp_group import TPGroup
from engine.kernels.interface import Kernels, Ops, Rows
from engine.models.checkpoint import Checkpoint
from engine.models.layers import MoE
from engine.models.llama import Llama
from engine.models.projections import Span
from engine.models.weights.decoder import load_layer, load_vocabulary
from engine.models.weights.loader import WeightLoader


class Names(NamedTuple):
    layer: str
    token_norm: str
    state_norm: str
    projection: str
    final_norm: str


QWEN = Names(
    "mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"
)


def find_layer(checkpoint: Checkpoint) -> Names | None:
    """What the checkpoint calls the parts of its first MTP layer, if it has one."""
    layer = f"model.layers.{checkpoint.config.get('num_hidden_layers')}"
    parts = ("enorm", "hnorm", "eh_proj", "shared_head.norm")
    deepseek = Names(layer, *(f"{layer}.{part}" for part in parts))
    return next((it for it in (deepseek, QWEN) if f"{it.token_norm}.weight" in checkpoint), None)


class PredictionLayer:
    """A `Model`. It reads a state for each row from `inputs`, and leaves its own in `outputs`."""

    replayable = paddable = True

    def __init__(
        self, target: Llama, checkpoint: Checkpoint, kernels: Kernels, quantization: str | None
    ) -> None:
        config, names = replace(target.config, windows=()), find_layer(checkpoint)
        assert names and target.kept_states is not None
        loader = WeightLoader(config, checkpoint, kernels, TPGroup(), quantization)
        self._embedding, self._lm_head = target.whole_vocabulary() or load_vocabulary(loader)
        self._token_norm, self._final_norm = map(loader.norm, (names.token_norm, names.final_norm))
        state_scale = loader.norm_weight(names.state_norm, config.hidden_size)
        self._state_scale, self._eps = state_scale.to(target.kept_states), config.norm_eps
        self._projection = loader.projections.matrix(
            Span.whole(2 * config.hidden_size), {names.projection: loader.hidden}, biased=False
        )
        self._layer = load_layer(
            loader,
            names.layer,
            window=0,
            rotary=kernels.rotary_table(config.rope_full.table(target.context_length)),
            is_sparse=f"{names.layer}.mlp.gate" in loader.matrices,
            expert_parallel=False,
        )
        self.heads, self.context_length = config.heads, target.context_length
        self.target_states = target.kept_states
        self.inputs, self.outputs = (torch.zeros_like(target.kept_states) for _ in range(2))

    def weights(self) -> list[object]:
        norms = [self._token_norm, self._state_scale, self._final_norm]
        return [self._embedding, self._lm_head, self._projection, self._layer, *norms]

    def forward(self, ops: Ops) -> tuple[Rows, Rows]:
        layer, x = self._layer, ops.embed(self._embedding)
        joined = ops.call(self._join, self._token_norm(ops, x), width=2 * self.inputs.shape[1])
        ops.multiply(x, 0.0)  # From here on, the embeddings' rows hold the residual stream.
        ops.add_linear(x, joined, self._projection)
        attended = layer.attention(ops, layer.attention_norm(ops, x), 0)
        x, attended = ops.select(x), ops.select(attended)
        ops.add_linear(x, attended, layer.attention.output)
        normed = layer.mlp_norm(ops, x)
        if isinstance(layer.mlp, MoE):
            layer.mlp.add_to(ops, x, normed)
        else:
            ops.add_linear(x, layer.mlp(ops, normed), layer.mlp.down)
        states = self._final_norm(ops, x)
        ops.call(lambda rows: self.outputs[: len(rows)].copy_(rows), states)
        return states, ops.linear(states, self._lm_head)

    def _join(self, tokens: Tensor) -> Tensor:
        states = self.inputs[: len(tokens)]
        states = functional.rms_norm(states, states.shape[1:], self._state_scale, self._eps)
        return torch.cat([tokens, states.to(tokens.dtype)], dim=1)
