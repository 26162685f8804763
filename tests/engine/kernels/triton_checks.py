"""Run by test_triton.py, in processes of their own: Triton picks its mode as it is imported."""

import re
import subprocess
import sys
import tempfile
from array import array
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import interpreter

from benchmarks.gpu import kernels as benchmark
from benchmarks.gpu.checkpoint import LLAMA_8B
from engine import startup
from engine.batch import ARRAYS, Batch
from engine.kernels.cuda import ops as cuda_ops
from engine.kernels.cuda import runner as cuda_runner
from engine.kernels.cuda import sampler as cuda_sampler
from engine.kernels.cuda import split_k
from engine.kernels.cuda.grouped_gemm import Grouping
from engine.kernels.cuda.matrices import PlainMatrix
from engine.kernels.cuda.routing import Routes
from engine.kernels.cuda.runner import GpuKernels
from engine.kernels.cuda.shared_memory import Card, attention_bytes
from engine.kernels.cuda.tiling import Counts, Tiling
from engine.kernels.interface import Activation, AttentionSpec, Experts, RouterSpec
from engine.kernels.reference import ReferenceKernels, ReferenceOps
from engine.kv_cache.state_shape import StateShape
from engine.kv_cache.storage import KVShape, KVStorage
from engine.messages import InputEmbeddings
from engine.plan import Chunk, ChunkReadout, ChunkState, SampleRequest
from engine.quantization.rounding import quantize
from engine.quantization.weight import Format
from engine.sampling.params import LogprobsParams, SamplingParams
from engine.speculation import setup
from engine.step_timing.calibration import dummy_step
from engine.weight_update import memory
from engine.weight_update.tensors import tensors_of
from tests.engine.stepped import SteppedEngine
from tests.engine.steps import (
    GREEDY,
    compare_with_reference_sampler,
    fused_and_unfused,
    make_worker,
    random_prompts,
    relative_error,
    run_shuffled,
)

TOLERANCE = {torch.float32: 1e-5, torch.float16: 0.01, torch.bfloat16: 0.04}
# By compute capability: the A100; the A10; the L4 and L40S; the H100; the B200; the RTX 5090.
SHARED_KB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
POINTERS = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16"}
POINTERS |= {torch.int64: "*i64", torch.int8: "*i8", torch.uint8: "*u8"}
POINTERS[torch.float8_e4m3fn] = "*fp8e4nv"


class CountedGraphs:
    """A shape's first step runs eagerly, so only counting shows that a test has replayed any."""

    def __init__(self, graphs):
        self._graphs, self.replays, self.captures = graphs, 0, 0

    def __call__(self):
        capture = self._graphs()

        def counted_capture(launch):
            self.captures += 1
            return partial(self._replay, capture(launch))

        return counted_capture

    def _replay(self, replay):
        self.replays += 1
        replay()


def compare_with_reference(folder, dtype, block_size, device, capture, adapters=()):
    """Checks the logits' relative error through prefill, mixed steps, decodes and drafts."""
    prompts, results = random_prompts(0, [90, 20, 5]), []
    on, graphs = torch.device(device), capture and CountedGraphs(capture)
    for kernels in (ReferenceKernels(on, dtype), GpuKernels(on, dtype, graphs)):
        worker = make_worker(folder, kernels, dtype, block_size, device, adapters=adapters)
        if on.type == "cuda":  # Every step is then a replay. The interpreter is too slow for it.
            worker.warm_up()
        logits = run_shuffled(
            worker, prompts, seed=4, sizes=(1, 11, 17, 80), singles=3, adapters=adapters
        )
        rows, groups = list(logits.values()), len(worker.storage.shape.groups)
        tables = [array("i", range(i * groups, (i + 1) * groups)) for i in range(3)]
        with_states = dummy_step(worker, sequences=3, tokens=1, start=0)
        for position, count in enumerate([3, 3, 2, 1]):
            step = [Chunk(i, [9 + i], position, tables[i], [GREEDY]) for i in range(count)]
            for chunk, other in zip(step, with_states, strict=False):
                if state := other.state:
                    chunk.state = ChunkState(state.source, [(position + 1, state.source)])
            rows += worker.logits(step).cpu().clone()
        step = [
            Chunk(i, [*range(size)], start, tables[i], [GREEDY] * size, draft_tokens=size - 1)
            for i, (start, size) in enumerate([(4, 1), (3, 2), (2, 3)])
        ]
        for chunk, other in zip(step, with_states, strict=True):
            if state := other.state:
                end = chunk.start + len(chunk.tokens)
                chunk.state = ChunkState(state.source, [(end, state.source)])
        rows += worker.logits(step).cpu().clone()
        results.append(torch.stack(rows))
    error = relative_error(*results, folder, dtype)
    print(f"{dtype}, blocks of {block_size}: error {error}")
    assert error < TOLERANCE[dtype]
    if graphs and graphs.captures:
        assert graphs.replays >= (10 if on.type == "cuda" else 1)


