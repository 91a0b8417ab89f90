"""The checks of a caller's mask, and its canonical form."""

import dataclasses

import pytest

from praxis_cudnn_attn import Mask, dot_product_attention
from tests.support import plain


def test_an_offset_that_is_set_after_or_needs_the_whole_sequence():
    last_two = Mask(segment_ids=[[1, 2]], kv_segment_ids=[[1, 1, 2, 2, 3, 3]])
    moved = dataclasses.replace(last_two | Mask(window=(0, 0)), q_offset=4)
    with pytest.raises(ValueError, match=r"\(1, 6\), got \(1, 2\)"):
        dot_product_attention(*plain.operands(1, 2, 1, 8, kv_len=6), mask=moved)
