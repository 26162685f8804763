"""Loads the C kernels through ctypes, and mirrors the structures of csrc/step.h."""

import ctypes
import enum
import importlib.util
from collections.abc import Sequence
from ctypes import c_char_p, c_float, c_int, c_int32, c_void_p
from typing import Any

import numpy as np
import torch  # First, so that the library finds torch's OpenMP loaded and shares its threads.

from engine.batch import ARRAYS
from engine.plan import SampleRequest
from engine.quantization.weight import Format
from engine.sampling.reference import uniforms

INSTRUCTION_SETS = ("vnni", "avx512", "avx2")  # fastest first
DTYPE_CODES = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.int8: 3,
    torch.float8_e4m3fn: 4,
}
FORMAT_CODES = {Format.INT8: 0, Format.INT4: 1, Format.FP8: 2, Format.FP4: 3}
ANY_INT8 = 4  # the format of int8 weights whose sums need 32 bits
ITEM_PANELS = 4  # as in csrc/matmul.h
MAX_BLOCK, BLOCK_BYTES = 32, 44  # of a block_t, in csrc/activations.h

Kind = enum.IntEnum(
    "Kind",
    "EMBED NORM NORM_HEADS LINEAR LINEAR_ADD GATED ROPE WRITE_KV ATTENTION SELECT "
    "LORA_SHRINK ROUTE SORT GATHER COMBINE PREPARE MULTIPLY ADD_NORM SPLIT_HEADS JOIN_HEADS "
    "CAUSAL_CONV DELTA_RULE SIGMOID_GATE SILU_GATE",
    start=0,
)


class Quantized(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("codes", "scales", "zeros", "row_scales", "order")),
        *((name, c_int32) for name in ("format", "scale_dtype", "columns", "group_size")),
    )


class Op(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("kind", "sampled_only", "in_width", "out_width")),
        *((name, c_int32) for name in ("count", "experts", "normalized", "prepared_bytes")),
        *((name, c_int32) for name in ("group", "first", "size", "groups", "top_groups")),
        *((name, c_float) for name in ("eps", "factor", "slope", "cubic", "limit", "shift")),
        *((name, c_void_p) for name in ("input", "output", "weight", "bias", "rotary")),
        *((name, c_void_p) for name in ("adapters", "slots", "shrunk", "routes", "starts")),
        *((name, c_void_p) for name in ("prepared", "gates")),
    )

    @classmethod
    def of(cls, kind: Kind, x: torch.Tensor, out: torch.Tensor, **more: Any) -> "Op":
        """Stores only the tensors' addresses, so the caller must keep them alive."""
        fields = {"input": x, "output": out, **more}
        plain = {k: it.data_ptr() if torch.is_tensor(it) else it for k, it in fields.items()}
        return cls(kind, in_width=x.shape[1], out_width=out.shape[1], **plain)


class Step(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("dtype", "kv_dtype", "heads", "kv_heads", "head_dim")),
        *((name, c_int32) for name in ("latent", "block_size", "rows", "sequences", "sampled")),
        *((name, c_int32) for name in ("key_heads", "value_heads", "key_dim", "value_dim")),
        *((name, c_int32) for name in ("conv_width", "page_floats", "pages")),
        *((name, c_void_p) for name in ARRAYS),
    )


class Unsupported(Exception):
    """Says why the C kernels cannot run here."""


class Library:
    """The kernels of one instruction set: the named one, or else the best that this CPU has."""

    def __init__(self, instruction_set: str | None = None, path: str | None = None) -> None:
        spec = importlib.util.find_spec("engine.kernels.cpu._native")
        path = path or (spec.origin if spec else None)
        if not path:
            raise Unsupported("they were not built; reinstall with a C compiler that has OpenMP")
        try:
            library = ctypes.CDLL(path)
        except OSError as error:
            raise Unsupported(f"they do not load: {error}") from error
        library.kvrelay_isa.argtypes, library.kvrelay_isa.restype = [c_char_p], c_void_p
        self._run = library.kvrelay_run
        self._run.argtypes = [c_void_p, c_void_p, c_int, c_void_p, c_int]
        self._sample = library.kvrelay_sample
        self._sample.argtypes = [c_void_p, c_void_p, c_int, c_void_p, c_int, c_void_p, c_int]
        for self.name in [instruction_set] if instruction_set else INSTRUCTION_SETS:
            if isa := library.kvrelay_isa(self.name.encode()):
                self._isa, self.lanes = isa, c_int.from_address(isa).value
                return
        raise Unsupported(f"this CPU has no {self.name.upper()}")

    def run(self, ops: "ctypes.Array[Op]", first: int, end: int, step: Step, threads: int) -> None:
        """Runs ops[first:end], without the GIL."""
        start = ctypes.addressof(ops) + first * ctypes.sizeof(Op)
        if self._run(self._isa, start, end - first, ctypes.addressof(step), threads):
            raise MemoryError("the CPU kernels could not allocate their scratch memory")

    def sample(
        self, logits: torch.Tensor, requests: Sequence[SampleRequest], threads: int
    ) -> list[int]:
        values = logits.contiguous().numpy()
        tokens, rows, params = values.argmax(-1), [], []  # Greedy rows keep their argmax.
        for row, (request, number) in enumerate(zip(requests, uniforms(requests), strict=True)):
            sampling, peak = request.sampling, values[row, tokens[row]]
            if (temperature := sampling.safe_temperature) and np.isfinite(peak):
                rows.append(row)
                params.append(  # a sample_request_t
                    (row, peak, temperature, sampling.top_k, sampling.top_p, number)
                )
        if rows:
            table, sampled = np.array(params, np.float64), np.empty(len(rows), np.int32)
            failed = self._sample(
                self._isa,
                values.ctypes.data,
                values.shape[1],
                table.ctypes.data,
                len(rows),
                sampled.ctypes.data,
                threads,
            )
            if failed:
                raise MemoryError("the CPU sampler could not allocate its scratch memory")
            tokens[rows] = sampled
        token_ids: list[int] = tokens.tolist()
        return token_ids
