"""The list of changes to other people's code."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from praxis.layers import attentions, transformers

from praxis_cudnn_attn import Mask
from praxis_cudnn_attn.compat import changes
from praxis_cudnn_attn.layers.praxis_masks import CarriedMask
from praxis_cudnn_attn.layers.stacks import accepting_stack_masks
from tests.support.samples import PACKED

STOCK = transformers.compute_attention_masks_for_fprop.__wrapped__


def test_the_plain_function_changes_no_setting_and_no_function(tmp_path):
    root = Path(__file__).parents[2]
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.compat.guest"]
    changed = json.loads(subprocess.check_output(command, cwd=root, env=environment))
    assert changed == {"on a CPU": [], "on a GPU": [], "with a compilation cache": [], "loaded": []}


def test_a_change_that_is_not_listed_is_refused():
    with pytest.raises(KeyError, match=r"jax.jit is not in CHANGES"):
        changes.put("jax.jit", None)


def test_overlapping_replacements_end_with_the_original():
    """As when two threads emulate, and the first to start is the first to finish."""
    original = jax.device_count
    first, second = (changes.temporarily("jax.device_count", value) for value in (1, 2))
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert jax.device_count == 2
    second.__exit__(None, None, None)
    assert jax.device_count is original


@pytest.mark.parametrize("carried", [False, True], ids=["array", "Mask"])
def test_the_stack_s_wrapper_passes_on_an_argument_that_it_does_not_know(carried, log):
    def newer(*args, transposed=None, **kwargs):
        mask, cross = STOCK(*args, **kwargs)
        return mask.swapaxes(2, 3) if transposed else mask, cross

    array = attentions.segment_mask(PACKED)
    segments = CarriedMask.from_mask(Mask(segment_ids=PACKED), "float32") if carried else array
    inputs = np.zeros((*PACKED.shape, 1), np.float32)
    paddings = (PACKED == 0).astype(np.float32)
    combine = accepting_stack_masks(newer)
    got, _ = combine(inputs, paddings, True, segments, transposed=True)
    np.testing.assert_array_equal(got, newer(inputs, paddings, True, array, transposed=True)[0])
    assert len(log()) == carried
    assert (
        isinstance(combine(inputs, paddings, True, segments, transposed=None)[0], CarriedMask)
        == carried
    )
