"""The one standard of comparison: stock Praxis in float32, outputs and all gradients.

In 16 bits, an array's error against float32 may be at most twice that of stock in 16 bits. Most
layers in the tests have no projection biases, since a key bias's gradient is only rounding error.
"""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
from praxis import base_layer

from praxis_cudnn_attn import fuse_attention

FLOAT32_TOLERANCE = 2e-5


def noise(seed, *shape):
    """Returns normal noise that bfloat16 holds exactly, so every precision starts the same."""
    values = np.random.default_rng(seed).normal(size=shape)
    return values.astype(jnp.bfloat16).astype(np.float32)


def errors(got, reference):
    """Returns each array's distance from the reference, relative to the reference's norm.

    A gradient that should be 0, such as a key bias's, is measured against the largest instead.
    """
    assert jax.tree.structure(got) == jax.tree.structure(reference)
    sizes = jax.tree.map(lambda array: np.linalg.norm(np.asarray(array, np.float64)), reference)
    largest = max(jax.tree.leaves(sizes))
    assert largest > 0

    def error(array, wanted, size):
        assert array.shape == wanted.shape
        distance = np.linalg.norm(np.asarray(array, np.float64) - np.asarray(wanted, np.float64))
        return distance / (size if size > 1e-5 * largest else largest)

    distances = jax.tree.map(error, got, reference, sizes)
    return {
        jax.tree_util.keystr(path): value for path, value in jax.tree.leaves_with_path(distances)
    }


def assert_matches(got, reference, stock=None, *, rounding=0):
    """Asserts that each array of `got` is close to that of the float32 `reference`.

    Its relative error may be the largest of `FLOAT32_TOLERANCE`, `rounding`, and twice the error of
    `stock`, which is stock's result in 16 bits.
    """
    allowed = errors(stock, reference) if stock is not None else {}
    for name, error in errors(got, reference).items():
        limit = max(2 * allowed.get(name, 0), rounding, FLOAT32_TOLERANCE)
        assert error <= limit, f"{name} is off by {error:.2e}, and the limit is {limit:.2e}"


def precision(dtype):
    """Returns a context that makes float32 products exact. A GPU's are good to only 3 digits."""
    exact = dtype == jnp.float32
    return jax.default_matmul_precision("highest") if exact else contextlib.nullcontext()


def with_gradients(function, dtype, *, jit=True):
    """Makes `function(floats, *rest)` give its outputs, and its gradients by `floats`."""

    def run(floats, *rest):
        def cast(floats):
            return function(jax.tree.map(lambda array: array.astype(dtype), floats), *rest)

        with precision(dtype):
            out, pull_back = jax.vjp(cast, floats)
            (grads,) = pull_back(jnp.asarray(noise(99, *out.shape), out.dtype))
        return {"out": out, "grad": grads}

    return jax.jit(run) if jit else run


class Pair:
    """A stock config and its fused counterpart, on the same variables.

    `call(apply, inputs, *data)` returns one array. `inputs` get gradients, as do the variables.
    Without `jit`, layers of the same size share their compiled kernels, which saves much time.
    """

    def __init__(self, config, call, *, do_eval=False, fuse=fuse_attention, jit=True):
        self._config = config
        self._call = call
        self._fuse = fuse
        self._jit = jit
        self._context = base_layer.JaxContext.HParams(do_eval=do_eval)
        self._variables = None
        self.runner = functools.cache(self.runner)

    def check(self, backend, inputs, *data):
        """Asserts that the fused layer matches stock on a `backends.Backend`."""
        got = self.run(backend.name, backend.dtype, inputs, *data)
        stock = None
        if backend.dtype != jnp.float32:
            stock = self.run(None, backend.dtype, inputs, *data)
            assert got["out"].dtype == stock["out"].dtype
        assert_matches(got, self.run(None, jnp.float32, inputs, *data), stock)

    def run(self, backend, dtype, inputs, *data):
        """Returns the output and the gradients on the backend of this name, or stock's for None."""
        return self.runner(backend, dtype)((self.variables(inputs, *data), inputs), *data)

    def variables(self, inputs, *data):
        """Returns stock's variables, all random: those that start at 0 would hide their use."""
        if self._variables is None:
            shapes = self.shapes(None, inputs, *data)
            leaves, tree = jax.tree.flatten(shapes)
            self._variables = tree.unflatten(
                noise(seed, *leaf.shape) / 4 for seed, leaf in enumerate(leaves)
            )
        return self._variables

    def shapes(self, backend, inputs, *data):
        """Traces the layer, and returns the shapes of its variables."""
        layer = self._layer(backend, jnp.float32)
        shapes = []

        def init(*args, **kwargs):
            out, variables = layer.init_with_output(jax.random.key(0), *args, **kwargs)
            params = base_layer.maybe_unbox_value(variables["params"])
            shapes.append(jax.tree.map(lambda v: jax.ShapeDtypeStruct(v.shape, v.dtype), params))
            return out

        with base_layer.JaxContext.new_context(hparams=self._context):
            jax.eval_shape(functools.partial(self._call, init), inputs, *data)
        return {"params": shapes[0]}

    def _layer(self, backend, dtype):
        config = self._config.clone().set(fprop_dtype=dtype)
        return base_layer.instantiate(self._fuse(config, backend) if backend else config)

    def runner(self, backend, dtype):
        """Returns the function that `run` calls, which takes `(variables, inputs)` and the data."""
        layer = self._layer(backend, dtype)

        def forward(floats, *data):
            apply = functools.partial(layer.apply, floats[0], rngs={"random": jax.random.key(1)})
            with base_layer.JaxContext.new_context(hparams=self._context):
                return self._call(apply, floats[1], *data)

        return with_gradients(forward, dtype, jit=self._jit)
