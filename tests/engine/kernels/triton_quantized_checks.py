"""Checks of quantised weights and the 8-bit KV cache, for Triton's interpreter and for a GPU.

test_triton_quantized.py runs them in processes of their own, as with triton_checks.py.
"""

import itertools
import re
import sys
from array import array
from dataclasses import replace

import torch
from torch.nn import functional

from engine.batch import Batch
from engine.kernels.cuda import quantized_gemm, split_k
from engine.kernels.cuda import runner as cuda_runner
from engine.kernels.cuda.grouped_gemm import Grouping
from engine.kernels.cuda.matrices import QuantizedMatrix
from engine.kernels.cuda.ops import GpuOps
from engine.kernels.cuda.runner import GpuKernels
from engine.kernels.cuda.shared_memory import Card, attention_bytes
from engine.kernels.cuda.staging import Staging
from engine.kernels.cuda.tiling import Counts, Tiling
from engine.kernels.interface import AttentionSpec
from engine.kernels.reference import ReferenceKernels, ReferenceOps
from engine.kv_cache.storage import QUANTIZED_DTYPES, KVShape, KVStorage
from engine.plan import Chunk
from engine.quantization.rounding import FP8_MAX, TINY
from engine.quantization.weight import Format, Weight
from tests.engine.kernels import triton_checks
from tests.engine.steps import GREEDY, make_worker, random_prompts, run_shuffled

CPU, FP8 = torch.device("cpu"), torch.float8_e4m3fn
# One matmul's or one attention's error: a few roundings to the type.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}
FP8_SUM_TOLERANCE = 2e-3  # A card's FP8 tensor cores add with fewer bits than float32 has.
# Each is a format, the options of `random_weight`, and the inputs that share an activation scale.
LAYOUTS = [
    (Format.INT8, {"group_size": 32, "scales": torch.bfloat16}, 32),
    (Format.INT8, {"row_scales": True}, 128),
    (Format.INT8, {"group_size": 64, "inputs": 320, "shuffled": True}, 64),
    (Format.INT8, {"group_size": 48, "scales": torch.float16}, None),
    (Format.INT8, {"group_size": 128, "zeros": True}, None),
    (Format.FP8, {}, 128),
    (Format.FP8, {"group_size": 256, "scales": FP8, "row_scales": True}, 128),
    (Format.FP8, {"group_size": 96, "inputs": 288, "shuffled": True}, 32),
    (Format.FP8, {"group_size": 16, "inputs": 49}, None),
    (Format.INT4, {"group_size": 32, "scales": torch.bfloat16, "inputs": 1100}, None),
    (Format.INT4, {"group_size": 128, "scales": torch.float16, "zeros": True}, None),
    (Format.INT4, {"group_size": 48, "zeros": True, "shuffled": True}, None),
    (Format.INT4, {"inputs": 77}, None),
    (Format.FP4, {"group_size": 32, "inputs": 256}, None),
    (Format.FP4, {"group_size": 16, "scales": FP8, "row_scales": True}, None),
]


