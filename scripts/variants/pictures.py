"""Draws each variant from the weights that attention really gives its keys."""

from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from matplotlib import image

from praxis_cudnn_attn import dot_product_attention
from scripts.variants.cases import PAGE, VARIANTS, Case, Shape

SHAPE = Shape(64)
_PIXELS_A_CELL = 3
# The colours of a key with no weight, and of a query's heaviest key.
_HIDDEN = np.array([236, 239, 244])
_SEEN = np.array([31, 78, 140])


def path(case: Case) -> Path:
    """Returns the file of a case's picture."""
    return PAGE.parent / "images" / f"{case.name}.png"


def pixels(case: Case) -> Any:
    """Returns a case's picture, as RGB, with a row of cells for each query."""
    # With equal logits and one-hot values, a query's output is its weight on each key.
    value = jnp.eye(SHAPE.length)[None, :, None]
    key = jnp.zeros_like(value)
    options = case.options(*map(jnp.asarray, case.arrays))
    out = dot_product_attention(key[:, : case.q_len], key, value, **options)
    weights = np.asarray(out)[0, :, 0]
    shade = (weights / weights.max(axis=1, keepdims=True))[..., None]
    colours = np.rint(_HIDDEN + shade * (_SEEN - _HIDDEN)).astype(np.uint8)
    return colours.repeat(_PIXELS_A_CELL, axis=0).repeat(_PIXELS_A_CELL, axis=1)


def draw() -> None:
    """The picture of each variant."""
    for variant in VARIANTS:
        case = variant(SHAPE)
        image.imsave(path(case), pixels(case))
        print(f"Wrote {path(case)}")
