"""The parts that both roles are built on."""

from dataclasses import dataclass

from common.observability.telemetry import Telemetry
from engine.client import EngineClient
from engine.config import ModelInfo
from serving.adapters import AdapterRegistry
from serving.ranks import Ranks
from serving.tiers.tiers import Tiers
from serving.weights.served import ServedWeights


@dataclass(frozen=True, kw_only=True)
class ServerCore:
    model: ModelInfo
    weights: ServedWeights
    engine: EngineClient
    ranks: Ranks
    tiers: Tiers
    adapters: AdapterRegistry
    telemetry: Telemetry