def compare_block_copies(folder, device):
    """A decode over a copy of a partial block equals one over the original."""
    kernels = GpuKernels(torch.device(device), torch.float32, graphs=None)
    worker = make_worker(folder, kernels, torch.float32, device=device)
    worker.logits([Chunk(0, [1, 2, 3], 0, array("i", [3]))])
    over_copy = Chunk(1, [4], 3, array("i", [4]), [GREEDY], copies=[(3, 4)])
    logits = worker.logits([Chunk(0, [4], 3, array("i", [3]), [GREEDY]), over_copy])
    assert logits.isfinite().all()
    torch.testing.assert_close(*logits, atol=1e-5, rtol=0)


def compare_overlapped_steps(folder, device, capture):
    """Tokens handed from step to step on the device equal those that went by way of the host."""
    kernels = GpuKernels(torch.device(device), torch.float32, capture)
    worker = make_worker(folder, kernels, torch.float32, device=device)

    def step(position, tokens):
        sample_requests = {
            i: SampleRequest(SamplingParams(1, temperature=1, seed=i), 0, position) for i in tokens
        }
        return [
            Chunk(i, [tokens[i]], position, array("i", [i]), [sample_requests[i]]) for i in tokens
        ]

    first = worker.execute(step(0, {0: 5, 1: 6, 2: 7}))
    second = worker.execute(step(1, {2: first[2], 0: first[0]}))
    waits = [worker.launch(it)() for it in (step(0, {0: 5, 1: 6, 2: 7}), step(1, {2: -3, 0: -1}))]
    assert [wait() for wait in waits] == [first, second]


def compare_logprobs_and_states(folder, device, capture):
    """One step with prompt logprobs, pooling, and two penalised samples of a row."""
    on, found = torch.device(device), []
    sampling = SamplingParams(
        9, repetition_penalty=1.5, logit_bias=((4, 2.0),), logprobs_params=LogprobsParams(top=2)
    )
    for kernels in (ReferenceKernels(on, torch.float32), GpuKernels(on, torch.float32, capture)):
        worker = make_worker(folder, kernels, torch.float32, device=device)
        sample_requests = [SampleRequest(sampling, choice, 0, [1, 2, 3]) for choice in range(2)]
        scored, pooled = (
            ChunkReadout(range(2), sampling.logprobs_params, [2, 3]),
            ChunkReadout(range(2), None, []),
        )
        chunks = [Chunk(0, [1, 2, 3], 0, array("i", [0]), sample_requests, readout=scored)]
        spans = [InputEmbeddings(1, torch.linspace(-1, 1, 64)[None].numpy())]
        chunks.append(Chunk(1, [5, 6], 0, array("i", [1]), readout=pooled, input_embeddings=spans))
        tokens = worker.execute(chunks)
        logprobs = [
            *scored.result.logprobs,
            *(sample_request.logprobs for sample_request in sample_requests),
        ]
        numbers = [*tokens, *pooled.result.total, *(it.logprob for it in logprobs)]
        found.append(torch.tensor(numbers + [logprob for it in logprobs for _, logprob in it.top]))
    assert torch.allclose(*found, atol=1e-3)


def compare_unfused_with_fused(folder, dtype, device, tolerance):
    kernels = GpuKernels(torch.device(device), dtype, graphs=None)
    _, logits, caches = zip(*fused_and_unfused(folder, kernels, dtype, [7], device), strict=True)
    torch.testing.assert_close(*logits, atol=tolerance, rtol=0)
    torch.testing.assert_close(*caches, atol=tolerance, rtol=0)


