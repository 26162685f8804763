"""The CPU kernels' checks, as functions, so that they can also run under AddressSanitizer."""

import itertools
import sys
from functools import partial

import torch

from engine.kernels.cpu.native import INSTRUCTION_SETS, Kind, Library
from engine.kernels.cpu.runner import CpuKernels
from engine.kernels.reference import ReferenceKernels
from engine.quantization.weight import Format
from tests.engine.kernels import quantized_checks
from tests.engine.steps import (
    compare_with_reference_sampler,
    fused_and_unfused,
    make_worker,
    random_prompts,
    relative_error,
    run_shuffled,
)

# The reference also rounds activations to the 16-bit type, so most of the difference is its error.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 0.01, torch.bfloat16: 0.05}


def matches_reference(library, folder, dtype, block_size, adapters=(), **quantized):
    prompts, results = random_prompts(1, [300, 65, 64, 17, 1]), []
    for kernels in (ReferenceKernels(torch.device("cpu"), dtype), CpuKernels(library, dtype, 2)):
        worker = make_worker(folder, kernels, dtype, block_size, adapters=adapters, **quantized)
        logits = run_shuffled(worker, prompts, seed=3, adapters=adapters)
        results.append(torch.stack(list(logits.values())))
    # Activations, keys and values in 8 bits are about as precise as bfloat16.
    precision = torch.bfloat16 if quantized else dtype
    assert relative_error(*results, folder, precision) < TOLERANCE[precision]


def is_bit_identical(library, folder, dtype, seed, adapters=("",), **quantized):
    """Any batch, chunking, block size and thread count matches one thread, a token at a time."""
    prompts = random_prompts(seed, [210, 129, 64, 33, 16, 9, 1])

    def worker(threads, block_size):
        kernels = CpuKernels(library, dtype, threads)
        return make_worker(folder, kernels, dtype, block_size, adapters=adapters, **quantized)

    single, own = worker(1, 16), itertools.cycle(adapters)
    alone = [run_shuffled(single, [it], seed, sizes=[1], adapters=[next(own)]) for it in prompts]
    for threads, block_size in ((1, 16), (2, 32), (3, 7)):
        mixed = run_shuffled(worker(threads, block_size), prompts, seed, adapters=adapters)
        for (i, position), row in mixed.items():
            assert torch.equal(row, alone[i][0, position]), (threads, block_size, i, position)


def unfused_equals_fused(library, folder, dtype):
    kernels = CpuKernels(library, dtype, threads=2)
    workers, logits, caches = zip(*fused_and_unfused(folder, kernels, dtype, [70, 9]), strict=True)
    tapes = [[op.kind for op in worker._runner._base_tape.ops] for worker in workers]
    assert [kinds.count(Kind.ROPE) for kinds in tapes] == [0, workers[0].storage.shape.layers]
    assert torch.equal(*logits)
    assert torch.equal(*caches)


def samples_like_the_reference(library):
    for vocabulary, threads in ((2, 1), (256, 1), (301, 3), (50_000, 2)):
        compare_with_reference_sampler(partial(library.sample, threads=threads), vocabulary, 12)


if __name__ == "__main__":
    path, tiny, ragged, experts, adapter, *families = sys.argv[1:]
    for name in INSTRUCTION_SETS:
        for dtype in TOLERANCE:
            for folder, block_size in ((tiny, 16), (ragged, 5)):
                matches_reference(Library(name, path), folder, dtype, block_size)
        is_bit_identical(Library(name, path), tiny, torch.bfloat16, seed=0)
        is_bit_identical(Library(name, path), ragged, torch.float32, seed=0)
        matches_reference(Library(name, path), experts, torch.float32, 5, [adapter, ""])
        for folder in families:
            matches_reference(Library(name, path), folder, torch.float32, 5)
        unfused_equals_fused(Library(name, path), ragged, torch.float16)
        samples_like_the_reference(Library(name, path))
        for format in Format:
            quantized_checks.multiplies_any_weight(Library(name, path), format, cases=12)
        quantized_checks.never_saturates(Library(name, path))
        quantized_checks.never_wraps(Library(name, path))
        quantized_checks.attention_never_overflows(Library(name, path))
        for kind in ("int8", "fp8"):
            quantized_checks.stores_and_attends_like_the_reference(Library(name, path), kind)
        matches_reference(
            Library(name, path), experts, torch.float32, 5, [adapter, ""], quantization="int4"
        )
