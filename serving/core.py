"""What either role is built on."""

from dataclasses import dataclass

from common.telemetry import Telemetry
from engine.grammar import Grammars
from engine.loading import LoadedModel
from engine.loop import Engine
from serving.adapters import Adapters
from serving.ranks.leader import Ranks


@dataclass(frozen=True)
class Core:
    model: LoadedModel
    engine: Engine
    ranks: Ranks
    adapters: Adapters
    grammars: Grammars
    telemetry: Telemetry
