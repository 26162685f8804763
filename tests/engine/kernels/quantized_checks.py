"""Checks of the CPU kernels on quantised weights and KV, which also run under AddressSanitizer."""

import itertools
import random
from array import array

import torch
from torch.nn import functional

from engine.batch import Batch
from engine.kernels.cpu.native import Kind, Op, Step
from engine.kernels.cpu.packing import needs_wide_sums
from engine.kernels.cpu.runner import CpuKernels, describe_step
from engine.kernels.interface import AttentionSpec
from engine.kernels.reference import ReferenceOps
from engine.kv_cache.storage import QUANTIZED_DTYPES, KVShape, KVStorage
from engine.plan import Chunk
from engine.quantization.rounding import INT8_NORM, quantize, round_vectors
from engine.quantization.weight import SCALE_DTYPES, Format, Weight

CPU = torch.device("cpu")


def random_weight(source, format):
    """Any codes, with any mix of groups, zero points, row scales, order and a rank's slice."""
    torch.manual_seed(source.random() * 1e9)
    rows, inputs = 2 * source.randint(1, 150), source.choice([7, 32, 80, 200, 256, 417])
    size = source.choice([16, 32, 48, 128, 512])
    shape = (rows, -(-inputs // size))
    codes = torch.randint(256 if format.codes_per_byte == 1 else 16, (rows, inputs)).byte()
    if format is Format.FP8:
        codes[codes % 128 == 127] = 0  # NaN
    if format is Format.INT8 and source.random() < 0.5:  # These are summed in 16 bits.
        codes = (codes.view(torch.int8) // 3).view(torch.uint8)
    has_zeros = format in (Format.INT4, Format.INT8) and source.random() < 0.5
    weight = Weight.of(
        format,
        codes,
        torch.randn(shape).to(source.choice(SCALE_DTYPES)),
        group_size=size,
        zeros=torch.randint(-8, 8, shape) if has_zeros else None,
        row_scales=torch.rand(rows) + 0.1 if source.random() < 0.3 else None,
        groups=torch.randperm(inputs) // size if source.random() < 0.3 else None,
    )
    start = source.choice([0, 0, 0, inputs // 3])
    return weight.slice_inputs(slice(start, inputs))


def input_norms(blocks):
    """The larger norm of a block's two halves, summed in the kernel's order to get its bits."""
    x = functional.pad(blocks, (0, 32 - blocks.shape[-1])).unflatten(-1, (2, 2, 8))
    fused = (x[..., 0, :].double().square() + x[..., 1, :].square()).float()
    squares = fused.sum(-2).unflatten(-1, (2, 4)).sum(-2).unflatten(-1, (2, 2)).sum(-1)
    return squares.amax(-1, keepdim=True).double().sqrt().float()


def rounded_inputs(x, weight):
    """What the integer kernels multiply: int8, with a scale for each block of the stored order."""
    if weight.format is Format.FP8:
        return x
    order = torch.arange(weight.columns) if weight.order is None else weight.order.long()
    padded = functional.pad(x, (0, weight.columns + 1 - weight.inputs))
    blocks = padded[:, order].view(len(x), -1, 16 if weight.group_size % 32 else 32)
    peaks = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    if weight.format is Format.INT8:
        pairs = blocks[..., ::2] + blocks[..., 1::2]
        peaks = peaks.maximum(pairs.abs().amax(-1, keepdim=True))
        if not needs_wide_sums(weight):
            max_norm = torch.tensor(32767.0) / INT8_NORM - 2.01
            peaks = peaks.maximum(input_norms(blocks) * (torch.tensor(127.0) / max_norm))
    padded[:, order] = ((blocks * (torch.tensor(127.0) / peaks)).round() * peaks / 127).flatten(1)
    return padded[:, : weight.inputs]


def multiply(library, matrix, x):
    out = torch.empty(len(x), matrix.outputs)
    prepared = torch.empty(len(x), matrix.prepared_bytes // 4)
    more = {"weight": matrix.address, "prepared": prepared, "prepared_bytes": matrix.prepared_bytes}
    ops = (Op * 2)(
        Op.of(Kind.PREPARE, x, prepared, **more),
        Op.of(Kind.GATED if matrix.gated else Kind.LINEAR, x, out, bias=matrix.bias, **more),
    )
    library.run(ops, first=0, end=2, step=Step(heads=1, kv_heads=1, rows=len(x)), threads=2)
    return out


def multiplies_any_weight(library, format, cases=25):
    source, kernels = random.Random(0), CpuKernels(library, torch.float32, threads=2)
    for case in range(cases):
        weight, gated = random_weight(source, format), case % 3 == 0
        x, bias = torch.randn(source.choice([9, 17, 70]), weight.inputs), torch.randn(len(weight))
        x[0, :40] = 0
        matrix = (kernels.gated_matrix if gated else kernels.matrix)(weight, bias)
        expected = rounded_inputs(x, weight).double() @ weight.dequantize().double().T + bias
        if gated:
            expected = functional.silu(expected.chunk(2, 1)[0]) * expected.chunk(2, 1)[1]
        together = multiply(library, matrix, x)
        # With float32 scales, a block's sum is off by less than one step of its integers.
        tolerance = 2e-3 if weight.scales.dtype == torch.float32 else 1e-5
        assert (together - expected).norm() < tolerance * expected.norm(), case
        for rows in range(1, 9):
            assert torch.equal(multiply(library, matrix, x[:rows]), together[:rows]), (case, rows)
        if not gated:
            tokens = torch.arange(len(weight), dtype=torch.int32)
            table = torch.empty(len(weight), weight.inputs)
            op = Op.of(Kind.EMBED, table, table, weight=matrix.address, prepared_bytes=1)
            step = Step(heads=1, kv_heads=1, rows=len(tokens), tokens=tokens.data_ptr())
            library.run((Op * 1)(op), first=0, end=1, step=step, threads=2)
            assert torch.equal(table, weight.dequantize()), case


def never_saturates(library):
    """The largest weights, times pairs of inputs that both round up."""
    codes = torch.tensor([255, 0], dtype=torch.uint8)[:, None].expand(2, 32)
    x = torch.tensor([[63.5, 63.5], [-63.5, -63.5], [127, -127], [1, 1]]).repeat(1, 16)
    for format in (Format.INT8, Format.INT4, Format.FP4):
        widest = codes if format is Format.INT8 else codes % 16
        weight = Weight.of(format, widest, torch.ones(2, 1).half(), group_size=32)
        matrix = CpuKernels(library, torch.float32, threads=2).matrix(weight)
        expected = rounded_inputs(x, weight) @ weight.dequantize().T
        assert torch.allclose(multiply(library, matrix, x), expected, rtol=1e-5, atol=1e-3)


def never_wraps(library):
    """Inputs that are parallel to the weights have the largest dot product for their norm."""
    torch.manual_seed(0)
    signs = torch.randn(64, 32).sign()
    for rows in (torch.randn(64, 32), signs, signs * (torch.rand(64, 32) < 0.3)):
        plain = round_vectors(rows, torch.int8)[0]
        for weight in (
            quantize(rows, Format.INT8),
            Weight.of(Format.INT8, plain, torch.ones(64, 1).half()),
            Weight.of(Format.INT8, plain.where(plain > 0, -128), torch.ones(64, 1).half()),
            Weight.of(Format.FP4, (rows < 0).byte() * 8 + 7, torch.ones(64, 1).half()),
        ):
            values = weight.dequantize()
            x = torch.cat([values, -values])
            matrix = CpuKernels(library, torch.float32, threads=2).matrix(weight)
            expected = rounded_inputs(x, weight).double() @ values.double().T
            assert (multiply(library, matrix, x) - expected).abs().max() < 1e-5 * expected.max()


def stores_and_attends_like_the_reference(library, kv_cache_dtype):
    torch.manual_seed(0)
    sizes = [(64, 16), (10, 5), (72, 48)]
    for (head_dim, block_size), tokens in itertools.product(sizes, [3, 150]):
        shape = KVShape(1, 2, head_dim, block_size, torch.float32, QUANTIZED_DTYPES[kv_cache_dtype])
        ours, theirs = KVStorage(shape, 32, CPU), KVStorage(shape, 32, CPU)
        for storage in (ours, theirs):
            storage.tensor.fill_(255)
        batch = Batch([Chunk(0, [0] * tokens, 0, array("i", range(31, -1, -1)))], block_size)
        qkv = torch.randn(tokens, 8 * head_dim)
        qkv[:, 6 * head_dim :] *= 10 ** (4 * torch.rand(2 * head_dim) - 4)  # FP8's subnormals too
        qkv[1] = 0
        reference = ReferenceOps(4, theirs, batch, None, {})
        reference.write_kv(qkv, 0)
        out = torch.empty(tokens, 4 * head_dim)
        ops = [
            Op.of(Kind.WRITE_KV, qkv, qkv, weight=ours.tensor),
            Op.of(Kind.ATTENTION, qkv, out, weight=ours.tensor),
        ]
        library.run((Op * 2)(*ops), first=0, end=2, step=describe_step(4, ours, batch), threads=2)
        for part in ("keys", "values", "scales"):
            assert torch.equal(*(getattr(it, part).float().nan_to_num() for it in (ours, theirs)))
        exact = reference.attention(qkv, 0, AttentionSpec())
        if kv_cache_dtype == "fp8":
            assert torch.allclose(out, exact, atol=1e-5)
            continue
        assert (out - exact).norm() < 0.02 * exact.norm()
        # A weight that lies on a tie may be rounded the other way.
        errors = (out - attend_in_integers(qkv.view(tokens, 8, -1))).view(-1, head_dim).abs()
        assert errors.amax(1).quantile(0.98) < 1e-5 and errors.max() < 5e-3


def attend_in_integers(qkv):
    """Attention with the queries and weights rounded as csrc/attention/integers.h rounds them."""
    tokens, _, depth = qkv.shape
    queries, kv = qkv[:, :4].transpose(0, 1), qkv[:, 4:].transpose(0, 1).repeat_interleave(2, 0)
    (keys, values), scales = (it.float().chunk(2) for it in round_vectors(kv, torch.int8))
    pairs = queries[..., ::2] + queries[..., 1::2]
    steps = torch.cat([queries, pairs], -1).abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    scores = ((queries / steps).round() * steps) @ (keys * scales[0][..., None]).mT / depth**0.5
    future = torch.ones(tokens, tokens).triu(1).bool()
    weights = scores.masked_fill(future, -torch.inf).softmax(-1) * scales[1][:, None]
    tiles = functional.pad(weights, (0, -tokens % 64)).unflatten(-1, (-1, 16, 2, 2))
    steps = tiles.sum((-3, -1), keepdim=True).amax(-2, keepdim=True).clamp(min=1e-30) / 240
    weights = ((tiles / steps).round() * steps).flatten(2)[..., :tokens]
    return (weights @ values).transpose(0, 1).flatten(1)


def attention_never_overflows(library):
    """Every key and value has the largest codes, so a query's result is that value."""
    shape = KVShape(1, 1, 64, 16, torch.float32, torch.int8)
    batch = Batch([Chunk(0, [0] * 128, 0, array("i", range(8)))], 16)
    for sign in (1, -1):
        storage, qkv = KVStorage(shape, 8, CPU), torch.full((128, 192), 127.0 * sign)
        qkv[:, :64], out = 0.01, torch.empty(128, 64)
        qkv[::2, :64] = 0
        ops = [
            Op.of(Kind.WRITE_KV, qkv, qkv, weight=storage.tensor),
            Op.of(Kind.ATTENTION, qkv, out, weight=storage.tensor),
        ]
        library.run((Op * 2)(*ops), 0, 2, step=describe_step(1, storage, batch), threads=2)
        # Equal weights are the worst case: 32 of them share 240 steps, and each is rounded up to 8.
        assert torch.allclose(out, qkv[:, 128:], rtol=16 / 240, atol=1e-3)
