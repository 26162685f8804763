"""One layer's attention: this rank's query heads, and the KV heads that they read."""

import torch

from engine.kernels.interface import AttentionSpec, RotaryTable
from engine.models.layers import Attention, HeadNorm, LatentAttention, Norm, NormAcrossRanks
from engine.models.projections import OutputRows, PickedRows, Span
from engine.models.weights.loader import WeightLoader
from engine.quantization.weight import Weight

LATENT_NORM_EPS = 1e-6  # MLA's inner norms do not take the config's.


def load_attention(
    loader: WeightLoader, prefix: str, *, window: int, rotary: RotaryTable
) -> Attention:
    config, matrix = loader.config, loader.projections.matrix
    queries = Span.of(config.heads, loader.heads, unit=config.head_dim)
    keys = Span.of(config.kv_heads, loader.kv_heads, unit=config.head_dim)
    qkv: dict[str, OutputRows] = {
        f"{prefix}.{it}_proj": queries if it == "q" else keys for it in "qkv"
    }
    if config.fused_projections:
        qkv = {f"{prefix}.qkv_proj": PickedRows.joined(queries, keys, keys)}
    sinks, gate = None, None
    biased = config.attention_bias or config.family.qkv_bias
    if config.attention_gate:  # Each head's gates follow its query.
        name, size = f"{prefix}.q_proj", 2 * queries.size
        rows = torch.arange(size).view(config.heads, 2, -1).transpose(0, 1).flatten(1)
        qkv[name], gate_rows = (PickedRows(size, it[queries.held]) for it in rows)
        gate = matrix(loader.hidden, {name: gate_rows}, biased=biased)
    if config.sinks:
        whole = loader.checkpoint.tensor(f"{prefix}.sinks", config.heads)
        sinks = loader.kernels.scale(whole[loader.heads.start : loader.heads.stop])
    return Attention(
        qkv=matrix(loader.hidden, qkv, biased=biased),
        qk_norms=_qk_norms(loader, prefix, {"q": queries, "k": keys}),
        rotary=rotary,
        spec=AttentionSpec(window, scale=config.attention_scale, sinks=sinks),
        gate=gate,
        output=matrix(queries, {f"{prefix}.o_proj": loader.hidden}, biased=config.attention_bias),
    )


def load_latent_attention(
    loader: WeightLoader, prefix: str, *, window: int, rotary: RotaryTable
) -> LatentAttention:
    config, kernels, matrix = loader.config, loader.kernels, loader.projections.matrix
    mla, hidden, biased = config.mla, loader.hidden, config.attention_bias
    assert mla
    # The kernels rotate a head's first items, and pair the first half of those with the second.
    pairs = torch.arange(mla.rotary)
    pairs = pairs.view(-1, 2).T.flatten() if mla.interleaved else pairs
    key_rows = PickedRows(
        config.head_dim, torch.cat([mla.latent + pairs, torch.arange(mla.latent)])
    )
    latent_scale = loader.norm_weight(f"{prefix}.kv_a_layernorm", mla.latent)

    query_input, query_name, query_down = hidden, f"{prefix}.q_proj", None
    if mla.query_rank:
        query_input, query_name = Span.whole(mla.query_rank), f"{prefix}.q_b_proj"
        scale = kernels.scale(loader.norm_weight(f"{prefix}.q_a_layernorm", mla.query_rank))
        down = matrix(hidden, {f"{prefix}.q_a_proj": query_input}, biased=biased)
        query_down = (down, Norm(scale, LATENT_NORM_EPS))
    queries = Span.of(config.heads, loader.heads, unit=mla.unrotated + mla.rotary)

    to_keys, to_values = _up_projections(loader, prefix).split([mla.unrotated, mla.value], dim=1)
    absorb_keys = to_keys.new_zeros(len(to_keys), config.head_dim, mla.unrotated + mla.rotary)
    absorb_keys[:, torch.arange(mla.rotary), mla.unrotated + pairs] = 1  # The rotary part passes.
    absorb_keys[:, mla.rotary :, : mla.unrotated] = to_keys.mT
    values = Span.of(config.heads, loader.heads, unit=mla.value)
    return LatentAttention(
        key=matrix(hidden, {f"{prefix}.kv_a_proj_with_mqa": key_rows}, biased=biased),
        latent_norm=HeadNorm(kernels.scale(latent_scale[None]), LATENT_NORM_EPS, first=mla.rotary),
        query_down=query_down,
        query=matrix(query_input, {query_name: queries}, biased=False),
        absorb_keys=kernels.stack(absorb_keys, len(loader.heads), gated=False),
        values=kernels.stack(to_values, len(loader.heads), gated=False),
        rotary=rotary,
        spec=AttentionSpec(window, scale=config.attention_scale),
        output=matrix(values, {f"{prefix}.o_proj": hidden}, biased=biased),
    )


def _up_projections(loader: WeightLoader, prefix: str) -> torch.Tensor:
    """[head, key and value, latent], dequantised, because the key's part is used transposed."""
    mla, heads = loader.config.mla, loader.heads
    assert mla
    rows = Span.of(loader.config.heads, heads, unit=mla.unrotated + mla.value)
    whole = loader.matrices.read(f"{prefix}.kv_b_proj", rows=rows.size, inputs=mla.latent)
    held = whole.rows(rows.held).dequantize() if isinstance(whole, Weight) else whole[rows.held]
    return held.reshape(len(heads), -1, mla.latent)


def _qk_norms(
    loader: WeightLoader, prefix: str, spans: dict[str, Span]
) -> list[HeadNorm | NormAcrossRanks]:
    config, scale, size = loader.config, loader.kernels.scale, loader.config.head_dim
    if config.family.head_norms:
        rows = [
            loader.norm_weight(f"{prefix}.{name}_norm", size).expand(len(span) // size, size)
            for name, span in spans.items()
        ]
        return [HeadNorm(scale(torch.cat(rows)), config.norm_eps)]
    norms: list[HeadNorm | NormAcrossRanks] = []
    for name, span in spans.items() if config.whole_qk_norm else ():
        weights = loader.norm_weight(f"{prefix}.{name}_norm", span.size)[None, span.held]
        norm = HeadNorm(
            scale(weights), config.norm_eps, first=0 if name == "q" else len(spans["q"])
        )
        copies = 1 if name == "q" else loader.shard.among_replicas(config.kv_heads).ranks
        across = NormAcrossRanks(norm, 1 / (span.size * copies), loader.tp_group)
        norms.append(norm if loader.shard.ranks == 1 else across)
    return norms
