"""What either role is built on."""

from dataclasses import dataclass

from common.observability.telemetry import Telemetry
from engine.engine import Engine
from engine.startup import LoadedModel
from engine.structured_output.matcher import Grammars
from serving.adapters import AdapterRegistry
from serving.tensor_parallel.leader import TPLeader


@dataclass(frozen=True)
class ServerCore:
    model: LoadedModel
    engine: Engine
    ranks: TPLeader
    adapters: AdapterRegistry
    grammars: Grammars
    telemetry: Telemetry
