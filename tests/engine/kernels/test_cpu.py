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
from tests.engine.kernels import cpu_checks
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


def test_the_c_sampler_picks_what_the_reference_picks(library):
    cpu_checks.samples_like_the_reference(library)


@x86_linux
@pytest.mark.slow
def test_both_instruction_sets_pass_under_address_sanitizer(tiny, ragged, tmp_path):
    """Where the CPU lacks AVX-512, its intrinsics are emulated."""
    sources = [SOURCES / "run.c", SOURCES / "avx2.c", SOURCES / "avx512.c"]
    flags = ["-O1", "-fsanitize=address", "-fopenmp", "-ffp-contract=off", "-fPIC", f"-I{SOURCES}"]
    if "avx512f" not in Path("/proc/cpuinfo").read_text():
        sources[-1] = Path(__file__).with_name("avx512_on_avx2.c")
        flags += ["-mavx2", "-mfma", "-mf16c", "-Wno-psabi", "-D__builtin_cpu_supports(x)=1"]
    builds = [subprocess.Popen(["gcc", *flags, "-c", file], cwd=tmp_path) for file in sources]
    assert [build.wait() for build in builds] == [0, 0, 0]
    experts = save_family(tmp_path / "experts", "qwen3_moe")
    adapter = save_lora(tmp_path / "adapter", experts, target_modules=["q_proj", "o_proj"])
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
