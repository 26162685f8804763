"""One layer's MLP or experts. A rank holds a slice of each one's inner width, or whole experts."""

from engine.kernels.interface import Experts, Matrix, RouterSpec, Stack
from engine.models.families.family import StackedExperts
from engine.models.layers import MLP, MoE
from engine.models.projections import OutputRows, PickedRows, Span
from engine.models.weights.loader import WeightLoader


def load_mlp(loader: WeightLoader, prefix: str, size: int) -> MLP:
    config, matrix = loader.config, loader.projections.matrix
    inner = Span.of(size, loader.shard.part(size))
    gate_up: dict[str, OutputRows] = {f"{prefix}.gate_proj": inner, f"{prefix}.up_proj": inner}
    if config.fused_projections:
        gate_up = {f"{prefix}.gate_up_proj": PickedRows.joined(inner, inner)}
    return MLP(
        gate_up=matrix(loader.hidden, gate_up, biased=config.mlp_bias, gated=True),
        down=matrix(inner, {f"{prefix}.down_proj": loader.hidden}, biased=config.mlp_bias),
        activation=config.activation,
    )


def load_moe(loader: WeightLoader, layer: str, *, expert_parallel: bool) -> MoE:
    config, moe, names = loader.config, loader.config.mixture, loader.config.family.experts
    assert moe and names
    block, size = f"{layer}.{names.block}", moe.inner_size
    held = loader.shard.part(moe.experts) if expert_parallel else range(moe.experts)
    inner = Span.whole(size) if expert_parallel else Span.of(size, loader.shard.part(size))
    # --quantization leaves the router alone: it is small, and an error changes a token's route.
    if stacked := config.family.stacked_experts(loader.checkpoint, block, config):
        router, gate_up, down = _from_stacked(loader, stacked, block, held=held, inner=inner)
    else:
        hidden, stack = loader.hidden, loader.projections.stack
        weight = loader.matrices.read(f"{block}.gate", rows=moe.experts, inputs=hidden.size)
        experts = [f"{block}.experts.{number}" for number in held]
        gate_ups = [{f"{it}.{names.gate}": inner, f"{it}.{names.up}": inner} for it in experts]
        # In 16 bits, the sigmoids of hundreds of experts would often tie.
        router = (loader.kernels.exact_matrix if moe.choice_bias else loader.kernels.matrix)(weight)
        gate_up = stack(hidden, gate_ups, gated=True)
        down = stack(inner, [{f"{it}.{names.down}": hidden} for it in experts], gated=False)
    bias = None
    if moe.choice_bias:
        bias = loader.kernels.scale(
            loader.checkpoint.tensor(f"{block}.{moe.choice_bias}", moe.experts)
        )
    routing = RouterSpec(
        top_k=moe.chosen,
        normalized=moe.normalized,
        factor=moe.factor,
        bias=bias,
        groups=moe.groups,
        top_groups=moe.top_groups,
    )
    routed = Experts(
        router=router,
        routing=routing,
        gate_up=gate_up,
        down=down,
        activation=config.activation,
        first=held.start,
    )
    name, shared_gate = f"{block}.shared_experts", None
    if moe.shared_gate:
        name, outputs = f"{block}.shared_expert", {f"{block}.shared_expert_gate": Span.whole(1)}
        shared_gate = loader.projections.matrix(loader.hidden, outputs, biased=False)
    shared = load_mlp(loader, name, moe.shared_size) if moe.shared_size else None
    return MoE(routed, shared, shared_gate)


def _from_stacked(
    loader: WeightLoader, stacked: StackedExperts, block: str, *, held: range, inner: Span
) -> tuple[Matrix, Stack, Stack]:
    kernels, shard, hidden = loader.kernels, loader.projections.shard, loader.hidden
    rows, experts = PickedRows.joined(inner, inner), slice(held.start, held.stop)
    gate_up_biases = down_biases = None
    if stacked.gate_up_biases is not None:
        gate_up_biases = stacked.gate_up_biases[experts][:, rows.held]
    # The output is all-reduced, so only the rank with an expert's first slice adds its bias.
    if stacked.down_biases is not None and not inner.held.start:
        down_biases = stacked.down_biases[experts]
    gate_ups = (shard(block, stacked.gate_up(it), inputs=hidden, outputs=rows) for it in held)
    downs = (shard(block, stacked.down(it), inputs=inner, outputs=hidden) for it in held)
    return (
        kernels.matrix(stacked.router, stacked.router_bias),
        kernels.stack(gate_ups, len(held), gated=True, biases=gate_up_biases),
        kernels.stack(downs, len(held), gated=False, biases=down_biases),
    )
