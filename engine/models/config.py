"""What a tuned model is made of, whichever family's config.json described it."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from engine.kernels.interface import SILU, Activation
from engine.kv_cache.spec import KVSpec
from engine.kv_cache.state_shape import StateShape
from engine.models.families.family import Family
from engine.models.rope import Rope


@dataclass(frozen=True)
class MoEConfig:
    experts: int
    chosen: int  # top-k: the experts that each token is routed to
    normalized: bool
    inner_size: int
    layers: tuple[int, ...]  # the indices of the MoE layers
    # These four are `RouterSpec`'s. The first is the bias's name within the MoE module.
    choice_bias: str = ""
    factor: float = 1.0
    groups: int = 1
    top_groups: int = 1
    shared_size: int = 0  # the inner size of the shared experts, which every token takes
    shared_gate: bool = False  # whether a sigmoid gate weighs their output


@dataclass(frozen=True, kw_only=True)
class LatentConfig:
    """The sizes of multi-head latent attention (MLA)."""

    query_rank: int  # 0 if the queries are projected in one step
    latent: int
    rotary: int  # of a query or key
    unrotated: int
    value: int
    interleaved: bool  # whether a checkpoint's rotary pairs are neighbours


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig:
    """The sizes of a Gated DeltaNet layer."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    interleaved: bool  # whether a checkpoint fuses the input projections, a key head at a time

    def state_shape(self, kv_heads: int) -> StateShape:
        return StateShape(
            key_heads=self.key_heads // kv_heads,
            value_heads=self.value_heads // kv_heads,
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            conv_width=self.conv_width,
        )


@dataclass(frozen=True)
class ModelConfig:
    """The fingerprint hashes the names of these fields, and of those of their parts."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    attention_bias: bool
    mlp_bias: bool
    tied_head: bool
    context_length: int
    # The fingerprint has `rope`, not the frequencies, whose last bits may differ between machines.
    rope: dict[str, Any]
    rope_full: Rope
    rope_sliding: Rope  # for the layers that have a sliding window
    family: Family
    prefix: str = "model"
    windows: tuple[int, ...] = ()  # as in `KVSpec`; empty if all layers have full attention
    mixture: MoEConfig | None = None
    mla: LatentConfig | None = None
    delta_net: DeltaNetConfig | None = None  # for the layers whose window is `RECURRENT`
    activation: Activation = SILU
    attention_scale: float = 0.0  # 0 stands for head_dim ** -0.5
    sinks: bool = False
    attention_gate: bool = False  # q_proj also gives a sigmoid gate for each item of the output.
    whole_qk_norm: bool = False  # one RMSNorm over all query heads, and one over all key heads
    post_norms: bool = False  # Attention and the MLP are each normalised after as well as before.
    norm_offset: float = 0.0  # added to every norm's weight
    fused_projections: bool = False  # The checkpoint has qkv_proj and gate_up_proj.
    embedding_factor: float = 1.0  # for tokens, but not for an adapter's virtual tokens
    input_factor: float = 1.0  # for both
    logit_factor: float = 1.0

    def kv_spec(self) -> KVSpec:
        return KVSpec(
            windows=self.windows or (0,) * self.layers,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            latent=self.mla.latent if self.mla else 0,
            state=self.delta_net.state_shape(self.kv_heads) if self.delta_net else None,
        )

    def architecture(self) -> dict[str, Any]:
        """What the fingerprint hashes. Defaults are left out, so adding a field changes no hash."""
        hashed = {name: it for name, it in _changed(self).items() if not name.startswith("rope_")}
        del hashed["family"]
        if (traits := self.family.traits()) != Family().traits():
            hashed["family"] = traits
        return hashed


def _changed(config: Any) -> dict[str, Any]:
    values = ((field, getattr(config, field.name)) for field in dataclasses.fields(config))
    return {
        field.name: _changed(value) if dataclasses.is_dataclass(value) else value
        for field, value in values
        if value != field.default
    }
