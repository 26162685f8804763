"""Converts between floats and quantised codes, inside other Triton kernels.

An 8-bit code's type gives its format. Triton has no FP8 type before sm_89, so there an E4M3 code is
a uint8, and is decoded from its bits.
"""

import triton
import triton.language as tl

from engine.quantization import rounding

FP8_MAX = tl.constexpr(float(rounding.FP8_MAX))
TINY = tl.constexpr(rounding.TINY)


@triton.jit
def decode(codes, DTYPE: tl.constexpr):
    """The values of int8 or E4M3 codes, which any float type holds exactly. Casts a float."""
    if codes.dtype == tl.uint8:
        # These bits are a float16 that is 2^8 too small, for subnormal codes too.
        bits = codes.to(tl.uint16)
        bits = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
        codes = bits.to(tl.float16, bitcast=True) * 256
    return codes.to(DTYPE)


@triton.jit
def decode_nibbles(packed, FORMAT: tl.constexpr):
    """float32 values of INT4 or FP4 codes, two to a byte. The last axis doubles."""
    codes = tl.interleave(packed & 15, packed >> 4)
    if FORMAT == "fp4":
        bits = codes.to(tl.uint16)
        bits = ((bits & 8) << 12) | ((bits & 7) << 9)  # a float16 that is 2^14 too small
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 2**14
    else:
        # These bits are the float 2^23 + code. A conversion instruction has less throughput.
        values = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (2**23 + 8)
    return values


@triton.jit
def scale_for(peaks, CODE_TYPE: tl.constexpr):
    """The scale that gives the largest code to a magnitude of `peaks`."""
    return tl.maximum(tl.div_rn(peaks, 127.0 if tl.int8 == CODE_TYPE else FP8_MAX), TINY)


@triton.jit
def encode(values, scales, CODE_TYPE: tl.constexpr):
    """The nearest codes to values / scales, with ties to even, as `round_vectors` gives them.

    Adding a large power of two makes the hardware round, and leaves the code in the sum's low bits.
    """
    scaled = tl.div_rn(values, scales)
    if tl.int8 == CODE_TYPE:
        codes = (tl.clamp(scaled, -127.0, 127.0) + 1.5 * 2**23).to(tl.int32, bitcast=True)
    else:
        size = tl.minimum(tl.abs(scaled), FP8_MAX)
        subnormal = (size + 2**14).to(tl.int32, bitcast=True) & 15
        # Rounds off 20 bits of the mantissa, and moves the exponent's bias from 127 to 7.
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        sign = (scaled.to(tl.int32, bitcast=True) >> 24) & 0x80
        codes = tl.where(size < 2**-6, subnormal, normal) | sign
    return codes.to(tl.int8).to(CODE_TYPE, bitcast=True)