def compare_shares_of_experts(device):
    """Two ranks' whole experts, with biases, add up to the reference's layer, quantised or not."""
    torch.manual_seed(0)
    on, x = torch.device(device), torch.randn(5, 32).to(device)
    router, biases = torch.randn(5, 32), torch.randn(2, 5, 64)
    storage = KVStorage(KVShape(1, 1, 16, 16, torch.float32), 1, on)
    counts = Counts(rows=5, sampled=5, decoding=5, tiles=0)
    ours = cuda_ops.GpuOps(1, storage, Tiling(1, storage), {}, counts)
    theirs = ReferenceOps(1, storage, Batch([Chunk(0, [0], 0, array("i", [0]))], 16), None, {})

    def added(ops, kernels, held, gate_up, down):
        gate_up, down = gate_up[held], down[held]
        experts = Experts(
            router=kernels.matrix(router),
            routing=RouterSpec(top_k=2, normalized=True),
            gate_up=kernels.stack(gate_up, len(down), gated=True, biases=biases[0, held]),
            down=kernels.stack(down, len(down), gated=False, biases=biases[1, held, :32]),
            activation=Activation(slope=1.702, limit=2.0, shift=1.0),
            first=held.start,
        )
        ops.add_experts(total := torch.zeros_like(x), x, experts)
        return total

    for convert in (torch.clone, partial(quantize, format=Format.INT4)):
        weights = [[convert(torch.randn(rows, 32) / 4) for _ in range(5)] for rows in (64, 32)]
        expected = added(theirs, ReferenceKernels(on, torch.float32), slice(0, 5), *weights)
        gpu = GpuKernels(on, torch.float32, graphs=None)
        got = sum(added(ours, gpu, held, *weights) for held in (slice(0, 2), slice(2, 5)))
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


def compare_samplers(device, vocabulary, repeats):
    def on_device(logits, sample_requests):
        out = torch.zeros(len(sample_requests), dtype=torch.int32, device=device)
        return cuda_sampler.sample(logits.to(device), sample_requests, out).tolist()

    compare_with_reference_sampler(on_device, int(vocabulary), repeats)


def interpret_sampling(folder):
    split_k.TARGET_PROGRAMS, cuda_sampler.TILE = 1, 128
    compare_samplers("cpu", vocabulary=301, repeats=2)
    compare_overlapped_steps(folder, "cpu", None)
    compare_block_copies(folder, "cpu")
    compare_logprobs_and_states(folder, "cpu", None)


def interpret_unfused(folder):
    split_k.TARGET_PROGRAMS = 1
    compare_unfused_with_fused(folder, torch.float16, "cpu", tolerance=0)


def round_like_a_gpu():
    """The interpreter truncates to bfloat16, which biases every stored value. A GPU rounds."""
    convert = interpreter._convert_float

    def rounding(values, source, target, mode):
        if (source, target) == (triton.language.float32, triton.language.bfloat16):
            values = torch.tensor(values).bfloat16().float().numpy()
        return convert(values, source, target, mode)

    interpreter._convert_float = rounding


def interpret(folder, dtype, block_size, *adapters):
    round_like_a_gpu()
    split_k.TARGET_PROGRAMS = 8  # The interpreter runs programs one by one.
    cuda_runner.MIXED_ROWS, cuda_runner.MAX_GRAPH_PROMPTS, sizes = (24,), 3, set()

    def capture(launch):
        sizes.add(launch)
        return launch

    compare_with_reference(
        folder, getattr(torch, dtype), int(block_size), "cpu", lambda: capture, adapters
    )
    assert "gpt2" in folder or len(sizes) >= 4, (
        "decode steps of 1, 2 and 3 (padded to 4) rows, and a mixed one"
    )


def interpret_speculation(folder, draft):
    """The whole engine, with padded steps and overlap scheduling. No `draft` means MTP."""
    split_k.TARGET_PROGRAMS, cuda_runner.MIXED_ROWS = 4, (24,)
    settings = {"max_num_seqs": 2, "max_num_batched_tokens": 24, "max_model_len": 32}
    sampling = SamplingParams(9) if draft else SamplingParams(9, 1, logit_bias=((70, 9), (71, 9)))
    expected = SteppedEngine(folder, **settings).generate([[5, 6, 7]], sampling, choices=2)
    startup.select_kernels = lambda _, device, dtype, threads: GpuKernels(
        device, dtype, graphs=lambda: lambda launch: launch
    )
    startup.calibrate = setup.calibrate = lambda *_, **__: []
    engine = SteppedEngine(
        folder, speculative="draft", draft_model=draft, num_speculative_tokens=2, **settings
    )
    assert engine.generate([[5, 6, 7]], sampling, choices=2) == expected
    proposed, accepted = engine.take_counts()
    assert proposed > 6 and accepted >= (proposed if draft else 1)


