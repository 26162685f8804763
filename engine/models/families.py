"""The tuned families, which llama.py runs, each as its differences from Llama."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExpertNames:
    """What a family's checkpoints call the parts of an MoE layer."""

    block: str  # the MoE module within a layer
    gate: str
    up: str
    down: str
    size_key: str  # the config's key for an expert's intermediate size


@dataclass(frozen=True)
class Family:
    biases: tuple[str, ...] = ()  # which of the keys "attention_bias" and "mlp_bias" it obeys
    qkv_bias: bool = False  # Q, K and V always have a bias, and no other projection has one.
    head_norms: bool = False  # QK norm: an RMSNorm on each query and key head
    windows: bool = False  # whether it obeys `sliding_window` and `layer_types`
    experts: ExpertNames | None = None


FAMILIES = {
    "llama": Family(biases=("attention_bias", "mlp_bias")),
    "mistral": Family(windows=True),
    "mixtral": Family(
        windows=True,
        experts=ExpertNames(
            "block_sparse_moe", gate="w1", up="w3", down="w2", size_key="intermediate_size"
        ),
    ),
    "qwen2": Family(qkv_bias=True, windows=True),
    "qwen3": Family(biases=("attention_bias",), head_norms=True, windows=True),
    "qwen3_moe": Family(
        biases=("attention_bias",),
        head_norms=True,
        windows=True,
        experts=ExpertNames(
            "mlp",
            gate="gate_proj",
            up="up_proj",
            down="down_proj",
            size_key="moe_intermediate_size",
        ),
    ),
}
# Vision-language models, and where each keeps its language model's weights.
TEXT_PREFIXES = {"idefics3": "model.text_model"}
VISION_PREFIXES = ("model.vision_model.", "model.connector.")  # of the tensors that vision.py reads
