import random
from dataclasses import replace

import pytest
import torch

from engine.quantization.rounding import INT8_NORM, half_norms, quantize
from engine.quantization.weight import Format, Weight, stack_rows
from tests.engine.kernels.quantized_checks import random_weight

ROUNDED = [Format.INT8, Format.INT4, Format.FP8]


def test_an_element_is_its_code_less_the_zero_point_times_the_scales_of_its_group_and_row():
    torch.manual_seed(0)
    codes, groups = torch.randint(16, (3, 70)).byte(), torch.randperm(70) // 32
    scales, zeros, row_scales = torch.randn(3, 3), torch.randint(-8, 8, (3, 3)), torch.rand(3)
    weight = Weight.of(
        Format.INT4, codes, scales, group_size=32, zeros=zeros, row_scales=row_scales, groups=groups
    )
    expected = (codes - 8.0 - zeros[:, groups]) * scales[:, groups] * row_scales[:, None]
    assert torch.equal(weight.dequantize(), expected)


@pytest.mark.parametrize("format", Format)
def test_any_shard_and_any_stack_of_rows_keep_every_value(format):
    source = random.Random(0)
    for case in range(60):
        weight = random_weight(source, format)
        values = weight.dequantize()
        rows = slice(*sorted(source.sample(range(len(weight) + 1), 2)))
        cuts = [*range(0, weight.inputs, source.choice([1, 16])), weight.inputs]
        inputs = slice(*sorted(source.sample(cuts, 2)))
        shard = weight.rows(rows).slice_inputs(inputs)
        assert torch.equal(shard.dequantize(), values[rows, inputs]), case
        bare = replace(weight, zeros=None, row_scales=None, scales=weight.scales.float())
        stacked = stack_rows([bare, weight]).dequantize()
        assert torch.equal(stacked, torch.cat([bare.dequantize(), values])), case


@pytest.mark.parametrize(
    ("format", "error"), [(Format.INT8, 0.006), (Format.INT4, 0.085), (Format.FP8, 0.03)]
)
def test_rounding_stays_close_at_any_magnitude_and_keeps_zeros(format, error):
    torch.manual_seed(0)
    matrix = torch.randn(64, 1000) * torch.logspace(-12, 12, 64)[:, None]
    matrix[:, :32] = 0
    rounded = quantize(matrix, format).dequantize()
    assert ((rounded - matrix).double().norm(dim=1) / matrix.double().norm(dim=1)).mean() < error
    assert not rounded[:, :32].any()
    assert not quantize(torch.zeros(2, 40), format).dequantize().any()


def test_int8_rounding_limits_every_norm_so_that_all_ranks_round_their_inputs_alike():
    torch.manual_seed(0)
    matrix = torch.cat([torch.randn(999, 320), torch.rand(999, 320), torch.ones(1, 320)])
    codes = quantize(matrix, Format.INT8).data.view(torch.int8).view(-1, 32)
    norms = codes.double().view(-1, 8, 2, 2).norm(dim=(1, 3)).amax(-1)
    assert torch.equal(half_norms(codes).double(), norms.floor() + 1)
    assert 0.98 * INT8_NORM < norms.max() < INT8_NORM


@pytest.mark.parametrize("format", ROUNDED)
def test_a_row_is_rounded_the_same_whichever_rows_are_beside_it(format):
    torch.manual_seed(0)
    matrix = torch.randn(700, 777).bfloat16()
    whole, part = quantize(matrix, format), quantize(matrix[333:], format)
    assert torch.equal(whole.dequantize()[333:], part.dequantize())


@pytest.mark.parametrize("format", ROUNDED)
@pytest.mark.parametrize("broken", [torch.nan, torch.inf, -torch.inf])
def test_a_weight_that_is_not_finite_is_refused(format, broken):
    matrix = torch.ones(2, 64)
    matrix[1, 40] = broken
    with pytest.raises(ValueError, match="NaN or an infinity"):
        quantize(matrix, format)
