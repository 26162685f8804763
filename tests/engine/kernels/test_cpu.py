import logging
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from common.errors import StartupError
from common.settings import EngineSettings
from engine.kernels.cpu import native
from engine.kernels.reference import ReferenceKernels
from engine.kernels.selector import select_kernels
from engine.quantization.weight import Format
from tests.engine.kernels import cpu_checks, quantized_checks
from tests.engine.steps import make_worker, random_prompts, run_shuffled, worst_error
from tests.models import save_family, save_lora, true_logits

CPU = torch.device("cpu")
SOURCES = Path(native.__file__).with_name("csrc")
x86_linux = pytest.mark.skipif(
    (platform.machine(), sys.platform) != ("x86_64", "linux"), reason="needs x86-64 Linux"
)


@pytest.mark.parametrize("model", ["tiny", "ragged"])
def test_the_reference_matches_transformers(request, model):
    folder, prompts = request.getfixturevalue(model), random_prompts(0, [100, 17, 1])
    worker = make_worker(folder, ReferenceKernels(CPU, torch.float32), torch.float32)
    expected = [true_logits(folder, prompt) for prompt in prompts]
    assert worst_error(run_shuffled(worker, prompts, seed=0), expected) < 1e-4


@pytest.mark.parametrize("dtype", cpu_checks.TOLERANCE)
@pytest.mark.parametrize(("model", "block_size"), [("tiny", 16), ("tiny", 48), ("ragged", 5)])
def test_the_c_kernels_match_the_reference(request, library, model, block_size, dtype):
    cpu_checks.matches_reference(library, request.getfixturevalue(model), dtype, block_size)


@pytest.mark.parametrize(("seed", "dtype"), list(enumerate(cpu_checks.TOLERANCE)))
@pytest.mark.parametrize("model", ["tiny", "ragged"])
def test_logits_are_bit_identical_however_they_are_computed(request, library, model, seed, dtype):
    cpu_checks.is_bit_identical(library, request.getfixturevalue(model), dtype, seed)


@pytest.mark.parametrize("dtype", cpu_checks.TOLERANCE)
def test_rope_and_the_kv_write_give_the_same_bits_fused_or_apart(library, ragged, dtype):
    cpu_checks.unfused_equals_fused(library, ragged, dtype)


@pytest.mark.parametrize("format", Format)
def test_any_quantised_matrix_multiplies_like_its_dequantised_values(library, format):
    quantized_checks.multiplies_any_weight(library, format)


def test_no_sum_of_integers_saturates_or_wraps_around(library):
    quantized_checks.never_saturates(library)
    quantized_checks.never_wraps(library)
    quantized_checks.attention_never_overflows(library)


@pytest.mark.parametrize("kv_cache_dtype", ["int8", "fp8"])
def test_an_8_bit_cache_holds_the_references_codes(library, kv_cache_dtype):
    quantized_checks.stores_and_attends_like_the_reference(library, kv_cache_dtype)


@pytest.fixture(scope="module")
def experts_and_adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")
    experts = save_family(folder / "experts", "qwen3_moe")
    return experts, save_lora(folder / "adapter", experts, target_modules=["q_proj", "o_proj"])


@pytest.mark.parametrize("quantization", ["int8", "int4", "fp8"])
def test_quantised_experts_and_lora_match_the_reference(library, experts_and_adapter, quantization):
    folder, adapter = experts_and_adapter
    cpu_checks.matches_reference(
        library, folder, torch.float32, 5, [adapter, ""], quantization=quantization
    )


@pytest.mark.parametrize(("weights", "kv"), [("int8", "fp8"), ("int4", "int8")])
def test_quantised_logits_are_bit_identical_too(library, tiny, weights, kv):
    cpu_checks.is_bit_identical(
        library, tiny, torch.bfloat16, seed=0, quantization=weights, kv_cache_dtype=kv
    )


def test_the_c_sampler_picks_what_the_reference_picks(library):
    cpu_checks.samples_like_the_reference(library)


@x86_linux
@pytest.mark.slow
def test_every_instruction_set_passes_under_address_sanitizer(
    tiny, ragged, experts_and_adapter, tmp_path
):
    """Where the CPU lacks AVX-512 or VNNI, their intrinsics are emulated."""
    sources = [SOURCES / f"{name}.c" for name in ("run", *native.INSTRUCTION_SETS)]
    flags = ["-O1", "-fsanitize=address", "-fopenmp", "-ffp-contract=off", "-fPIC", f"-I{SOURCES}"]
    flags.append("-DUNROLLED=")  # Unrolled tiles take minutes to compile with the sanitizer.
    units = {file.stem: [file] for file in sources}
    if "avx512_vnni" not in Path("/proc/cpuinfo").read_text():
        emulated = Path(__file__).with_name("avx512_on_avx2.c")
        units["avx512"] = [emulated, "-DISA=kvrelay_avx512"]
        units["vnni"] = [emulated, "-DISA=kvrelay_vnni", "-DVNNI=1"]
        flags += ["-mavx2", "-mfma", "-mf16c", "-Wno-psabi", "-D__builtin_cpu_supports(x)=1"]
    builds = [
        subprocess.Popen(["gcc", *flags, "-c", *unit, "-o", f"{name}.o"], cwd=tmp_path)
        for name, unit in units.items()
    ]
    assert [build.wait() for build in builds] == [0] * len(units)
    experts, adapter = experts_and_adapter
    built = tmp_path / "kernels.so"
    subprocess.check_call(["gcc", *flags, "-shared", *tmp_path.glob("*.o"), "-o", built, "-lm"])
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "tests.engine.kernels.cpu_checks",
            built,
            tiny,
            ragged,
            experts,
            adapter,
            *(
                save_family(tmp_path / it, it)
                for it in ("gemma3_text", "gpt_oss", "deepseek_v3", "qwen3_5_text", "qwen3_next")
            ),
        ],
        env=os.environ | {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]


@x86_linux
def test_the_c_kernels_are_built_and_are_the_default():
    assert select_kernels(EngineSettings(), CPU, torch.bfloat16, 1).name in native.INSTRUCTION_SETS


def test_without_the_extension_the_reference_runs_and_one_line_says_why(monkeypatch, caplog):
    monkeypatch.setattr(native.importlib.util, "find_spec", lambda _: None)
    with caplog.at_level(logging.INFO):
        assert select_kernels(EngineSettings(), CPU, torch.float32, 1).name == "reference"
    (line,) = caplog.messages
    assert "not built" in line
    with pytest.raises(StartupError, match=r"--kernels avx2.*not built"):
        select_kernels(EngineSettings(kernels="avx2"), CPU, torch.float32, 1)
