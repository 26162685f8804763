"""One Gated DeltaNet layer. A rank runs the heads that share the pool with its KV heads.

Ranks that hold the same KV head run the same recurrence, and divide its gate and its output.
"""

import torch

from engine.models.layers import DeltaNet, HeadNorm
from engine.models.projections import OutputRows, PickedRows, Span
from engine.models.weights.loader import WeightLoader


def load_delta_net(loader: WeightLoader, prefix: str) -> DeltaNet:
    config, net, kernels = loader.config, loader.config.delta_net, loader.kernels
    assert net
    read, matrix = loader.checkpoint.tensor, loader.projections.matrix
    shares, per_share = (
        slice(loader.kv_heads.start, loader.kv_heads.stop),
        net.value_heads // config.kv_heads,
    )
    heads = slice(shares.start * per_share, shares.stop * per_share)
    own = loader.shard.query_heads(net.value_heads, config.kv_heads)
    outputs = Span.of(net.value_heads, own, unit=net.value_dim)

    def by_share(*parts: torch.Tensor) -> torch.Tensor:
        return torch.cat([it.reshape(config.kv_heads, -1) for it in parts], 1)[shares].flatten()

    widths = [net.key_heads * net.key_dim] * 2 + [outputs.size]
    channels = by_share(*torch.arange(sum(widths)).split(widths))
    qkv: dict[str, OutputRows] = {f"{prefix}.in_proj_qkv": PickedRows(sum(widths), channels)}
    z: dict[str, OutputRows] = {f"{prefix}.in_proj_z": outputs}
    gates: dict[str, OutputRows] = {
        f"{prefix}.in_proj_{it}": Span(net.value_heads, heads) for it in "ba"
    }
    if net.interleaved:
        name, size = f"{prefix}.in_proj_qkvz", sum(widths) + outputs.size
        *qkv_rows, z_rows = _deinterleave([*widths, outputs.size], net.key_heads)
        qkv = {name: PickedRows(size, by_share(*qkv_rows))}
        z = {name: PickedRows(size, z_rows[outputs.held])}
        rows = torch.cat([it[heads] for it in _deinterleave([net.value_heads] * 2, net.key_heads)])
        gates = {f"{prefix}.in_proj_ba": PickedRows(2 * net.value_heads, rows)}

    conv = read(f"{prefix}.conv1d.weight", sum(widths), 1, net.conv_width)
    log_rates, biases = (read(f"{prefix}.{it}", net.value_heads) for it in ("A_log", "dt_bias"))
    rates = torch.stack([-log_rates.double().exp(), biases.double()])
    scales = read(f"{prefix}.norm.weight", net.value_dim).repeat(len(own), 1)
    first = (own.start - heads.start) * net.value_dim
    return DeltaNet(
        qkv=matrix(loader.hidden, qkv, biased=False),
        conv=kernels.scale(conv[channels, 0].T.contiguous()),
        gates=matrix(loader.hidden, gates, biased=False),
        rates=kernels.scale(rates[:, heads].contiguous()),
        norm=HeadNorm(kernels.scale(scales), config.norm_eps, first=first),
        columns=range(first, first + len(outputs)),
        z=matrix(loader.hidden, z, biased=False),
        output=matrix(outputs, {f"{prefix}.out_proj": loader.hidden}, biased=False),
    )


def _deinterleave(widths: list[int], key_heads: int) -> list[torch.Tensor]:
    """The rows of each part of a projection that holds all of one key head's, then the next's."""
    by_head = torch.arange(sum(widths)).view(key_heads, -1)
    return [it.flatten() for it in by_head.split([width // key_heads for width in widths], dim=1)]
