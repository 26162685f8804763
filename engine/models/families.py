"""The families that run on the tuned path, each as its differences from Llama."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExpertNames:
    block: str  # within a layer
    gate: str
    up: str
    down: str
    size_key: str  # in the configuration, for an expert's inner size


@dataclass(frozen=True)
class Family:
    biases: tuple[str, ...] = ()  # of "attention_bias" and "mlp_bias", the keys that it obeys
    qkv_bias: bool = False  # always, and on no other projection
    head_norms: bool = False  # on each head of the queries and keys
    windows: bool = False  # It obeys `sliding_window` and `layer_types`.
    experts: ExpertNames | None = None


FAMILIES = {
    "llama": Family(biases=("attention_bias", "mlp_bias")),
    "mistral": Family(windows=True),
    "mixtral": Family(
        windows=True, experts=ExpertNames("block_sparse_moe", "w1", "w3", "w2", "intermediate_size")
    ),
    "qwen2": Family(qkv_bias=True, windows=True),
    "qwen3": Family(biases=("attention_bias",), head_norms=True, windows=True),
    "qwen3_moe": Family(
        biases=("attention_bias",),
        head_norms=True,
        windows=True,
        experts=ExpertNames("mlp", "gate_proj", "up_proj", "down_proj", "moe_intermediate_size"),
    ),
}
# Models with images, and where each keeps its language model's weights.
TEXT_PREFIXES = {"idefics3": "model.text_model"}