def interpret_weight_update(folder, new, quantization):
    """Sleeps as on a GPU, where the weights and the pool get new addresses."""
    split_k.TARGET_PROGRAMS, cuda_runner.MIXED_ROWS = 4, (8,)
    settings = {"max_num_seqs": 1, "max_num_batched_tokens": 8, "max_model_len": 32}
    settings["quantization"] = quantization or None
    sampling, captured = SamplingParams(2, logprobs_params=LogprobsParams(logits=True)), []
    startup.select_kernels = lambda _, device, dtype, threads: GpuKernels(
        device, dtype, graphs=lambda: lambda launch: captured.append(launch) or launch
    )
    startup.calibrate = lambda *_, **__: []
    memory.keeps_addresses = lambda storage: not storage.resizable()
    expected = SteppedEngine(new, **settings).generate([[5, 6, 7]], sampling)
    engine, graphs = SteppedEngine(folder, **settings), len(captured) // 2
    engine.update(new)
    assert engine.generate([[5, 6, 7]], sampling) == expected and len(captured) == 2 * graphs
    engine.sleep()
    assert not any(it.untyped_storage().nbytes() for it in tensors_of(engine.model.weights._model))
    engine.update(new)
    assert engine.generate([[5, 6, 7]], sampling) == expected and len(captured) == 3 * graphs


def dry_run_benchmark():
    """Runs the GPU benchmark's code at toy sizes, so that it keeps working where no GPU runs it."""
    split_k.TARGET_PROGRAMS = 1
    benchmark.seconds = lambda work, _: (work(), 1.0)[1]
    shapes = dict.fromkeys(LLAMA_8B, 1) | {"vocab_size": 8, "hidden_size": 16}
    benchmark.main(torch.device("cpu"), shapes, context=16, graphs=None)


def record_launches():
    """A list that gets (kernel, arguments, constants and options) in place of each later launch."""
    seen = []
    triton.JITFunction.run = lambda kernel, *args, grid, warmup, **named: seen.append(
        (kernel, args, named)
    )
    return seen


def launches(dtype, head_dim=128, kv_heads=8, kv_dtype=None):
    """What a layer of Llama-8B's size may launch."""
    seen = record_launches()
    shape = KVShape(1, kv_heads, head_dim, block_size=16, dtype=dtype, quantized=kv_dtype)
    storage = KVStorage(shape, 1, torch.device("cpu"))
    names = [*ARRAYS, "counts", "tiles", "row_sequences", "pieces", "merges", "sampled_tokens"]
    arrays = dict.fromkeys(names, torch.zeros(4, dtype=torch.int32))
    counts = Counts(rows=2, sampled=2, decoding=1, tiles=1)
    ops = cuda_ops.GpuOps(32, storage, Tiling(32, storage), arrays, counts)
    matrix = PlainMatrix(torch.zeros(1, dtype=dtype).expand(28672, 4096), None)
    ops.embed(matrix)
    ops.gated(torch.zeros(2, 4096, dtype=dtype), matrix)
    narrow = PlainMatrix(matrix.weight[:4096], None)
    ops.add_linear(torch.zeros(2, 4096), torch.zeros(2, 4096, dtype=dtype), narrow)
    cuda_sampler.sample(torch.zeros(1, 128256), [GREEDY], arrays["sampled_tokens"])
    ops.norm(torch.zeros(2, 4096), torch.zeros(4096), 1e-5)
    ops.gated(
        torch.zeros(99, 8, dtype=dtype), PlainMatrix(torch.zeros(28672, 8, dtype=dtype), None)
    )
    qkv, rotary = (
        torch.zeros(2, (32 + 2 * kv_heads) * head_dim, dtype=dtype),
        torch.zeros(1, head_dim),
    )
    for window in (0, 4096):
        ops.rope(qkv, rotary)
        ops.write_kv(qkv, layer=0)
        ops.attention(qkv, layer=0, spec=AttentionSpec(window))
    ops.write_kv(qkv, layer=0)  # These two are not fused.
    ops.rope(qkv, rotary)
    ops.norm_heads(qkv, torch.zeros(32 + kv_heads, head_dim), 1e-5)
    for rows, total in ((2, None), (999, torch.zeros(999, 768))):
        grouping = Grouping(torch.zeros(rows), 8, ops.tiling.dot_type)
        stack = matrix.weight[:768].expand(8, -1, -1)
        grouping.multiply(torch.zeros(rows, 4096, dtype=dtype), stack, total)
    return seen


