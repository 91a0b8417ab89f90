"""What kernels read from a mask's data, against the dense mask in NumPy."""

import numpy as np
import pytest

from praxis_cudnn_attn import Mask
from praxis_cudnn_attn.attention.masks import analysis
from tests.support import plain


@pytest.mark.parametrize("seed", range(4))
def test_the_unused_keys_of_any_fields(seed):
    random = np.random.default_rng(seed)
    for q_len in (5, 20, 31):
        for _ in range(8):
            fields = {
                "window": (int(random.integers(6)), 2),
                "q_padding": random.random((2, q_len)) < 0.6,
                "kv_padding": random.random((2, 20)) < 0.2,
                "prefix": random.random((2, 20)) < 0.2,
                "q_offset": random.integers(-3, 9, 2, np.int32),
                "segment_ids": random.integers(3, size=(2, q_len), dtype=np.int32),
            }
            fields = {name: one for name, one in fields.items() if random.random() < 0.6}
            if "segment_ids" in fields:
                fields["kv_segment_ids"] = random.integers(4, size=(2, 20), dtype=np.int32)
            mask = Mask(causal=bool(seed % 2), **fields)
            found = analysis.find_unused_keys(mask, 2, q_len, 20)
            wanted = ~plain.allowed_by(mask, 2, q_len, 20).any(axis=2)
            assert (wanted == (False if found is None else found)).all(), mask
