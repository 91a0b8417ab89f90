"""Compares a fused attention layer, block, stack or model with stock Praxis, on made-up batches.

It builds each version of the config, and makes weights whose logits have a trained model's size.
It then compares the outputs and gradients in training, and each kind of layer's steps of decoding.
"""

import contextlib
import copy
import functools
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import fiddle as fdl
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from praxis import base_layer, layers, pax_fiddle

from praxis_cudnn_attn import pax
from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.common.log import log_once
from praxis_cudnn_attn.comparison import calls, decoding, long_rows, measure, sharpening, variants
from praxis_cudnn_attn.comparison.agreement import LOSS, Comparison
from praxis_cudnn_attn.comparison.sharpening import Sharpened
from praxis_cudnn_attn.comparison.survey import Path, Survey
from praxis_cudnn_attn.comparison.witness import Checked, Witness
from praxis_cudnn_attn.layers import conversion

_SEED = 0
# What a message calls each array that is not a gradient.
_OUTPUTS = {
    LOSS: "the output",
    "output": "the output",
    "prefill": "the prefill's output",
    "steps": "the output of extend_step",
}


def assert_matches_stock(
    config: Any, backend: str | None, batch_size: int | None, seq_len: int, witness: Witness
) -> Checked:
    """Implements `testing.assert_matches_stock`, which describes the arguments."""
    # A window must hide keys even in a packed row's documents.
    config = variants.with_windows_of_at_most(_layer_to_run(config), max(seq_len // 4, 1))
    fused, stock = _fused_and_stock(config, backend)
    batches = _batches(stock, rows=batch_size or _default_batch_size(config), length=seq_len)
    build = functools.partial(_Model, batch=batches["causal"], witness=witness)
    comparisons = measure.Models.create(fused, stock, config.fprop_dtype or config.dtype, build)

    weights = _new_weights(comparisons[0], batches["causal"])
    failures = _first_failures(comparisons, weights, batches)
    for path in weights.large:
        layer = comparisons[0].fused.survey.layers[path]
        failures += long_rows.failures(
            layer, weights.usual, queries=seq_len, length=witness.job_seq_len
        )

    checked = witness.verdict(failures, "stock Praxis")
    if checked.backends <= {"stock"}:
        reason = next(iter(witness.choices), "No layer reached the fused method.")
        warnings.warn(f"No fused kernel ran, so none was compared. {reason}", stacklevel=3)
    return checked


def _fused_and_stock(config: Any, backend: str | None) -> tuple[Any, Any]:
    """Returns both versions of a config, whichever of them it is itself."""
    fused = copy.deepcopy(config)
    stock = conversion.unfuse(config)
    if stock == config and not variants.fused_layers(config):
        fused = pax.fuse_attention(config)
    if backend:
        for layer in variants.fused_layers(fused):
            layer.backend = backend
    return fused, stock


def _new_weights(models: "measure.Models[_Model]", batch: calls.Batch) -> Sharpened:
    """Makes the sets of variables on which the models are compared."""
    variables = models.float32.new_variables()
    models.fused.loss_and_gradients.trace(variables, batch)  # this fills its survey
    paths = models.fused.survey.first_of_each_kind()
    run = functools.partial(models.float32.loss_and_gradients, batch=batch)
    return sharpening.sharpen(variables, paths, models.float32.survey, run)


def _first_failures(
    comparisons: "list[measure.Models[_Model]]", weights: Sharpened, batches: dict[str, calls.Batch]
) -> list[str]:
    """Compares training and then decoding, and returns the messages of the first part to fail."""
    length = batches["causal"].ids.shape[1]
    for models in comparisons:
        for variables in weights.sets:
            failures = _failures_in_training(models, variables, batches)
            if failures:
                return failures
        for path in weights.large:
            failures = _failures_in_decoding(models, path, weights, length)
            if failures:
                return failures
    return []


def _failures_in_training(
    models: "measure.Models[_Model]", variables: Any, batches: dict[str, calls.Batch]
) -> list[str]:
    runs = models.map(lambda model: model.loss_and_gradients)
    failures = []
    for name, batch in batches.items():
        results = measure.compare(runs, variables, [batch]).results
        failures += _worst_failures(f"On the {name} batch", results)
    return failures


def _failures_in_decoding(
    models: "measure.Models[_Model]", path: Path, weights: Sharpened, length: int
) -> list[str]:
    layer = models.float32.survey.layers[path]
    if not layer.decodes:
        return []
    if not layer.has_usual_arguments:
        name = type(layer.module).__name__
        log_once(logging.WARNING, f"Decoding is not compared, since {name} takes other arguments.")
        return []

    decoders = models.map(lambda model: model.decoder(path))
    check = decoding.Check(layer, decoders, length=length, seed=_SEED)
    results = [check.compare(variables) for variables in (weights.usual, weights.large[path])]
    return _worst_failures("In decoding", measure.worst_of(results))


def _worst_failures(where: str, results: dict[str, Comparison]) -> list[str]:
    """Returns a sentence for each of the three arrays, at most, that are furthest past a limit."""
    wrong = [result for result in results.values() if result.excess > 1]
    worst = sorted(wrong, key=lambda result: -result.excess)[:3]
    return [f"{where}, {_describe(result)}." for result in worst]


def _describe(result: Comparison) -> str:
    name = _OUTPUTS.get(result.name, f"the gradient of {result.name}")
    if result.fused_error is None or result.allowed_error is None:
        return f"{name} is not finite"
    return f"{name} is off by {result.fused_error:.1e}, and the limit is {result.allowed_error:.1e}"


def _layer_to_run(config: Any) -> Any:
    """Returns a named copy of a layer's config, or of the one that a task or Pax model wraps.

    If the layer sets no `fprop_dtype`, it gets that of the nearest wrapper that does.
    """
    if not isinstance(config, fdl.Buildable):
        raise TypeError(f"Expected a pax_fiddle.Config, got {type(config).__name__}.")
    config = copy.deepcopy(config)
    dtype = None
    while not calls.can_call(conversion.built_class(config)):
        dtype = getattr(config, "fprop_dtype", None) or dtype
        config = _unwrap(config)
    return config.set(name=config.name or "layer", fprop_dtype=config.fprop_dtype or dtype)


def _unwrap(config: Any) -> Any:
    """Returns the config of a task's model, or of a Pax model's layer."""
    for name in ("model", "lm_tpl", "model_tpl"):
        inner = getattr(config, name, None)
        if inner:
            return inner
    raise TypeError(
        "Expected a config of an attention layer, a Transformer, a stack, a language or "
        f"sequence model, or a task, got {conversion.built_class(config).__name__}."
    )


def _default_batch_size(config: Any) -> int:
    """Returns the smallest even number of rows that every pipeline can cut into microbatches."""
    divisors = [
        pipeline.num_pipeline_microbatches or pipeline.pipeline_microbatch_size
        for pipeline in conversion.configs(config, layers.PipelinedTransformer)
    ]
    return int(np.lcm.reduce([2, *divisors]))


def _batches(config: Any, rows: int, length: int) -> dict[str, calls.Batch]:
    """Returns a causal, a padded and a packed batch, by name.

    Documents end inside tiles, and one of them has a single token.
    """
    fraction = np.arange(length) / length
    four_documents = 1 + np.searchsorted([0.11, 0.11 + 1 / length, 0.63], fraction, "right")
    two_documents = np.where(fraction < 0.43, 1, 2)
    # The segment ids that a batch's rows take in turn. 0, or False, is padding.
    ids_by_batch: dict[str, list[Any]] = {
        "causal": [np.ones(length)],
        "padded": [fraction < 0.57, fraction >= 0.21, fraction < 0.93],
        "packed": [np.where(fraction < 0.9, four_documents, 0), two_documents],
    }

    batches = {}
    for name, patterns in ids_by_batch.items():
        ids = np.array([patterns[row % len(patterns)] for row in range(rows)], np.int32)
        batches[name] = calls.batch_for(config, ids, _SEED + 1)
    return batches


class _Model:
    """One version of the config: float32, stock or fused.

    Args:
      config: The version's config.
      precision: JAX's matmul precision.
      is_reference: True for the float32 and stock versions.
      batch: The batch on which the variables are initialised.
      witness: Is told which kernels the fused version runs.
    """

    def __init__(
        self,
        config: Any,
        precision: str | None,
        is_reference: bool,
        *,
        batch: calls.Batch,
        witness: Witness,
    ) -> None:
        self.layer = pax_fiddle.instantiate(config)
        self.survey = Survey()
        self.loss_and_gradients: Any = jax.jit(self._loss_and_gradients)
        self._batch = batch
        self._precision = precision
        self._is_fused = not is_reference
        self._rules = variants.as_reference if is_reference else contextlib.nullcontext
        # `recording` only keeps a reference's choices of backend out of the log.
        self._watching = selection.recording if is_reference else witness.watching

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the variables, by name."""
        with selection.recording():
            variables = jax.eval_shape(self._initialize)
        return {name: array.shape for name, array in variants.by_name(variables).items()}

    def new_variables(self) -> Any:
        """Returns new variables plus noise, since a weight of 0 would hide a fault in its use."""
        with selection.recording():
            variables = jax.device_get(jax.jit(self._initialize)())
        random = np.random.default_rng(_SEED)

        def add_noise(array: Any) -> Any:
            size = np.sqrt(np.mean(np.square(array, dtype=np.float32)))
            if size == 0:
                size = 0.5
            return (array + 0.2 * size * random.standard_normal(array.shape)).astype(array.dtype)

        params = jax.tree.map(add_noise, variables[base_layer.PARAMS])
        return variables | {base_layer.PARAMS: params}

    def decoder(self, path: Path) -> decoding.Decoder:
        """Returns a `Decoder` for one attention layer. The model must have been traced."""
        tracing = functools.partial(self._tracing, do_eval=True)
        return decoding.Decoder(self.survey.layers[path].module, tracing, is_fused=self._is_fused)

    @contextlib.contextmanager
    def _tracing(self, *, do_eval: bool) -> Iterator[None]:
        """Enters all the contexts in which this version is traced."""
        context = base_layer.JaxContext.HParams(do_eval=do_eval)
        with (
            base_layer.JaxContext.new_context(hparams=context),
            jax.default_matmul_precision(self._precision),
            self._rules(),
            self._watching(),
        ):
            yield

    def _initialize(self) -> Any:
        """Returns Praxis's initial parameters and non-trainable variables."""
        variables: dict[str, Any] = {}

        def init(*args: Any, **kwargs: Any) -> Any:
            keys = calls.random_keys(_SEED)
            out, boxed = self.layer.init_with_output(keys, *args, **kwargs)
            variables.update(base_layer.maybe_unbox_value(boxed))
            return out

        training = base_layer.JaxContext.HParams(do_eval=False)
        with base_layer.JaxContext.new_context(hparams=training):
            calls.call_layer(self.layer, init, self._batch, is_fused=self._is_fused)
        collections = base_layer.PARAMS, base_layer.NON_TRAINABLE
        return {name: variables[name] for name in collections if name in variables}

    def _loss_and_gradients(self, variables: Any, batch: calls.Batch) -> dict[str, Array]:
        """Returns the output, its mean square as the loss, and each gradient, by name.

        The gradients are not those of that loss. They come from a random gradient of the output.
        """

        def forward(params: Any, inputs: Any) -> Array:
            def apply(*args: Any, **kwargs: Any) -> Any:
                out, _ = self.layer.apply(
                    variables | {base_layer.PARAMS: params},
                    *args,
                    rngs=calls.random_keys(1),
                    mutable=[base_layer.AUX_LOSS, base_layer.NON_TRAINABLE],
                    **kwargs,
                )
                return out

            with_inputs = batch._replace(inputs=inputs)
            out = calls.call_layer(self.layer, apply, with_inputs, is_fused=self._is_fused)
            return out.astype(jnp.float32)

        with self._tracing(do_eval=False), self.survey.watching():
            out, pull_back = jax.vjp(forward, variables[base_layer.PARAMS], batch.inputs)
            d_params, d_inputs = pull_back(jax.random.normal(jax.random.key(2), out.shape))

        results = {LOSS: jnp.mean(jnp.square(out)), "output": out, **variants.by_name(d_params)}
        if d_inputs is not None:
            results["the inputs"] = d_inputs
        return results