def family_launches(dtype):
    """What the other families add, at their real sizes."""
    seen, cpu = record_launches(), torch.device("cpu")
    arrays = dict.fromkeys(
        [*ARRAYS, "counts", "tiles", "row_sequences", "pieces", "merges"],
        torch.zeros(4, dtype=torch.int32),
    )

    def ops_for(heads, **sizes):
        storage = KVStorage(KVShape(1, block_size=16, dtype=dtype, **sizes), 1, cpu)
        counts = Counts(rows=2, sampled=2, decoding=1, tiles=1)
        return cuda_ops.GpuOps(heads, storage, Tiling(heads, storage), arrays, counts)

    def rows(width):
        return torch.zeros(2, width, dtype=dtype)

    deepseek = ops_for(128, kv_heads=1, head_dim=576, latent=512)
    deepseek.norm_heads(rows(576), torch.zeros(1, 512), 1e-6, first=64)
    deepseek.rope(rows(576), torch.zeros(1, 64))
    deepseek.write_kv(rows(576), layer=0)
    deepseek.attention(rows(128 * 576), layer=0, spec=AttentionSpec(scale=0.1))
    gpt_oss = ops_for(64, kv_heads=8, head_dim=64)
    gpt_oss.attention(rows(80 * 64), layer=0, spec=AttentionSpec(128, sinks=torch.zeros(64)))
    matrix = PlainMatrix(torch.zeros(5760, 8, dtype=dtype), None)
    gpt_oss.gated(torch.zeros(99, 8, dtype=dtype), matrix, Activation(1.702, limit=7.0, shift=1.0))
    gpt_oss.add_norm(torch.zeros(2, 5376), rows(5376), torch.zeros(5376), 1e-6)  # Gemma's
    gpt_oss.norm_heads(rows(8192), torch.zeros(1, 6144), 1e-6)  # MiniMax's
    state = StateShape(key_heads=8, value_heads=16, key_dim=128, value_dim=128, conv_width=4)
    qwen = ops_for(16, kv_heads=2, head_dim=256, state=state)
    qwen.causal_conv(rows(8192), layer=0, weights=torch.zeros(4, 8192))
    qwen.delta_rule(rows(8192), rows(64), layer=0, rates=torch.zeros(2, 32))
    qwen.gate(rows(4096), rows(2048), range(2048, 4096), silu=True)
    grouped = {"top_k": 8, "bias": torch.zeros(256), "groups": 8, "top_groups": 4}
    for count, routing in ((256, grouped), (512, {"top_k": 10})):
        stack, spec = SimpleNamespace(weights=range(count)), RouterSpec(normalized=True, **routing)
        routes = Routes(rows(count), Experts(router=None, routing=spec, gate_up=stack, down=stack))
        routes.add_to(torch.zeros(2, 7168), rows(7168))
    return seen


def use_card(capability):
    capability = int(capability)
    card = Card(capability // 10, SHARED_KB[capability] * 1024, has_fp8=capability >= 89)
    Card.of = lambda device: card
    return card


def compile_launch(capability, kernel, args, named):
    options = {name: value for name, value in named.items() if name not in kernel.arg_names}
    arguments = dict(zip(kernel.arg_names, args, strict=False)) | named
    signature, constants, attributes = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        value = arguments[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name] = POINTERS.get(value.dtype, "*i32")
            attributes[(index,)] = [["tt.divisibility", 16]]
        else:
            signature[parameter.name] = "fp32" if isinstance(value, float) else "i32"
    source = ASTSource(kernel, signature, constants, attributes)
    return triton.compile(source, GPUTarget("cuda", int(capability), 32), options)


def compile_for(capability, dtype, families=""):
    card = use_card(capability)
    seen = (family_launches if families else launches)(getattr(torch, dtype))
    assert len(seen) == 19
    for kernel, args, named in seen:
        compiled = compile_launch(capability, kernel, args, named)
        usage = resources(compiled.asm["cubin"])
        print(kernel.__name__, usage, compiled.metadata.shared)
        assert usage.stack == usage.local == 0, f"{kernel.__name__} spills: {usage}"
        max_kb = 227 if card.is_hopper else 99  # These tiles are the same on all other cards.
        assert compiled.metadata.shared <= max_kb * 1024, "more shared memory than the card has"


def check_shared_memory(capability, dtype, *shapes):
    """Each shape is "head size/KV heads". The first compiles every kernel, the rest attention."""
    card, dtype = use_card(capability), getattr(torch, dtype)
    for shape in shapes:
        for kernel, args, named in launches(dtype, *map(int, shape.split("/"))):
            limit, is_attention = card.shared_bytes, "KEY_TILE" in named
            if is_attention:
                limit = min(limit, attention_bytes(named, card=card, item_bytes=dtype.itemsize))
            if is_attention or shape == shapes[0]:
                used = compile_launch(capability, kernel, args, named).metadata.shared
                print(shape, kernel.__name__, used, "of", limit, flush=True)
                assert used <= limit


def resources(cubin):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "kernel.cubin").write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", path]
        report = subprocess.check_output(command, text=True)
    found = re.findall(r"(REG|STACK|LOCAL):(\d+)", report)
    return SimpleNamespace(**{name.lower(): int(value) for name, value in found})


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
