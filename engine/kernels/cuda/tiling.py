"""The sizes and compile-time constants that a step's kernels are launched with."""

import operator
from dataclasses import dataclass
from functools import partial

import torch
import triton
import triton.language as tl

from engine.kernels.cuda.shared_memory import MIN_TILE, Card, fit_attention
from engine.kv_cache.storage import KVStorage

SKINNY_ROWS = 16  # A GEMM of more rows goes to cuBLAS.


@dataclass(frozen=True)
class Counts:
    """The sizes that a step's kernels are launched for. A padded step uses only part of them."""

    rows: int
    sampled: int
    decoding: int  # rows of the leading sequences that have few: a token, and any draft tokens
    tiles: int  # query tiles of the other sequences

    def covers(self, other: "Counts") -> bool:
        return all(map(operator.ge, vars(self).values(), vars(other).values()))


class Tiling:
    """The kernels' compile-time constants and launch options, for one model and device."""

    def __init__(self, heads: int, storage: KVStorage) -> None:
        shape, float32 = storage.shape, storage.shape.dtype == torch.float32
        card = Card.of(storage.tensor.device)
        self.group_tile = triton.next_power_of_2(heads // shape.kv_heads)
        self.dim_tile = max(16, triton.next_power_of_2(shape.head_dim))
        self.model = {
            "HEADS": heads,
            "KV_HEADS": shape.kv_heads,
            "HEAD_DIM": shape.head_dim,
            "BLOCK_SIZE": shape.block_size,
            "DIM_TILE": self.dim_tile,
        }
        dot_type = getattr(tl, str(shape.dtype).removeprefix("torch."))
        if triton.knobs.runtime.interpret and shape.dtype == torch.bfloat16:
            dot_type = tl.float32  # The interpreter multiplies bfloat16 as integers.
        self.dot_type = dot_type
        self.kv_dtype = card.code_dtype(shape.quantized or shape.dtype)
        self.skinny = {"ROW_TILE": SKINNY_ROWS, "DOT_TYPE": dot_type}
        self.skinny |= {"num_stages": 5 if card.is_hopper else 3}
        # The programs that one row, or one tile, takes for each split of its keys.
        self.split_width = triton.cdiv(heads, MIN_TILE) if shape.latent else shape.kv_heads
        if shape.latent:  # These tiles fit every card at DeepSeek's sizes, and have not been timed.
            self.tile_tokens = 1
            self.latent = {name: self.model[name] for name in ("HEADS", "HEAD_DIM", "BLOCK_SIZE")}
            self.latent |= {
                "LATENT": shape.latent,
                "ROPE_TILE": max(MIN_TILE, triton.next_power_of_2(shape.head_dim - shape.latent)),
                "LATENT_TILE": max(MIN_TILE, triton.next_power_of_2(shape.latent)),
                "QUERY_TILE": MIN_TILE,
                "KEY_TILE": 16 if float32 else 32,
                "DOT_TYPE": dot_type,
                "num_warps": 8,
                "num_stages": 1 if float32 else 2,
            }
            return
        # The fastest tiles of a sweep on an H200 at Llama-8B's shapes. Other cards and larger heads
        # start from a shorter pipeline, and any tiles shrink until they fit the card.
        shared = self.model | {"KEY_TILE": 16 if float32 else 64, "DOT_TYPE": dot_type}
        query_tile = max(16 if float32 else 128, self.group_tile)
        prefill = shared | {"QUERY_TILE": query_tile, "num_warps": 8, "num_stages": 5}
        if float32 or self.dim_tile > 128 or not card.is_hopper:
            prefill |= {"KEY_TILE": 16 if float32 else 32, "num_stages": 2}
        decode = shared | {"QUERY_TILE": max(16, self.group_tile), "num_warps": 2, "num_stages": 3}
        if shape.quantized:  # Two warps have too few registers to widen a tile of codes.
            decode |= {"num_warps": 4, "maxnreg": 255}
        fit = partial(
            fit_attention, card=card, item_bytes=shape.dtype.itemsize, group_tile=self.group_tile
        )
        self.prefill, self.decode = fit(prefill), fit(decode)
        self.tile_tokens = self.prefill["QUERY_TILE"] // (heads // shape.kv_heads)
