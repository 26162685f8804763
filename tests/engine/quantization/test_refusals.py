"""Configs that are refused before a tensor is read. `tests/formats` has damaged checkpoints."""

import shutil

import pytest

from common.errors import StartupError
from tests.engine.models.test_families import SMALL
from tests.engine.test_startup import edit, load
from tests.models import save_model

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = GPTQ | {"quant_method": "awq"}


def compressed(layout="pack-quantized", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4} | weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (
            {"quant_method": "bitsandbytes"},
            "quant_method is 'bitsandbytes', not one of: auto-round",
        ),
        (GPTQ | {"bits": 3}, "bits is 3, not one of: 4, 8"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ | {"group_size": 0}, "group_size is 0"),
        (GPTQ | {"rotation": "hadamard"}, "it has a rotation"),
        (GPTQ | {"dynamic": {"(": {}}}, "malformed"),
        (AWQ | {"version": "GEMV"}, "version is 'GEMV', not one of: gemm"),
        (AWQ | {"backend": "llm-awq"}, "backend is 'llm-awq'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt is 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "not two positive integers"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo is 'W4A8_AWQ'"),
        ({"quant_method": "compressed-tensors", "format": "int-quantized"}, "malformed"),
        (compressed("marlin-24"), "format is 'marlin-24'"),
        (compressed(num_bits=2), "num_bits is 2"),
        (compressed(type="float", group_size=64), "FP4 group_size is 64"),
        (compressed() | {"sparsity_config": {"format": "sparse-24"}}, "it has a sparsity_config"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "it has a transform_config"),
        ("awq", "quantization_config is not a JSON object"),
    ],
)
def test_an_unsupported_variant_is_refused_by_name(tiny, tmp_path, config, cause):
    edit(folder := shutil.copytree(tiny, tmp_path / "model"), quantization_config=config)
    with pytest.raises(StartupError, match=cause):
        load(folder)


def test_a_quantised_checkpoint_is_not_rounded_again(tiny, tmp_path):
    edit(folder := shutil.copytree(tiny, tmp_path / "model"), quantization_config=GPTQ)
    with pytest.raises(StartupError, match=r"already quantised \(gptq int4\): drop the flag"):
        load(folder, quantization="int8")


def test_only_a_tuned_family_is_quantised(tmp_path):
    folder = save_model(tmp_path, kind="gpt_neox", base=SMALL, intermediate_size=40)
    with pytest.raises(StartupError, match="--quantization needs a tuned family"):
        load(folder, quantization="int8")
    edit(tmp_path, quantization_config=GPTQ)
    with pytest.raises(StartupError, match="a quantised checkpoint needs a tuned family"):
        load(folder)
