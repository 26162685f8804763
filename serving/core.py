"""What either role is built on."""

from dataclasses import dataclass

from common.observability.telemetry import Telemetry
from engine.engine import Engine
from engine.startup import LoadedModel
from engine.structured_output.matcher import Grammars
from serving.adapters import Adapters
from serving.tensor_parallel.leader import Ranks


@dataclass(frozen=True)
class Core:
    model: LoadedModel
    engine: Engine
    ranks: Ranks
    adapters: Adapters
    grammars: Grammars
    telemetry: Telemetry
