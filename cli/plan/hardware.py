"""What the simulator knows of one server, and the file that describes one that is elsewhere."""

import json
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import pydantic
from pydantic import Field, NonNegativeFloat, PositiveInt

from common.latency.costs import KNEES, StepCosts
from common.latency.targets import LONE_STREAM
from common.settings import EngineSettings
from engine.config import SchedulerConfig

MAX_KV_TOKENS = 100_000_000
WORST_TENTH_SIGMAS = 1.755  # the mean of the top tenth of a normal distribution


@dataclass(frozen=True, kw_only=True)
class Hardware:
    costs: StepCosts
    scheduler: SchedulerConfig
    transfer_token_s: float = 0.0  # to send one token's KV to a decode node
    # Successive steps' times over their predictions. The simulator replays them in order.
    step_ratios: Sequence[float] = (1.0,)
    ratio_span_s: float = math.inf  # A longer step takes the mean of as many ratios as it spans.


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, strict=True)


class _StepCosts(_Strict):
    """As `kvrelay status --json` prints them."""

    base_s: NonNegativeFloat
    token_s: Annotated[list[NonNegativeFloat], Field(min_length=len(KNEES), max_length=len(KNEES))]
    stream_s: NonNegativeFloat
    prompt_pair_s: NonNegativeFloat
    context_token_s: NonNegativeFloat
    jitter: Annotated[float, Field(ge=0, le=1)]


class _HardwareFile(_Strict):
    version: Literal[1]
    description: str = ""
    step_costs: _StepCosts
    kv_tokens: Annotated[int, Field(ge=1, le=MAX_KV_TOKENS)]
    max_num_batched_tokens: PositiveInt
    transfer_token_s: NonNegativeFloat


def read_hardware(path: Path, settings: EngineSettings) -> Hardware:
    """The scheduler's flags override the file's sizes. Raises `ValueError`."""
    try:
        data = path.read_bytes()
        file = _HardwareFile.model_validate_json(data.decode(json.detect_encoding(data)))
    except UnicodeError:
        raise ValueError(f"{path} is not valid UTF-8") from None
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ValueError(": ".join(map(str, [path, *first["loc"], first["msg"]]))) from None
    terms = file.step_costs.model_dump()
    costs = StepCosts(token_s=tuple(terms.pop("token_s")), **terms)
    if not costs.step_s(LONE_STREAM):
        raise ValueError(f"{path}: step_costs: a step must take some time")
    chance, sigma = random.Random(0), math.log1p(costs.jitter) / WORST_TENTH_SIGMAS
    token_budget = settings.max_num_batched_tokens or file.max_num_batched_tokens
    return Hardware(
        costs=costs,
        scheduler=SchedulerConfig(
            num_blocks=settings.kv_blocks or file.kv_tokens // settings.block_size,
            block_size=settings.block_size,
            max_num_seqs=min(settings.max_num_seqs, token_budget),
            token_budget=token_budget,
            max_stall_tokens=settings.max_stall_tokens,
        ),
        transfer_token_s=file.transfer_token_s,
        step_ratios=[chance.lognormvariate(0, sigma) for _ in range(1000)],
    )
