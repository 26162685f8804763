import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.kernels.cuda.split_k import max_merges, max_pieces, plan_splits


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 200_000) | st.integers(1, 9), max_size=300), st.integers(1, 64))
def test_each_row_has_its_pieces_in_order_within_the_grid(lengths, width):
    pieces, merges = plan_splits(np.array(lengths, np.int32), width)
    splits = np.bincount(pieces[:, 0], minlength=len(lengths)).tolist()
    assert pieces.tolist() == [[row, n, it] for row, it in enumerate(splits) for n in range(it)]
    assert merges.tolist() == [
        [row, sum(splits[:row]), count] for row, count in enumerate(splits) if count > 1
    ]
    assert 0 not in splits
    assert len(pieces) <= max_pieces(len(lengths), width)
    assert len(merges) <= max_merges(len(lengths), width)


def test_one_long_context_in_a_large_batch_is_split_and_the_others_are_not():
    _, merges = plan_splits(np.array([2048] * 255 + [131_072]), width=8)
    assert merges.tolist() == [[255, 255, 25]]


def test_a_small_batch_of_equal_contexts_fills_the_gpu():
    assert [len(plan_splits(np.full(rows, 4096), 8)[0]) for rows in (1, 4, 64)] == [32, 64, 64]
