"""Mistral: a sliding window. Mixtral: that, and a mixture of experts."""

from engine.models.families.family import ExpertNames, Family

EXPERT_NAMES = ExpertNames("block_sparse_moe", gate="w1", up="w3", down="w2")
MISTRAL = Family(biases=(), windows=True)
MIXTRAL = Family(biases=(), windows=True, experts=EXPERT_NAMES)
