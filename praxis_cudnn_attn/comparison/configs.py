"""Compares any attention, block, stack or model config with stock, on batches made up for it."""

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
_OUTPUTS = {
    LOSS: "the output",
    "output": "the output",
    "prefill": "the prefill's output",
    "steps": "the output of extend_step",
}


def assert_matches_stock(
    config: Any, backend: str | None, batch_size: int | None, seq_len: int, witness: Witness
) -> Checked:
    # A window must hide keys even in a packed row's documents.
    config = variants.with_windows_of_at_most(_layer_of(config), max(seq_len // 4, 1))
    fused, stock = copy.deepcopy(config), conversion.unfuse(config)
    if stock == config and not variants.fused_layers(config):
        fused = pax.fuse_attention(config)
    for layer in variants.fused_layers(fused) if backend else ():
        layer.backend = backend
    batches = dict(_batches(stock, batch_size or _default_batch_size(config), seq_len))
    build = functools.partial(_Model, batch=batches["causal"], witness=witness)
    comparisons = measure.Models.of(fused, stock, config.fprop_dtype or config.dtype, build)

    weights = _weights(comparisons[0], batches["causal"])
    failures = _first_failures(comparisons, weights, batches)
    for path in weights.large:
        layer = comparisons[0].fused.survey.layers[path]
        failures += long_rows.failures(layer, weights.usual, seq_len, witness.job_seq_len)
    checked = witness.verdict(failures, "stock Praxis")
    if checked.backends <= {"stock"}:
        reason = next(iter(witness.choices), "No layer reached the fused method.")
        warnings.warn(f"No fused kernel ran, so none was compared. {reason}", stacklevel=3)
    return checked


def _weights(models: "measure.Models[_Model]", batch: calls.Batch) -> Sharpened:
    variables = models.float32.new_variables()
    models.fused.loss_and_gradients.trace(variables, batch)  # which surveys it
    paths = models.fused.survey.first_of_each_kind()
    run = functools.partial(models.float32.loss_and_gradients, batch=batch)
    return sharpening.sharpened(variables, paths, models.float32.survey, run)


def _first_failures(
    comparisons: "list[measure.Models[_Model]]", weights: Sharpened, batches: dict[str, calls.Batch]
) -> list[str]:
    """What is wrong in the first part of the check that fails."""
    length = batches["causal"].ids.shape[1]
    for models in comparisons:
        for variables in weights.sets:
            if failures := _failures_in_training(models, variables, batches):
                return failures
        for path in weights.large:
            if failures := _failures_in_decoding(models, path, weights, length):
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
    decoders = models.map(functools.partial(_Model.decoder, path=path))
    check = decoding.Check(layer, decoders, length, _SEED)
    found = [check.compare(variables) for variables in (weights.usual, weights.large[path])]
    return _worst_failures("In decoding", measure.worst_of(found))


def _worst_failures(where: str, results: dict[str, Comparison]) -> list[str]:
    wrong = [one for one in results.values() if one.excess > 1]
    worst = sorted(wrong, key=lambda one: -one.excess)[:3]
    return [f"{where}, {_describe(one)}." for one in worst]


def _describe(one: Comparison) -> str:
    name = _OUTPUTS.get(one.name, f"the gradient of {one.name}")
    if one.fused_error is None or one.allowed_error is None:
        return f"{name} is not finite"
    return f"{name} is off by {one.fused_error:.1e}, and the limit is {one.allowed_error:.1e}"


def _layer_of(config: Any) -> Any:
    """A named copy of the layer to run. A task or a Pax model only wraps one."""
    if not isinstance(config, fdl.Buildable):
        raise TypeError(f"Expected a pax_fiddle.Config, got {type(config).__name__}.")
    config, dtype = copy.deepcopy(config), None
    while not calls.can_call(conversion.built_class(config)):
        dtype = getattr(config, "fprop_dtype", None) or dtype
        inner = (getattr(config, name, None) for name in ("model", "lm_tpl", "model_tpl"))
        if (found := next(filter(None, inner), None)) is None:
            raise TypeError(
                "Expected a config of an attention layer, a Transformer, a stack, a language or "
                f"sequence model, or a task, got {conversion.built_class(config).__name__}."
            )
        config = found
    return config.set(name=config.name or "layer", fprop_dtype=config.fprop_dtype or dtype)


def _default_batch_size(config: Any) -> int:
    pipelines = conversion.configs(config, layers.PipelinedTransformer)
    sizes = (one.num_pipeline_microbatches or one.pipeline_microbatch_size for one in pipelines)
    return int(np.lcm.reduce([2, *sizes]))


def _batches(config: Any, rows: int, length: int) -> Iterator[tuple[str, calls.Batch]]:
    """Id 0 is padding. Documents end inside tiles, and one of them has a single token."""
    place = np.arange(length) / length
    patterns: dict[str, list[Any]] = {
        "causal": [np.ones(length)],
        "padded": [place < 0.57, place >= 0.21, place < 0.93],
        "packed": [
            (1 + np.searchsorted([0.11, 0.11 + 1 / length, 0.63], place, "right")) * (place < 0.9),
            1 + (place >= 0.43),
        ],
    }
    for name, kinds in patterns.items():
        ids = np.array([kinds[row % len(kinds)] for row in range(rows)], np.int32)
        yield name, calls.batch_for(config, ids, _SEED + 1)


class _Model:
    def __init__(
        self,
        config: Any,
        precision: str | None,
        is_reference: bool,
        *,
        batch: calls.Batch,
        witness: Witness,
    ) -> None:
        self.layer, self._batch = pax_fiddle.instantiate(config), batch
        self.survey = Survey()
        self._precision = precision
        self._watching = selection.recording if is_reference else witness.watching
        self._rules = variants.as_reference if is_reference else contextlib.nullcontext
        self._is_fused = not is_reference
        self._call = functools.partial(calls.call, self.layer, is_fused=self._is_fused)
        self.loss_and_gradients: Any = jax.jit(self._run)

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        with selection.recording():
            made = jax.eval_shape(self._initialize)
        return {name: one.shape for name, one in variants.by_name(made).items()}

    def new_variables(self) -> Any:
        """New variables with noise added, since a weight of 0 would hide a fault in its use."""
        with selection.recording():
            variables = jax.device_get(jax.jit(self._initialize)())
        random = np.random.default_rng(_SEED)

        def moved(array: Any) -> Any:
            size = np.sqrt(np.mean(np.square(array, dtype=np.float32))) or 0.5
            return (array + 0.2 * size * random.standard_normal(array.shape)).astype(array.dtype)

        return variables | {base_layer.PARAMS: jax.tree.map(moved, variables[base_layer.PARAMS])}

    def decoder(self, path: Path) -> decoding.Decoder:
        """One of its attention layers, by itself. The model must have run."""
        tracing = functools.partial(self._tracing, do_eval=True)
        return decoding.Decoder(self.survey.layers[path].module, tracing, is_fused=self._is_fused)

    @contextlib.contextmanager
    def _tracing(self, *, do_eval: bool) -> Iterator[None]:
        context = base_layer.JaxContext.HParams(do_eval=do_eval)
        with (
            base_layer.JaxContext.new_context(hparams=context),
            jax.default_matmul_precision(self._precision),
            self._rules(),
            self._watching(),
        ):
            yield

    def _initialize(self) -> Any:
        found = []

        def init(*args: Any, **kwargs: Any) -> Any:
            keys = calls.random_keys(_SEED)
            out, variables = self.layer.init_with_output(keys, *args, **kwargs)
            found.append(base_layer.maybe_unbox_value(variables))
            return out

        training = base_layer.JaxContext.HParams(do_eval=False)
        with base_layer.JaxContext.new_context(hparams=training):
            self._call(init, self._batch)
        kept = base_layer.PARAMS, base_layer.NON_TRAINABLE
        return {name: found[0][name] for name in kept if name in found[0]}

    def _run(self, variables: Any, batch: calls.Batch) -> dict[str, Array]:
        def forward(params: Any, inputs: Any) -> Array:
            def apply(*args: Any, **kwargs: Any) -> Any:
                given = variables | {base_layer.PARAMS: params}
                rngs = calls.random_keys(1)
                mutable = [base_layer.AUX_LOSS, base_layer.NON_TRAINABLE]
                return self.layer.apply(given, *args, rngs=rngs, mutable=mutable, **kwargs)[0]

            return self._call(apply, batch._replace(inputs=inputs)).astype(jnp.float32)

        with self._tracing(do_eval=False), self.survey.watching():
            out, pull_back = jax.vjp(forward, variables[base_layer.PARAMS], batch.inputs)
            params, inputs = pull_back(jax.random.normal(jax.random.key(2), out.shape))
        results = {LOSS: jnp.mean(jnp.square(out)), "output": out, **variants.by_name(params)}
        return results if inputs is None else results | {"the inputs": inputs}