def random_weight(
    format,
    outputs=70,
    inputs=301,
    group_size=None,
    scales=torch.float32,
    zeros=False,
    row_scales=False,
    shuffled=False,
):
    """Any code but NaN, with scales of both signs."""
    four_bits = format.codes_per_byte == 2
    codes = torch.randint(16 if four_bits else 256, (outputs, inputs)).byte()
    if format is Format.FP8:
        codes[codes & 127 == 127] = 0
    shape, size = (outputs, -(-inputs // (group_size or inputs))), 0.01 if four_bits else 0.001
    return Weight.of(
        format,
        codes,
        (torch.randn(shape) * (1 if row_scales else size)).to(scales),
        group_size=group_size,
        zeros=torch.randint(-8, 8, shape) if zeros else None,
        row_scales=(torch.rand(outputs) + 0.5) * size if row_scales else None,
        groups=torch.randperm(inputs) // group_size if shuffled else None,
    )


def rounded_inputs(x, matrix, expert=0):
    """The inputs that the matmul multiplies: rounded to 8 bits, unless it is weight-only."""
    x, dtype = x.float().cpu(), matrix.data.dtype
    if not (size := quantized_gemm.activation_group(matrix)):
        return x
    order = torch.arange(matrix.inputs) if matrix.order is None else matrix.order[expert].cpu()
    order = functional.pad(order.long(), (0, -len(order) % size), value=-1)
    groups = x[:, order].where(order >= 0, 0).unflatten(1, (-1, size))
    limit = 127 if dtype == torch.int8 else FP8_MAX
    scales = (groups.abs().amax(-1, keepdim=True) / limit).clamp(min=TINY)
    codes = (groups / scales).clamp(-limit, limit)
    codes = codes.round() if dtype == torch.int8 else codes.to(dtype).float()
    return x.index_copy(1, order[order >= 0], (codes * scales).flatten(1)[:, order >= 0])


def assert_rows_close(got, expected, tolerance, what):
    error = ((got.float().cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max()
    print(f"error {error:.1e}: {what}")
    assert error < tolerance


def matmul_tolerance(matrix, dtype):
    on_fp8_cores = matrix.data.is_cuda and matrix.data.dtype == FP8
    return max(TOLERANCE[dtype], FP8_SUM_TOLERANCE if on_fp8_cores else 0)


def make_ops(dtype, device):
    storage = KVStorage(KVShape(1, 1, head_dim=16, block_size=16, dtype=dtype), 1, device)
    arrays = {"tokens": [69, -2, 0], "sampled_tokens": [5, 33]}
    arrays = {name: torch.tensor(it, dtype=torch.int32).to(device) for name, it in arrays.items()}
    return GpuOps(1, storage, Tiling(1, storage), arrays, Counts(3, 3, decoding=3, tiles=0))


def compare_matrices(dtype, device, rows, layouts=LAYOUTS):
    """Each layout's embedding and matmuls, against its dequantised weights."""
    torch.manual_seed(0)
    on = torch.device(device)
    kernels, ops = GpuKernels(on, dtype, graphs=None), make_ops(dtype, on)
    for format, options, group in layouts:
        weight, bias = random_weight(format, **options), torch.randn(70).to(dtype)
        matrix, exact = kernels.gated_matrix(weight, bias), weight.dequantize()
        on_tensor_cores, what = format is not Format.FP8 or Card.of(on).has_fp8, (format, options)
        assert quantized_gemm.activation_group(matrix) == (group if on_tensor_cores else None), what
        assert matrix.data.nbytes == weight.data.nbytes
        assert matrix.scales.nbytes == weight.scales.nbytes
        assert_rows_close(ops.embed(matrix), exact[[69, 33, 0]], 1e-6, what)
        x = (torch.randn(rows, weight.inputs) * torch.rand(rows, 1)).to(on, dtype)
        x[0, :128] = 0
        assert ops.linear(x[:0], matrix).shape == (0, 70)
        expected = rounded_inputs(x, matrix) @ exact.T + bias.float()
        gate, up = expected.chunk(2, dim=1)
        total, tolerance = torch.ones(rows, 70, device=on), matmul_tolerance(matrix, dtype)
        ops.add_linear(total, x, matrix)
        assert_rows_close(total - 1, expected, tolerance, what)
        assert_rows_close(ops.gated(x, matrix), functional.silu(gate) * up, 2 * tolerance, what)
        x[-1] = torch.nan  # A padding row may hold anything.
        assert_rows_close(ops.linear(x, matrix)[:-1], expected[:-1], tolerance, what)


def compare_stacks(dtype, device, rows):
    """Experts that differ in all but their format. One gets no rows."""
    torch.manual_seed(0)
    on = torch.device(device)
    kernels, dot_type = GpuKernels(on, dtype, graphs=None), make_ops(dtype, on).tiling.dot_type
    mixed = [
        {"group_size": 48, "shuffled": True, "scales": torch.float16},
        {"group_size": 128, "scales": FP8, "row_scales": True},
        {"group_size": 32},
        {},
    ]
    regular = [{"group_size": 64}, {}, {"group_size": 64}, {"group_size": 128}]
    ordered = [{"group_size": 64, "inputs": 192, "shuffled": bool(i)} for i in range(4)]
    stacks = [(Format.FP4, mixed), (Format.FP8, mixed), (Format.FP8, regular)]
    stacks += [(Format.INT8, ordered), (Format.INT8, regular)]
    stacks += [(Format.INT4, [*regular[:3], {"group_size": 64, "zeros": True}])]
    for format, layouts in stacks:
        weights = [random_weight(format, **{"outputs": 38, "inputs": 150} | it) for it in layouts]
        stack = kernels.stack(iter(weights), count=4, gated=False).weights
        x = torch.randn(rows, stack.inputs).to(on, dtype)
        chosen = torch.tensor([0, 1, 3])[torch.rand(rows, 3).topk(2).indices]
        chosen[:2] = torch.tensor([[3, 0], [1, 3]])
        by_expert = Grouping(chosen.to(on), 4, dot_type)
        got = quantized_gemm.multiply(x, stack, dot_type=dot_type, by_expert=by_expert)
        each = [rounded_inputs(x, stack, i) @ it.dequantize().T for i, it in enumerate(weights)]
        expected = torch.stack(each)[chosen, torch.arange(rows)[:, None]].flatten(0, 1)
        assert_rows_close(got, expected, matmul_tolerance(stack, dtype), (format, layouts))


def compare_kv_caches(dtype, device, kv_cache_dtype, head_dim, block_size):
    """The KV write gives the reference's bytes, and attention over them its results."""
    torch.manual_seed(0)
    on, lengths, blocks = torch.device(device), [1, 37], -(-40 // block_size)
    if on.type == "cuda":
        lengths, blocks = [1, 700], -(-703 // block_size)
    tables = [array("i", it) for it in torch.randperm(2 * blocks).view(2, -1).tolist()]
    shape = KVShape(1, 2, head_dim, block_size, dtype, QUANTIZED_DTYPES[kv_cache_dtype])
    ours, theirs = KVStorage(shape, 2 * blocks, on), KVStorage(shape, 2 * blocks, CPU)
    for storage in (ours, theirs):
        storage.tensor.fill_(255)
    tiling, staging = (
        Tiling(6, ours),
        Staging(
            ours, max_rows=1024, max_sequences=2, max_tokens=703, split_width=ours.shape.kv_heads
        ),
    )
    for counts, done, window in ((lengths, [0, 0], 0), ([1, 1], lengths, 0), ([1, 3], lengths, 4)):
        chunks = [Chunk(i, [0] * counts[i], done[i], tables[i], []) for i in range(2)]
        batch, decoding, rows = Batch(chunks, block_size), counts.count(1), sum(counts)
        tiles = [it for row in range(decoding, rows, tiling.tile_tokens) for it in (1, row)]
        staging.fill(batch, decoding, tiles, padded_rows=rows + 1)
        padded = Counts(rows + 1, sampled=0, decoding=decoding + 1, tiles=len(tiles) // 2 + 1)
        ops = GpuOps(6, ours, tiling, staging.arrays, padded)
        reference, spec = ReferenceOps(6, theirs, batch, None, {}), AttentionSpec(window)
        qkv = torch.randn(rows + 1, 10, head_dim)
        qkv[:, 8:] *= 0.01  # Their scales are subnormal in float16.
        if rows > 4:
            qkv[2, 6:], steps = 0, torch.arange(head_dim - 1)
            # With a scale of 1/64, these are ties in int8, and then among FP8's subnormals.
            qkv[3, 6] = torch.cat([steps % 64 - 4.5, torch.tensor([127])]) / 64
            qkv[3, 7] = torch.cat([(steps - 4) / 1024, torch.tensor([FP8_MAX])]) / 64
        qkv = qkv.flatten(1).to(dtype)
        ops.write_kv(qkv.to(on), layer=0)
        reference.write_kv(qkv[:rows], layer=0)
        assert torch.equal(ours.tensor.cpu(), theirs.tensor)
        got = ops.attention(qkv.to(on), layer=0, spec=spec)[:rows]
        expected = reference.attention(qkv[:rows], layer=0, spec=spec)
        assert_rows_close(got, expected, TOLERANCE[dtype], (kv_cache_dtype, counts, window))


class RoundingOps(ReferenceOps):
    """The reference, with each matmul's inputs rounded as the GPU kernels round them."""

    def linear(self, x, matrix):
        if not isinstance(matrix.weight, Weight):
            return super().linear(x, matrix)
        packed = QuantizedMatrix.of([matrix.weight], x.device)
        out = rounded_inputs(x, packed).to(x.device) @ matrix.weight.dequantize().T
        self.add_lora(out, x, matrix)
        return out if matrix.bias is None else out + matrix.bias


class RoundingKernels(ReferenceKernels):
    def runner(self, model, storage, max_rows, max_sampled):
        runner = super().runner(model, storage, max_rows, max_sampled)
        runner.ops = lambda *step: RoundingOps(model.heads, storage, *step, runner.adapters)
        return runner


def model_errors(folder, device, capture, quantization, kv_cache_dtype, adapters=(), seed=0):
    """Each row's relative error in float32, through prefill, mixed and padded decode steps.

    Also returns the two KV caches.
    """
    prompts, results, caches, on = random_prompts(seed, [19, 3]), [], [], torch.device(device)
    for kernels in (RoundingKernels(on, torch.float32), GpuKernels(on, torch.float32, capture)):
        worker = make_worker(
            folder,
            kernels,
            torch.float32,
            device=device,
            adapters=adapters,
            quantization=quantization,
            kv_cache_dtype=kv_cache_dtype,
        )
        logits = run_shuffled(worker, prompts, seed=0, sizes=(18,), singles=1, adapters=adapters)
        step = [Chunk(i, [9 + i], 0, array("i", [i]), [GREEDY]) for i in range(3)]
        results.append(torch.stack([*logits.values(), *worker.logits(step).cpu()]))
        caches.append(worker.storage.tensor)
    expected, got = results
    return (got - expected).norm(dim=1) / expected.norm(dim=1), caches


def start_interpreter(capability):
    triton_checks.use_card(capability)
    triton_checks.round_like_a_gpu()
    split_k.TARGET_PROGRAMS = 8


def interpret_briefly():
    start_interpreter(89)
    compare_matrices(torch.float16, "cpu", rows=2, layouts=[LAYOUTS[i] for i in (1, 5, 11, 14)])


def interpret_matmuls():
    start_interpreter(89)
    compare_matrices(torch.float16, "cpu", rows=3)
    compare_matrices(torch.bfloat16, "cpu", rows=18, layouts=LAYOUTS[2::4])
    compare_matrices(torch.float32, "cpu", rows=18, layouts=LAYOUTS[4::7])
    compare_stacks(torch.float16, "cpu", rows=33)
    start_interpreter(80)
    compare_matrices(torch.float16, "cpu", rows=260, layouts=LAYOUTS[5:7])


def interpret_kv_caches():
    start_interpreter(89)
    compare_kv_caches(torch.bfloat16, "cpu", "int8", head_dim=64, block_size=16)
    compare_kv_caches(torch.float32, "cpu", "fp8", head_dim=32, block_size=16)
    start_interpreter(80)
    compare_kv_caches(torch.float16, "cpu", "fp8", head_dim=22, block_size=5)


def interpret_model(folder, quantization, kv_cache_dtype, *adapters):
    start_interpreter(89)
    split_k.TARGET_PROGRAMS, cuda_runner.MIXED_ROWS, cuda_runner.MAX_GRAPH_PROMPTS = (
        1,
        (24,),
        2,
    )
    graphs = []

    def capture(launch):
        graphs.append(launch)
        return launch

    # A last bit may tip one 8-bit code over a tie, depending on the CPU. Then try other prompts.
    for seed in (1, 2, 3):
        errors, (expected, got) = model_errors(
            folder, "cpu", lambda: capture, quantization, kv_cache_dtype, adapters, seed
        )
        if kv_cache_dtype == "auto" or (got.int() - expected).abs().sum() != 1:
            break
    print("errors", errors)
    assert errors.max() < triton_checks.TOLERANCE[torch.float32]
    assert len(graphs) >= 2, "a padded decode step and a mixed one"


def matmul_launches(dtype, format, options, rows, experts=1):
    """At Llama-8B's sizes. Few rows get the gated matmul, and more the one that adds."""
    seen, few = triton_checks.record_launches(), rows <= 16
    matrix = QuantizedMatrix.of([random_weight(format, 2, 4096, **options)] * experts, CPU)
    matrix = replace(matrix, data=matrix.data[:, :1].expand(-1, 28672 if few else 4096, -1))
    dot_type = make_ops(dtype, CPU).tiling.dot_type
    quantized_gemm.multiply(
        torch.zeros(rows, 4096, dtype=dtype),
        matrix,
        dot_type=dot_type,
        total=None if few else torch.zeros(rows, 4096),
        gated=few,
        by_expert=Grouping(torch.zeros(rows), experts, dot_type) if experts > 1 else None,
    )
    return seen


def compile_cleanly(capability, kernel, args, named):
    compiled = triton_checks.compile_launch(capability, kernel, args, named)
    usage = triton_checks.resources(compiled.asm["cubin"])
    print(kernel.__name__, usage, compiled.metadata.shared, flush=True)
    assert usage.stack == usage.local == 0, f"{kernel.__name__} spills: {usage}"
    assert compiled.metadata.shared <= Card.of(CPU).shared_bytes
    return compiled


def compile_matmuls(capability, dtype, *sizes):
    """Each size is "rows/experts". An 8-bit matmul must use the tensor cores of its own type."""
    card, dtype = triton_checks.use_card(capability), getattr(torch, dtype)
    deployed = [  # with the operands of their matrix instruction
        (Format.FP8, {"group_size": 128}, "e4m3.e4m3" if card.has_fp8 else "f16"),
        (Format.INT8, {}, "s8.s8"),
        (Format.INT8, {"group_size": 32, "scales": torch.bfloat16}, "s8.s8"),
        (Format.INT4, {"group_size": 128, "zeros": True, "shuffled": True}, "f16"),
        (Format.FP4, {"group_size": 16, "scales": FP8, "row_scales": True}, "f16"),
    ]
    for size, (format, options, operands) in itertools.product(sizes, deployed):
        for launch in matmul_launches(dtype, format, options, *map(int, size.split("/"))):
            print(size, format, options, end=" ")
            ptx = compile_cleanly(capability, *launch).asm["ptx"]
        if card.is_hopper and "wgmma" not in ptx and format is Format.FP8:
            assert launch[2]["ROW_TILE"] < 64  # Hopper's only FP8 instruction takes 64 rows.
            operands = "f16"
        assert dtype == torch.float32 or re.search(rf"mma\S*{operands}", ptx), operands


def compile_kv_caches(capability, dtype, *kv_cache_dtypes):
    card, dtype = triton_checks.use_card(capability), getattr(torch, dtype)
    for name in kv_cache_dtypes:
        for kernel, args, named in triton_checks.launches(dtype, kv_dtype=QUANTIZED_DTYPES[name]):
            if named.get("scales") is not None:
                used = compile_cleanly(capability, kernel, args, named).metadata.shared
                if "KEY_TILE" in named:
                    assert used <= attention_bytes(named, card=card, item_bytes=dtype.itemsize)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
