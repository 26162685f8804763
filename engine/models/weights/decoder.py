"""The embedding, the layers and the LM head."""

import torch
from torch.nn import functional

from common.observability.logs import progress
from engine.distributed.sharding import Shard
from engine.kernels.interface import AnyWeight, Matrix, RotaryTable
from engine.kv_cache.groups import RECURRENT
from engine.models.layers import Attention, DeltaNet, LatentAttention, Layer, Norm
from engine.models.weights.attention import load_attention, load_latent_attention
from engine.models.weights.delta_net import load_delta_net
from engine.models.weights.loader import WeightLoader
from engine.models.weights.mlp import load_mlp, load_moe
from engine.quantization.weight import Weight


def load_vocabulary(loader: WeightLoader) -> tuple[Matrix, Matrix]:
    """The whole embedding, and this rank's slice of the LM head.

    If the model has no head, the embedding stands in for it, so that steps run as usual.
    """
    config, matrices, name = loader.config, loader.matrices, loader.embedding_name
    shape = {"rows": config.vocab_size, "inputs": config.hidden_size}
    head = embedding = matrices.read(name, **shape)
    table = loader.kernels.matrix(matrices.rounded(name, embedding))
    if loader.head_name in matrices or (loader.has_lm_head and not config.tied_head):
        head = matrices.read(name := loader.head_name, **shape)
    if loader.shard.ranks == 1 and _same(head, embedding):
        return table, table
    head = matrices.rounded(name, _vocabulary_shard(head, loader.shard))
    return table, loader.kernels.matrix(head)


def load_final_norm(loader: WeightLoader) -> Norm:
    return loader.norm(f"{loader.config.prefix}.norm")


def load_layers(loader: WeightLoader, context_length: int, *, expert_parallel: bool) -> list[Layer]:
    config, layers = loader.config, []
    tables = {
        rope: loader.kernels.rotary_table(rope.table(context_length))
        for rope in {config.rope_full, config.rope_sliding}
    }
    windows = config.kv_spec().windows
    for index in progress(range(config.layers), "loading layers"):
        window = windows[index]
        rotary = tables[config.rope_sliding if window else config.rope_full]
        layer = load_layer(
            loader,
            f"{config.prefix}.layers.{index}",
            window=window,
            rotary=rotary,
            is_sparse=bool(config.mixture and index in config.mixture.layers),
            expert_parallel=expert_parallel,
        )
        layers.append(layer)
    return layers


def load_layer(
    loader: WeightLoader,
    prefix: str,
    *,
    window: int,
    rotary: RotaryTable,
    is_sparse: bool,
    expert_parallel: bool,
) -> Layer:
    config = loader.config
    attention: Attention | LatentAttention | DeltaNet
    if window == RECURRENT:
        attention = load_delta_net(loader, f"{prefix}.linear_attn")
    else:
        load = load_latent_attention if config.mla else load_attention
        attention = load(loader, f"{prefix}.self_attn", window=window, rotary=rotary)
    second_norm, is_sandwich = loader.norm(f"{prefix}.post_attention_layernorm"), config.post_norms
    return Layer(
        attention_norm=loader.norm(f"{prefix}.input_layernorm"),
        attention=attention,
        after_attention=second_norm if is_sandwich else None,
        mlp_norm=loader.norm(f"{prefix}.pre_feedforward_layernorm") if is_sandwich else second_norm,
        mlp=(
            load_moe(loader, prefix, expert_parallel=expert_parallel)
            if is_sparse
            else load_mlp(loader, f"{prefix}.mlp", config.intermediate_size)
        ),
        after_mlp=loader.norm(f"{prefix}.post_feedforward_layernorm") if is_sandwich else None,
    )


def _vocabulary_shard(head: AnyWeight, shard: Shard) -> AnyWeight:
    """An all-gather needs the same size on every rank, so the last shards may be padded."""
    rows = -(-len(head) // shard.ranks)
    first = shard.rank * rows
    if isinstance(head, Weight):
        return head.rows(torch.arange(first, first + rows).clamp_(max=len(head) - 1))
    part = head[first:][:rows]
    return part if len(part) == rows else functional.pad(part, (0, 0, 0, rows - len(part)))


def _same(one: AnyWeight, other: AnyWeight) -> bool:
    if isinstance(one, Weight) or isinstance(other, Weight):
        return one is other
    return one is other or torch.equal(one, other)
