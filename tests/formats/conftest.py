import os
import subprocess
from pathlib import Path

import pytest

from tests.formats import writers
from tests.models import save_model

WRITERS_PYTHON = Path(__file__).parents[2] / ".venv/writers/bin/python"
# Two FP8 blocks wide. Small weights keep the model from amplifying the rounding of activations.
SIZES = {"hidden_size": 256, "intermediate_size": 256, "spread": 0.05}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}


def written(model, out, *names):
    command = [WRITERS_PYTHON, writers.__file__, model, out, *names]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run(command, cwd=out, env=offline, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return out


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    """A folder that has a checkpoint in every format."""
    model = save_model(tmp_path_factory.mktemp("dense"), **SIZES)
    return written(model, tmp_path_factory.mktemp("formats"), *writers.NAMES)


@pytest.fixture(scope="session")
def experts(tmp_path_factory):
    """Every token takes every expert, so that rounding cannot change a route."""
    model = save_model(tmp_path_factory.mktemp("experts"), kind="qwen3_moe", **SIZES, **EXPERTS)
    return written(model, tmp_path_factory.mktemp("formats"), "AWQ", "fp8 by block")
