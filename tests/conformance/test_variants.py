"""The code in docs/variants.md, against each variant's definition in NumPy."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import image

from scripts.variants import cases, passes, pictures
from scripts.variants.cases import VARIANTS, Shape
from tests.support.backends import only
from tests.support.parity import assert_matches, precision

SHAPE = Shape(288, rows=2, heads=2)
every_variant = pytest.mark.parametrize("variant", VARIANTS)


def by_definition(case, query, key, value, d_out):
    """Returns the output and the gradients, in float64, with no automatic differentiation."""
    query, key, value, d_out = (
        np.float64(array).swapaxes(1, 2) for array in (query, key, value, d_out)
    )
    scale = query.shape[3] ** -0.5
    has_gates = case.name == "forgetting_gate"
    allowed = [case.allowed(row, range(case.q_len), SHAPE.length) for row in range(SHAPE.rows)]
    weights = np.exp(scale * query @ key.mT) * np.stack(allowed)[:, None]
    if has_gates:  # a token's gate stands between the keys before it and the queries from it on
        for token in range(SHAPE.length):
            weights[..., token:, :token] *= np.exp(
                np.float64(case.arrays[0][..., token, None, None])
            )
    weights /= weights.sum(axis=3, keepdims=True)
    out = weights @ value
    d_logits = weights * (d_out @ value.mT - (d_out * out).sum(axis=3, keepdims=True))
    by_head = out, scale * d_logits @ key, scale * d_logits.mT @ query, weights.mT @ d_out
    results = [array.swapaxes(1, 2) for array in by_head]
    if has_gates:
        d_gates = [d_logits[..., token:, :token].sum(axis=(2, 3)) for token in range(SHAPE.length)]
        results.append(np.stack(d_gates, axis=2))
    return tuple(results)


def compare(backend, variant):
    case = variant(SHAPE)
    *x, d_out = passes.random_rows(case, SHAPE, jnp.float32, head_dim=16)
    with precision(jnp.float32):
        got = jax.jit(passes.both(case, backend.name))(x, case.arrays, d_out)
    assert_matches(got, by_definition(case, *x, d_out))


@only("blockwise")
@every_variant
def test_outputs_and_gradients(backend, variant):
    compare(backend, variant)


@pytest.mark.long
@only("triton")
@every_variant
def test_outputs_and_gradients_on_triton(backend, variant):
    compare(backend, variant)


@every_variant
def test_the_picture_is_current(variant):
    case = variant(pictures.SHAPE)
    shown = 255 * image.imread(pictures.path(case))[..., :3]
    message = "Run `python -m scripts.variants pictures`."
    np.testing.assert_allclose(shown, pictures.pixels(case), atol=1.5, err_msg=message)


def test_every_variant_on_the_page_has_a_definition():
    shown = re.findall(r"\(images/(\w+)\.png\)", cases.PAGE.read_text(encoding="utf-8"))
    assert shown == [variant.__name__ for variant in VARIANTS]
